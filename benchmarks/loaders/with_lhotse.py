"""Lhotse's Shar, with its dynamic bucketing in each worker, as its tutorial on Shar advises."""

import csv
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from lhotse import AudioSource, CutSet, MonoCut, Recording, SupervisionSegment
from lhotse.dataset import DynamicBucketingSampler, IterableDatasetWrapper, make_worker_init_fn
from lhotse.dataset.collation import collate_audio

from benchmarks.loaders import SPEECH_RATE, SPEECH_SECONDS, WORKERS, real_seconds

_BUCKETS = 30  # Its recipes' usual number. Its default of 10 pads more.


def write_speech(files: str, dst: str, copies: int) -> None:
    """It encodes every sound again, so the copies are links to the first one's shards."""
    cuts = []
    for path in sorted(Path(files).glob("0-*.flac")):
        cut = Recording.from_file(path).to_cut()
        text = path.with_suffix(".txt").read_text()
        cut.supervisions = [SupervisionSegment(cut.id, cut.id, 0, cut.duration, text=text)]
        cuts.append(cut)
    os.makedirs(dst)
    written = CutSet(cuts).to_shar(dst, fields={"recording": "flac"}, shard_size=250)
    for paths in written.values():
        for number in range(len(paths), copies * len(paths)):
            field, _, ending = Path(original := paths[number % len(paths)]).name.split(".", 2)
            os.link(original, Path(dst, f"{field}.{number:06d}.{ending}"))


class _Batches(torch.utils.data.Dataset):
    def __getitem__(self, cuts: CutSet) -> dict[str, Any]:
        audio, lengths = collate_audio(cuts)
        return {
            "audio": audio,
            "audio_lengths": lengths,
            "txt": [c.supervisions[0].text for c in cuts],
        }


def speech(url: str) -> Iterator[float]:
    cuts = CutSet.from_shar(in_dir=url, shuffle_shards=True, split_for_dataloading=True)
    # With its boundaries given, it is spared a first pass over the data.
    manifests = sorted(Path(url).glob("cuts.*"))[:4]
    seconds = torch.tensor(sorted(cut.duration for cut in CutSet.from_files(manifests)))
    shares = torch.arange(1, _BUCKETS) / _BUCKETS * seconds.sum()
    sampler = DynamicBucketingSampler(
        cuts.resample(SPEECH_RATE),
        max_duration=SPEECH_SECONDS,
        duration_bins=seconds[torch.searchsorted(seconds.cumsum(0), shares)].tolist(),
        shuffle=True,
        rank=0,
        world_size=1,
    )
    loader = torch.utils.data.DataLoader(
        IterableDatasetWrapper(_Batches(), sampler),
        batch_size=None,
        num_workers=WORKERS,
        worker_init_fn=make_worker_init_fn(),
    )
    return real_seconds(loader)


def segments(table: str, urls: list[str] | None) -> Iterator[float]:
    """Cuts of long recordings, at these URLs or else beside the table, as its recipes read them."""
    paths = sorted(Path(table).parent.glob("*.flac"))
    recordings = {path.name: Recording.from_file(path) for path in paths}
    for recording, url in zip(recordings.values(), urls or (), strict=False):
        recording.sources = [AudioSource("url", [0], url)]
    with open(table, newline="") as file:
        rows = list(csv.DictReader(file))
    cuts = []
    for number, row in enumerate(rows):
        start, recording = float(row["start"]), recordings[row["audio"]]
        seconds = round(float(row["end"]) - start, 2)
        said = SupervisionSegment(str(number), recording.id, 0, seconds, text=row["text"])
        cuts.append(MonoCut(str(number), start, seconds, 0, [said], recording=recording))
    sampler = DynamicBucketingSampler(
        CutSet(cuts), max_duration=SPEECH_SECONDS, num_buckets=_BUCKETS, shuffle=True
    )
    return real_seconds(
        torch.utils.data.DataLoader(_Batches(), None, sampler=sampler, num_workers=WORKERS)
    )
