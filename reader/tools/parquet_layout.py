"""What the row groups of Parquet files, read where they lie, do to an epoch."""

from dataclasses import dataclass

from ..dataset.parquet_store import ParquetStore
from ..dataset.view import View
from .forecast import Forecast

_FEW_LANES = 32  # An eighth of what the default window gives converted data.
_LARGE_BLOCK_BYTES = 4 << 20
_WASTEFUL_SHARE = 1.25
_SMALL_CHUNK_BYTES = 4 << 10  # A request costs more than so many bytes do.
_FEW_CHUNKS = 1000


@dataclass(frozen=True, kw_only=True)
class ParquetLayout:
    """Figures for the Parquet files among a stream's sources."""

    blocks: int
    block_bytes: int  # In memory, on average.
    chunk_bytes: int  # Of one column in one row group or run of pages, on average.
    poor_shuffle: bool  # Whether blocks are so large that few are shuffled together.
    shared_blocks: bool  # Whether they are so large or few that ranks fetch the same ones.
    small_requests: bool  # Whether a stream of only some columns makes very many tiny requests.


def layout_of(view: View, found: Forecast, shuffled: bool) -> ParquetLayout | None:
    """Judge the Parquet files in a view by its forecast. None if it has no such files."""
    stores = [
        s for s in dict.fromkeys(view.stores) if isinstance(s, ParquetStore) and len(s.blocks)
    ]
    if not stores:
        return None
    blocks = sum(len(store.blocks) for store in stores)
    block_bytes = sum(int(store.blocks["raw_size"].sum()) for store in stores) // blocks
    chunks = sum(len(store.files.extents) for store in stores)
    chunk_bytes = sum(int(store.files.extents["size"].sum()) for store in stores) // chunks
    shuffled_together = found.lanes or found.window // block_bytes
    return ParquetLayout(
        blocks=blocks,
        block_bytes=block_bytes,
        chunk_bytes=chunk_bytes,
        poor_shuffle=shuffled
        and block_bytes > _LARGE_BLOCK_BYTES
        and shuffled_together < min(_FEW_LANES, blocks),
        shared_blocks=sum(found.bytes_by_rank) > _WASTEFUL_SHARE * found.stored_bytes,
        small_requests=chunk_bytes < _SMALL_CHUNK_BYTES and chunks > _FEW_CHUNKS,
    )
