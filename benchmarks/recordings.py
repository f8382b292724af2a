"""Speech beside Lhotse, and clips beside webdataset, from short files.

It needs FFmpeg's libraries, for torchcodec.
"""

import os
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import soundfile

import shards
from benchmarks.inputs import Inputs
from benchmarks.loaders import SPEECH_RATE
from benchmarks.measuring import cells, in_turn, measure, preload
from benchmarks.reporting import OURS

_COPIES = 4  # Of each utterance. They lie too far apart to help zstd.


def real_speech(sounds: Path) -> np.ndarray:
    """All the mono sound at 16 kHz in a folder, end to end."""
    files = (soundfile.read(path, dtype="float32") for path in sorted(sounds.glob("*.[wf][al]*")))
    return np.concatenate([own for own, rate in files if rate == SPEECH_RATE and own.ndim == 1])


def speech(inputs: Inputs) -> dict[str, Any]:
    """Utterances of 1 to 20 s, each another stretch of real speech at another volume."""
    preload(OURS, "lhotse")
    pool, chance, folder = real_speech(inputs.sounds), np.random.default_rng(0), inputs.scratch
    (files := folder / "files").mkdir()
    for n, seconds in enumerate(chance.lognormal(1.9, 0.55, inputs.scaled(1000, 100)).clip(1, 20)):
        start = chance.integers(len(pool) - (size := int(seconds * SPEECH_RATE)))
        values = pool[start : start + size] * chance.uniform(0.6, 1)
        soundfile.write(files / f"0-{n}.flac", values, SPEECH_RATE)
        (files / f"0-{n}.txt").write_text("some words " * int(seconds))
        for copy in range(1, _COPIES):
            for ending in ("flac", "txt"):
                os.link(files / f"0-{n}.{ending}", files / f"{copy}-{n}.{ending}")
    shards.convert(files, folder / OURS)
    measure("lhotse", "write_speech", str(files), str(folder / "lhotse"), _COPIES)
    # Neither is cut off, since the padding is that of a whole epoch.
    epochs = {n: partial(measure, n, "speech", str(folder / n)) for n in (OURS, "lhotse")}
    found = in_turn(epochs, inputs.rounds)
    return {
        "In a second, from short recordings": {"Seconds of FLAC speech, bucketed": cells(found)},
        "Speech": {"Padding, %": cells(found, "padding", 0.01)},
    }


def video(inputs: Inputs) -> dict[str, Any]:
    preload(OURS, "video_libraries")
    folder, count = inputs.scratch, inputs.scaled(200, 16)
    (folder / "files/class").mkdir(parents=True)
    originals = sorted(inputs.videos.glob("*.mp4"))
    for n in range(count):
        os.symlink(originals[n % len(originals)], folder / f"files/class/{n:04}.mp4")
    shards.convert(folder / "files", folder / OURS)
    measure("video_libraries", "write_videos", str(folder / "files"), tars := str(folder / "tars"))
    epochs = {
        OURS: partial(measure, OURS, "clips", str(folder / OURS)),
        "webdataset with torchcodec": partial(
            measure, "video_libraries", "clips", tars, epoch=count
        ),
    }
    found = in_turn(epochs, inputs.rounds)
    return {"In a second, from short recordings": {"Clips of 16 frames": cells(found)}}
