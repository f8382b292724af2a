"""Clips and speech segments of recordings of an hour, from MinIO, and the memory that they take.

It needs FFmpeg's command line, and its libraries for torchcodec.
"""

import csv
import os
import subprocess
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import soundfile

import shards
from benchmarks.converting import cost
from benchmarks.inputs import Inputs
from benchmarks.loaders import LONG_CLIPS, SPEECH_RATE
from benchmarks.measuring import cells, in_turn, measure, preload
from benchmarks.recordings import real_speech
from benchmarks.reporting import OURS
from benchmarks.works import s3_server, upload

_RECORDINGS = 4


def _ffmpeg(folder: Path, options: str, *source: str | Path) -> None:
    command = ["ffmpeg", "-nostdin", "-v", "error", "-y", *source, *options.split()]
    subprocess.run(command, cwd=folder, check=True)


def _long_video(folder: Path, seconds: int, encoding: str, *source: str | Path) -> Path:
    """Ten seconds, with a key frame every five, looped without encoding them again."""
    (folder / "class").mkdir(parents=True)
    piece = f"-f lavfi -i sine -t 10 -r 30 -g 150 {encoding} -b:a 64k ../piece.mp4"
    _ffmpeg(folder, piece, *source)
    _ffmpeg(folder, f"-stream_loop {seconds // 10 - 1} -i ../piece.mp4 -c copy class/0.mp4")
    return folder / "class/0.mp4"


def _repeated(path: Path) -> list[Path]:
    copies = [path.with_stem(str(number)) for number in range(1, _RECORDINGS)]
    for copy in copies:
        os.link(path, copy)
    return [path, *copies]


def _long_speech(sounds: Path, folder: Path, seconds: int) -> tuple[list[Path], float]:
    """Real speech at changing volumes, with a table of segments of 1 to 20 s, and their sum."""
    pool, chance, rows = real_speech(sounds), np.random.default_rng(0), []
    folder.mkdir()
    with soundfile.SoundFile(folder / "0.flac", "w", SPEECH_RATE, 1) as file:
        while left := seconds * SPEECH_RATE - file.frames:
            file.write(pool[:left] * chance.uniform(0.6, 1))
    for path in (paths := _repeated(folder / "0.flac")):
        start = 0.0
        while (end := round(start + np.clip(chance.lognormal(1.9, 0.55), 1, 20), 2)) < seconds:
            rows.append((path.name, start, end, "some words " * int(end - start)))
            start = round(end + 0.3, 2)
    with open(folder / "segments.csv", "w", newline="") as table:
        csv.writer(table).writerows([("audio", "start", "end", "text"), *rows])
    return paths, float(sum(end - start for _, start, end, _ in rows))


def clips_and_speech(inputs: Inputs) -> dict[str, Any]:
    """Each figure is from one round."""
    preload(OURS, "video_libraries", "lhotse")
    folder, seconds = inputs.scratch, inputs.scaled(3600, 120)
    looped = "-stream_loop", "-1", "-i", min(inputs.videos.glob("*.mp4"))
    films = _repeated(_long_video(folder / "films", seconds, "-s 640x360 -b:v 480k", *looped))
    grain = "-f", "lavfi", "-i", "testsrc2=s=640x360,noise=alls=30:allf=t"
    steady = "-preset ultrafast -b:v 3M -maxrate 3M -bufsize 3M"
    large = _long_video(folder / "large", seconds, steady, *grain)
    sounds, spoken = _long_speech(inputs.sounds, folder / "speech", seconds)
    shards.convert(folder / "speech", folder / OURS)
    with s3_server(inputs) as server:
        upload(server, "data", {path.name: path for path in films + sounds})
        films_at, sounds_at = (
            [f"{server.endpoint}/data/{p.name}" for p in own] for own in (films, sounds)
        )
        converted = {n: cost(folder / n, f"s3://data/{n}") for n in ("films", "large", "speech")}
        peer = partial(measure, "video_libraries", epoch=LONG_CLIPS)
        clips = in_turn(
            {
                OURS: partial(measure, OURS, "long_clips", "s3://data/films"),
                "PyAV": partial(peer, "ranged_pyav", films_at),
                "torchcodec": partial(peer, "ranged_torchcodec", films_at),
            }
        )
        cuts = partial(
            measure, "lhotse", "segments", str(folder / "speech/segments.csv"), epoch=spoken
        )
        speech = {
            f"Seconds of speech, from {place}": {
                OURS: measure(OURS, "speech", url)["rate"],
                "lhotse": cuts(urls)["rate"],
            }
            for place, url, urls in [
                ("MinIO", "s3://data/speech", sounds_at),
                ("the disk", str(folder / OURS), None),
            ]
        }
        sizes = {}
        for name, path in {"films": films[0], "large": large}.items():
            result = measure(OURS, "long_clips", f"s3://data/{name}", memory=True)
            sizes[f"{path.stat().st_size / 1e6:,.0f} MB"] = {
                "MB fetched for a clip": result["clip_bytes"] / 1e6,
                "Peak MB, reading": result["peak_bytes"] / 1e6,
                "Peak MB, converting": converted[name]["Peak MB"],
            }
    return {
        f"In a second, from recordings of {seconds // 60} minutes": {
            "Clips, from MinIO": cells(clips),
            **speech,
        },
        "Clips of a video of": sizes,
    }
