"""The batch that a packed stream delivers."""

from collections.abc import Iterator
from typing import Any

import torch

from shards.errors import SampleError
from shards.format import images
from shards.format.pixel_inputs import PixelInputs
from shards.format.tokens import IGNORED

from .batch import IMAGES, TOKENS


class PackedBatch(dict[str, Any]):
    """A model's inputs and nothing else, so that `model(**batch)` works.

    "__key__", "__source__" and "__pad__" can be looked up too, but are not among its keys.
    """

    extras: dict[str, Any]

    def __missing__(self, name: str) -> Any:
        return vars(self).get("extras", {})[name]

    def get(self, name: str, default: Any = None) -> Any:
        return super().get(name, vars(self).get("extras", {}).get(name, default))


def finished(
    collated: dict[str, Any], flatten: bool, pixels: PixelInputs | None, is_pad: bool
) -> PackedBatch:
    """Collated sequences as the trainer gets them. Flat, they are one row without padding."""
    extras = {name: collated.pop(name) for name in list(collated) if name.startswith("__")}
    batch, used = PackedBatch(collated), extras.pop(TOKENS)
    batch.extras = extras
    if is_pad:
        batch["labels"].fill_(IGNORED)
    if flatten:
        for name, rows in collated.items():
            pairs = zip(rows, used, strict=True)
            batch[name] = torch.cat([row[: len(own)] for row, own in pairs])[None]
        batch.update(lengths_for_attention(batch["position_ids"]))
    if pixels is not None and any(files := extras.pop(IMAGES)):
        batch.update(pixels(list(_decoded(files, extras["__key__"]))))
    # With a cache, transformers takes no notice of where the positions restart.
    batch["use_cache"] = False
    return batch


def lengths_for_attention(positions: torch.Tensor) -> dict[str, Any]:
    """Where the documents of a flat batch start, as variable-length attention takes it."""
    starts = (positions[0] == 0).nonzero()[:, 0]
    edges = torch.cat([starts, starts.new_tensor([positions.shape[1]])]).int()
    longest = int(edges.diff().max())
    lengths = {"cu_seq_lens_q": edges, "cu_seq_lens_k": edges.clone()}
    return lengths | {"max_length_q": longest, "max_length_k": longest}


def has_labels(batch: PackedBatch) -> bool:
    """Whether any token counts in the loss. One label from the middle usually tells."""
    labels = batch["labels"].numpy()
    return labels.item(labels.shape[-1] // 2) != IGNORED or any(
        row.max() != IGNORED for row in labels
    )


def _decoded(files: list[list[bytes]], keys: list[list[str]]) -> Iterator[Any]:
    for own, names in zip(files, keys, strict=True):
        try:
            yield from map(images.decode, own)
        except SampleError as error:
            raise SampleError(
                f"An image of one of the samples {names!r:.200} is {error}. Its tokens are in the "
                "plan, so it cannot be skipped. Filter the sample out."
            ) from None
