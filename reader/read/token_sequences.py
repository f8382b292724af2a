"""The samples of a packed stream: sequences that are made from pieces of documents."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence

import numpy as np

from shards.errors import SampleError
from shards.format import media, tokens
from shards.format.columns import MISSING, Columns
from shards.threads import in_threads

from ..dataset.usage import UsageMeter
from ..dataset.view import View
from ..order.arrays import Ints, counting, edges_of, run_edges, slices
from ..order.catalog import Catalog
from ..order.options import Pack
from ..order.sequences import Pieces, Remainder
from ..transform.batch import IMAGES, TOKENS
from . import packed_sources, token_arrays
from .gatherer import Picks
from .spare_memory import SpareMemory
from .stored_fields import StoredFields
from .stored_rows import StoredRows, transform_key
from .token_arrays import JoinedPieces
from .token_groups import SequenceGroup, filled, grouped

_BYTES_PER_TOKEN = 3  # Two or four, by the size of the vocabulary.
_LAPS = 256  # The passes whose ids a remainder may take.


class TokenSequences:
    """A source of packed sequences. `seed` shuffles the documents, unless it is None.

    It has a catalog of its own, whose rows are sequences and whose blocks are groups of them.
    """

    reads_blocks = True

    def __init__(
        self, sources: Sequence[View], stored: StoredRows, pack: Pack, seed: int | None
    ) -> None:
        fields = [name for name in (pack.field, tokens.MASK) if name in stored.view.field_names]
        self._arrays = [[name for name in fields if name in own.field_names] for own in sources]
        self._has_images = list(map(packed_sources.has_images, sources))
        fields += [media.IMAGE.plural] * any(self._has_images)
        self._remainders: dict[tuple[int, int], Remainder] = {}  # By their name and their source.
        self._pack, self._seed = pack, seed
        self._fields = StoredFields(stored, fields, briefly=True)
        self.length, self._memory = pack.length, SpareMemory()
        self._documents = documents = stored.catalog

        def packed(number: int) -> packed_sources.PackedSource:
            own = documents.sources[number]
            blocks = documents.starts[own.start : own.stop + 1] - documents.starts[own.start]
            return packed_sources.packed(sources[number], blocks, pack)

        self.packed = in_threads(packed, range(len(sources)))
        sizes = [np.diff(source.sequences.edges) for source in self.packed]
        self._first_groups = edges_of(np.array(list(map(len, sizes)))).tolist()
        spans = list(map(range, self._first_groups, self._first_groups[1:]))
        sample_bytes = np.full(self._first_groups[-1], _BYTES_PER_TOKEN * pack.length, np.float32)
        for number in np.flatnonzero(self._has_images).tolist():
            count = max(self.packed[number].sequences.edges[-1], 1)
            sample_bytes[spans[number]] = max(documents.source_bytes[number] // count, 1)
        short = frozenset(
            span.stop - 1
            for span, source in zip(spans, self.packed, strict=True)
            if source.split and source.sequences.tokens % pack.length
        )
        self.catalog = Catalog(edges_of(np.concatenate(sizes)), sample_bytes, spans, last=short)
        self._padding = [tokens.padding_of(view.stores[0].manifest.metadata) for view in sources]

    def pieces(self, block: int, rows: Ints, turn: int) -> Pieces:
        """What fills some ascending sequences of one block in a pass, within their source."""
        number = bisect_right(self._first_groups, block) - 1
        key = None if self._seed is None else transform_key(self._seed, turn)
        group, wanted = block - self._first_groups[number], rows - self.catalog.span(number).start
        sequences = self.packed[number].sequences
        if (remainder := self._remainders.get((turn // _LAPS, number))) is not None:
            return remainder.pieces(wanted + turn % _LAPS * sequences.edges[-1])
        return sequences.pieces(group, wanted, key)

    def pieces_of(self, ids: Ints) -> Iterator[tuple[Ints, Pieces]]:
        """Some sequences in ascending order, block by block, with what fills them."""
        ids = np.unique(ids)
        for run in slices(run_edges(self.catalog.first_ids(ids))):
            turns, rows = np.divmod(ids[run], self.catalog.rows)
            yield (
                ids[run],
                self.pieces(self.catalog.blocks_of(rows[:1]).item(), rows, turns.item(0)),
            )

    def admit(self, source: int, remainder: Remainder, digest: int) -> Ints:
        """Give ids to a remainder's sequences, in passes that no run reaches.

        `digest` tells it from the remainders of other states, which other Loaders may hold.
        """
        name, span = (1 << 20) + digest % (1 << 20), self.catalog.span(source)
        self._remainders[name, source] = remainder
        laps, rows = np.divmod(remainder.numbers, max(len(span), 1))
        return (name * _LAPS + laps) * self.catalog.rows + span.start + rows

    def documents_of(self, ids: Ints) -> list[Ints]:
        """The stored rows of the documents in each of some sequences."""
        found = dict[int, Ints]()
        for own, pieces in self.pieces_of(ids):
            number = bisect_right(self._first_groups, self.catalog.blocks_of(own[:1]).item()) - 1
            documents = pieces.documents + self._documents.span(number).start
            each = np.split(documents, pieces.counts.cumsum()[:-1])
            found.update(zip(own.tolist(), each, strict=True))
        return [found[each] for each in ids.tolist()]

    def stored_spans(self) -> tuple[Ints, Ints]:
        """For each of the catalog's blocks, the first stored block that it needs, and the stop."""
        spans = [
            source.sequences.block_spans() + blocks.start
            for source, blocks in zip(self.packed, self._documents.sources, strict=True)
        ]
        firsts, stops = np.concatenate(spans, axis=1)
        return firsts, stops

    def blocks_with(self, rows: Ints) -> Ints:
        """The catalog's blocks that may hold pieces of some documents, in ascending order."""
        firsts, stops = self.stored_spans()
        stored = self._documents.blocks_of(rows)[:, None]
        return np.flatnonzero(((firsts <= stored) & (stored < stops)).any(axis=0))

    def scan(self, block: int, rows: Ints, turn: int, meter: UsageMeter | None) -> SequenceGroup:
        number = bisect_right(self._first_groups, block) - 1
        pieces = self.pieces(block, rows, turn)
        needed, places = np.unique(pieces.documents, return_inverse=True)
        lengths = self.packed[number].lengths[needed].astype(np.int64)
        spans = np.stack([places, pieces.starts, pieces.sizes], dtype=np.int64)
        needed += self._documents.span(number).start
        blocks = self._documents.blocks_of(needed)
        edges = run_edges(blocks)
        scanned = [
            self._fields.scan(blocks.item(run.start), needed[run], 0, meter)
            for run in slices(edges)
        ]
        joined = {
            field: token_arrays.joined_from_blocks(scanned, field, lengths, spans, self._memory)
            for field in self._arrays[number]
        }
        images = []
        if self._has_images[number] or None in joined.values():
            counts = np.diff(edges)
            owners = [scanned[n] for n in np.arange(len(counts)).repeat(counts).tolist()]
            found, _ = self._fields.gather(Picks(needed, owners, counting(counts), True))
            joined = {f: own or _joined(found, f, lengths, spans) for f, own in joined.items()}
            if self._has_images[number]:
                images = [found[media.IMAGE.plural][n] for n in places]
        ids, mask = joined[self._pack.field], joined.get(tokens.MASK)
        assert ids is not None
        return grouped(ids, mask, pieces.sizes, pieces.counts, self._padding[number], images)

    def gather(self, picks: Picks) -> tuple[Columns, bool]:
        out, keys, counts = filled(picks.scanned, picks.places, self.length)
        found = {"__key__": keys, "input_ids": out[0], "labels": out[1], "position_ids": out[2]}
        # Not numbers, which would become a tensor: torch lets go of the GIL to free each of those.
        found[TOKENS] = list(map(range, counts))
        if any(self._has_images):
            found[IMAGES] = [
                [image for own in group.images[group.pieces_of(row)] for image in own]
                for group, row in zip(picks.scanned, picks.places.tolist(), strict=True)
            ]
        return found, False


def _joined(found: Columns, field: str, lengths: Ints, spans: Ints) -> JoinedPieces:
    """Cut pieces out of gathered documents. All tokens count in one that lacks its mask."""
    keys = found["__key__"]
    values = found.get(field, [MISSING] * len(keys))
    if field == tokens.MASK:
        pairs = zip(values, lengths.tolist(), strict=True)
        values = [tokens.full_mask(length) if mask is MISSING else mask for mask, length in pairs]
    elif MISSING in values:
        raise SampleError(f"Sample {keys[values.index(MISSING)]!r} has no {field}. Filter it out.")
    return token_arrays.joined(field, keys, values, lengths, spans)
