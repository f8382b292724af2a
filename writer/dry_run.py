"""What a conversion would give, from the listing and the first few samples."""

import reprlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from shards.errors import SampleError, SourceError
from shards.format import codecs, images, index, media
from shards.format.recordings.excerpt import Excerpt

from .jobs.tasks import Item, Problem
from .output.columnar_shard import RowBlock
from .output.encoding import Encoded, Encoder
from .source import Split

_SAMPLES, _MOST_TRIES = 3, 20
_BRIEF = reprlib.Repr()
_BRIEF.maxstring, _BRIEF.maxlevel, _BRIEF.maxdict = 60, 2, 6


@dataclass(frozen=True, kw_only=True)
class Outline:
    """One dataset that a conversion would write.

    Attributes:
        split: Its split's name, or "".
        count: Its number of samples, or None if only reading the whole source would tell.
        classes: The names of its classes or categories.
        fields: Those of the first samples.
        columns: The index's columns and those of a columnar table, with their types.
        samples: The first few, with a short description of each value.

    Example:
        >>> shards.convert("photos/", "data/photos", dry_run=True).outlines[0].classes
        ['cat', 'dog']
    """

    split: str
    count: int | None
    classes: list[str]
    fields: list[str]
    columns: dict[str, str]
    samples: list[dict[str, str]]


def outline(split: Split, problems: list[Problem]) -> Outline:
    """Make a split's first samples. What goes wrong with them is added to `problems`."""
    encoder, items, samples = Encoder(split.schema or index.SAMPLE_SCHEMA), iter(split.items), []
    for made in islice(
        (m for item in items for m in _encode_item(split, item, encoder)), _MOST_TRIES
    ):
        if isinstance(made, Problem):
            problems.append(made)
        else:
            samples.append(made)
        if len(samples) == _SAMPLES:
            break
    categories = [
        str(each.get("name", each["id"])) for each in split.metadata.get("categories", ())
    ]
    tabled = split.layout.schema if split.layout else ()
    return Outline(
        split=split.name,
        count=split.count,
        classes=list(split.metadata.get("classes") or categories),
        fields=sorted({field for sample in samples for field in sample.shape.fields}),
        columns={field.name: str(field.type) for field in [*encoder.types.schema, *tabled]},
        samples=[
            {"__key__": s.key}
            | dict(
                zip(s.shape.fields, map(_describe_value, s.shape.fields, s.contents), strict=True)
            )
            for s in samples
        ],
    )


def _encode_item(split: Split, item: Item, encoder: Encoder) -> Iterator[Encoded | Problem]:
    try:
        for made in split.make(item.value):
            if isinstance(made, RowBlock):
                assert split.layout is not None
                first = split.layout.samples(made.table[:_SAMPLES])
                yield from (encoder.encode(sample, None) for sample in first)
            else:
                yield made if isinstance(made, Problem) else encoder.encode(*made)
    except (SampleError, SourceError) as error:
        yield Problem(item.where, str(error))


def _describe_value(field: str, data: Any) -> str:
    try:
        if images.is_image(field):
            return "{1} x {2} pixels".format(*images.read_header(data))
        if medium := media.of_field(field):
            header = data.header() if isinstance(data, Excerpt) else medium.read_header(data)
            return ", ".join(f"{n} {v:g}" for n, v in medium.columns_of(header).items())
        plain = field.rpartition(".")[2] in ("txt", "cls", "json")
        value: Any = codecs.decode(field, data, allow_pickle=False) if plain else None
    except (SampleError, ValueError, RecursionError):
        value = None
    return f"{len(data):,} bytes" if value is None else _BRIEF.repr(value)
