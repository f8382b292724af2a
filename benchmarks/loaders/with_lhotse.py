"""Lhotse's Shar, with its dynamic bucketing in each worker, as its tutorial on Shar advises."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from lhotse import CutSet, Recording, SupervisionSegment
from lhotse.dataset import DynamicBucketingSampler, IterableDatasetWrapper, make_worker_init_fn
from lhotse.dataset.collation import collate_audio

from benchmarks.loaders import SPEECH_RATE, SPEECH_SECONDS, WORKERS, real_seconds

_BUCKETS = 30  # Its recipes' usual number. Its default of 10 pads more.


def write_speech(files: str, dst: str, extension: str) -> None:
    cuts = []
    for path in sorted(Path(files).glob(f"*.{extension}")):
        cut = Recording.from_file(path).to_cut()
        text = path.with_suffix(".txt").read_text()
        cut.supervisions = [SupervisionSegment(cut.id, cut.id, 0, cut.duration, text=text)]
        cuts.append(cut)
    os.makedirs(dst)
    CutSet(cuts).to_shar(dst, fields={"recording": extension}, shard_size=250)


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
