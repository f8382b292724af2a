"""One module for each loader. It has those of these functions that the loader can do.

`write_small(count, dst)` and `write_photos(folder, dst)` write a dataset. `small`, `batches`,
`jpegs` and `crops` take its path or URL, shuffle it, and yield how many samples each step gave.
`rows` reads single rows in random order. `resume` goes on from nine tenths of an epoch of
`batches`. `speech` yields the seconds in each padded batch, and `clips` the videos.
`before_the_clock()` runs first, and is not timed.
"""

import os
from collections.abc import Iterable, Iterator
from typing import Any

WORKERS = 2
SMALL_BATCH = 256
CROP_BATCH = 64
SIDE = 224
AUGMENTED_BATCH = 32
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
SPEECH_RATE, SPEECH_SECONDS = 16000, 200
CLIP_BATCH, CLIP_FRAMES, CLIP_STRIDE = 8, 16, 4
LONG_CLIPS = 96  # So many are taken from a few long videos.
PARQUET_FILES = 8

FIGURES: dict[str, float] = {}  # What a measurement has found besides its rate.


def lance_storage_options() -> dict[str, str]:
    """The S3 server and the keys that the environment names, in Lance's words."""
    return {
        "endpoint": os.environ["AWS_ENDPOINT_URL"],
        "region": os.environ["AWS_DEFAULT_REGION"],
        "access_key_id": os.environ["AWS_ACCESS_KEY_ID"],
        "secret_access_key": os.environ["AWS_SECRET_ACCESS_KEY"],
        "allow_http": "true",
    }


def real_seconds(batches: Iterable[dict[str, Any]]) -> Iterator[float]:
    """The seconds of speech in each batch. It notes the share that is padding."""
    real = padded = 0
    for count, batch in enumerate(batches, 1):
        real += (own := int(batch["audio_lengths"].sum()))
        padded += batch["audio"].numel()
        FIGURES.update(padding=1 - real / padded, batch_seconds=real / count / SPEECH_RATE)
        yield own / SPEECH_RATE
