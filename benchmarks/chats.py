"""Converting and packing chats, beside the preparation of TRL's SFTTrainer on all cores."""

from typing import Any

from benchmarks.inputs import Inputs
from benchmarks.processes import call
from benchmarks.reporting import OURS

_MODULE = "benchmarks.loaders.with_trl"


def measure(inputs: Inputs) -> dict[str, Any]:
    count, path = inputs.scaled(20_000, 100), inputs.scratch / "chats.jsonl"
    call(f"{_MODULE}:write", inputs.chats, count, path)
    found = {
        name: call(f"{_MODULE}:by_{name.lower()}", path, inputs.chat_tokenizer)
        for name in (OURS, "TRL")
    }
    return {f"{count:,} chats, from a file to packed sequences": found}
