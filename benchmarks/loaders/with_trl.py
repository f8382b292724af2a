"""From a file of chats to packed sequences, by shardstream and by TRL's SFTTrainer."""

import json
import os
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import datasets
import transformers
import trl

import shards
from shards.writer.transforms.tokens import chats

_LENGTH = 4096
_TEMPLATE = Path(trl.__file__).parent / "chat_templates" / "qwen2_5.jinja"  # It writes tool calls.
_ = shards.Stream, shards.convert, trl.SFTTrainer, transformers.LlamaForCausalLM  # Not timed.


def write(source: Path, count: int, path: Path) -> dict[str, float]:
    """The records over and over, as the messages and tools that TRL takes."""
    found = [chats.chats_of(chats.folded(row), None)[0] for row in json.loads(source.read_text())]
    with path.open("w") as file:
        for chat in islice(cycle(found), count):
            messages = [{"content": ""} | message for message in chat.messages]
            print(json.dumps({"messages": messages, "tools": json.dumps(chat.tools)}), file=file)
    return {"bytes": path.stat().st_size}


def _tokenizer(name: str) -> Any:
    return transformers.AutoTokenizer.from_pretrained(name, chat_template=_TEMPLATE.read_text())


def by_shardstream(path: Path, name: str) -> dict[str, float]:
    """From the file to a planned epoch. Loading the tokenizer is not timed."""
    tokenizer, start = _tokenizer(name), time.perf_counter()
    shards.convert(path, url := path.with_suffix(""), tokenizer=tokenizer, chat=True)
    pack = shards.Pack(_LENGTH, oversize="drop")
    sequences = len(shards.Stream(url, batch_size=1, shuffle=True, pack=pack))
    seconds = time.perf_counter() - start
    lengths = shards.Dataset(url).index("tokens")["tokens"].to_numpy()
    tokens = int(lengths[lengths <= _LENGTH].sum())
    return {"Seconds": seconds, "Fill, %": 100 * tokens / (sequences * _LENGTH)}


def by_trl(path: Path, name: str) -> dict[str, float]:
    """From the file to the packed dataset, which the trainer's constructor makes."""
    tokenizer, cache = _tokenizer(name), tempfile.mkdtemp(dir=path.parent)
    sizes = {"hidden_size": 8, "num_attention_heads": 1, "num_hidden_layers": 0}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
    options = {"packing": True, "max_length": _LENGTH, "dataset_num_proc": os.cpu_count()}
    config = trl.SFTConfig(cache, assistant_only_loss=True, use_cpu=True, bf16=False, **options)
    start = time.perf_counter()
    data = datasets.Dataset.from_json(str(path), cache_dir=cache)
    trainer = trl.SFTTrainer(model, config, train_dataset=data, processing_class=tokenizer)
    packed = trainer.train_dataset
    seconds = time.perf_counter() - start
    tokens = sum(map(sum, packed["seq_lengths"]))
    return {"Seconds": seconds, "Fill, %": 100 * tokens / (len(packed) * _LENGTH)}
