"""Packed chats with images, together with mixes, schedules, another Pack, copies and edits."""

import io
from collections import Counter
from functools import partial

import pyarrow as pa
import pytest
import transformers
from PIL import Image

import shards
from shards import Dataset, Pack, ShardsError, Stream, mix
from tests.support.promises import steps_on, through_layouts
from tests.support.tokenizers import smolvlm

IMAGE_TOKEN, TOKENS_OF_IMAGE = 49190, 4


def red(shade, size=(8, 8)):
    Image.new("RGB", size, (shade, 0, 0)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def chat(n):
    """It has n % 3 images of the shade n."""
    turns = {"user": "<image>" * (n % 3) + "Q " * (n % 7), "assistant": f"A {n}"}
    messages = [{"role": role, "content": text} for role, text in turns.items()]
    return {"id": str(n), "messages": messages, "images": [{"bytes": red(n), "path": ""}] * (n % 3)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Two datasets of chats, and plain documents with the same tokenizer."""
    folder = tmp_path_factory.mktemp("chats")
    sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 32}}
    processor = transformers.AutoProcessor.from_pretrained(
        smolvlm(), image_seq_len=TOKENS_OF_IMAGE, **sizes
    )
    options = {"key_column": "id", "block_size": 8000, "workers": 1}
    for name, numbers in [("a", range(30)), ("b", range(30, 60))]:
        table = pa.Table.from_pylist(list(map(chat, numbers)))
        shards.convert(table, folder / name, chat=True, processor=processor, **options)
    texts = [{"id": f"text{n}", "text": "word " * (20 + 3 * n)} for n in range(20)]
    texts = pa.Table.from_pylist(texts)
    shards.convert(texts, folder / "texts", tokenizer=processor.tokenizer, **options)
    return folder


def chats_in(batches):
    """Their numbers. Each batch must have the images of its own chats, in their order."""
    found = []
    for batch in batches:
        numbers = [int(key) for row in batch["__key__"] for key in row if key.isdigit()]
        pixels = batch["pixel_values"][0, :, 0, 0, 0].tolist() if "pixel_values" in batch else []
        shades = [round((value + 1) * 127.5) for value in pixels]
        assert shades == [n for n in numbers for _ in range(n % 3)]
        assert (batch["input_ids"] == IMAGE_TOKEN).sum() == TOKENS_OF_IMAGE * len(shades)
        found += numbers
    return found


def assert_whole_passes_first(numbers):
    for source in (range(30), range(30, 60)):
        counts = [numbers.count(n) for n in source]
        assert max(counts) >= 1 >= max(counts) - min(counts)


@pytest.mark.parametrize("ramp", [False, True])
def test_a_schedule_moves_from_texts_to_chats_on_any_layout(folder, ramp):
    sources = [folder / name for name in ("texts", "a", "b")]
    mixed = mix(sources, {0: [1, 0, 0], 12: [0, 1, 1]}, ramp=ramp)
    batches = through_layouts(partial(Stream, mixed, shuffle=True, pack=Pack(96)), name="input_ids")
    assert_whole_passes_first(chats_in(batches))
    counts = Counter(source for batch in batches for source in batch["__source__"].tolist())
    assert counts[0] == pytest.approx(6 if ramp else 12, abs=2)


@pytest.mark.parametrize("weights", [[1, 5, 1], {0: [1, 5, 1], 12: [1, 1, 9]}])
def test_a_mix_resumes_with_other_lengths(folder, weights):
    mixed, state, batches = mix([folder / name for name in ("texts", "a", "b")], weights), None, []
    for length, ranks, share in [(96, 2, 0.3), (200, 3, 0.4), (128, 1, 1)]:
        stream_of = partial(Stream, mixed, shuffle=True, pack=Pack(length))
        steps, state = steps_on(stream_of, ranks, 1, state, share)
        batches += [batch for step in steps for batch in step]
    assert_whole_passes_first(chats_in(batches))


def test_a_copy_of_texts_and_chats_keeps_the_images(folder, tmp_path):
    shards.convert(shards.concat([folder / "texts", folder / "a"]), tmp_path, workers=1)
    assert Dataset(tmp_path).metadata == Dataset(folder / "a").metadata
    assert sorted(chats_in(Stream(tmp_path, batch_size=2, pack=Pack(96)))) == [*range(30)]


def test_images_change_only_where_their_tokens_still_fit(folder, tmp_path):
    with pytest.raises(ShardsError, match="--max-side cannot go with chats"):
        shards.convert(folder / "a", tmp_path, max_side=4, workers=1)
    shards.convert(folder / "a", tmp_path, workers=1)
    with shards.Editor(tmp_path) as edit:
        for images in ([], [red(1)] * 2, [red(1, (8, 30))]):
            with pytest.raises(ShardsError, match="tokens were counted for its images"):
                edit.update("1", {"images": images})
        edit.update("1", {"images": [red(200)]})
    assert Dataset(tmp_path)["1"]["images.0.png"] == red(200)
