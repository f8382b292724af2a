"""The sizes past which input is refused. docs/storage.md lists them for users."""

import re

import numpy as np

KEY_BYTES = 4096
SAMPLE_BYTES = 16 << 30
BLOCK_SIZE_BYTES = 1 << 30  # For the option. A larger sample is still a block of its own.
IMAGE_PIXELS = 1 << 28  # A 200-megapixel camera fits.
SOUND_VALUES = 1 << 28  # Decoded at once, over all channels: 1 GiB of float32.
FRAME_PIXELS = 1 << 26  # Twice those of 8K video.
VIDEO_FRAMES = 1 << 22  # 19 hours at 60 a second.
CLIP_BYTES = 1 << 30
LIST_FILES = 10_000  # In one sample's list of images, sounds or videos.
MANIFEST_BYTES = 512 << 20  # Over two million shards.
BLOCK_ROWS = 1 << 24  # In a columnar dataset.
JSON_DEPTH = 256

_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_NO_BRACKET = bytes(sorted(set(range(256)) - set(b"[]{}")))
_STEP = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")


def check_nesting(text: bytes) -> None:
    """Raise ValueError for JSON that nests too deeply, without parsing it."""
    if len(text) > JSON_DEPTH and text.count(b"[") + text.count(b"{") > JSON_DEPTH:
        steps = np.frombuffer(_STRING.sub(b"", text).translate(_STEP, _NO_BRACKET), np.int8)
        if steps.cumsum(dtype=np.int32).max(initial=0) > JSON_DEPTH:
            raise ValueError(f"its JSON nests deeper than the limit of {JSON_DEPTH} levels")
