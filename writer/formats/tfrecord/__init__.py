"""The `tfrecord` format: `tf.Example` records, for detection or as the rows of a table."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from shards.errors import SourceError
from shards.storage import Storage, listing

from ...annotations import detection, paired
from ...files import names, splitting
from ...files.division import Division, SectionSpans, Span
from ...files.source_files import Files
from ...jobs.tasks import Item, Problem
from ...options import COLUMN_OPTIONS, Options
from ...source import Section, Sections, Source, Split
from ...tables.base import RowCount
from .. import Format
from . import tfrecord_file, tfrecord_objects, tfrecord_rows
from .tfrecord_example import examples

_NAMED = re.compile(r"\.(tfrecords?|tfrec|records?)([-_.]\d+(-of-\d+)?)?(\.(gz|gzip|z|zz|zlib))?\Z")
_UNNAMED = re.compile(r"([^.]*|.*-of-\d+|.*\.tfr?)(\.gz)?")  # Such as train-00000-of-01024.


class _Findings(NamedTuple):
    """What a file's records hold."""

    columns: tfrecord_rows.Columns
    objects: tfrecord_objects.FileSurvey
    row_counts: RowCount
    fault: Problem | None  # The first bad record.


def recognise(files: Files, options: Options) -> bool:
    """Whether any file is named as TFRecords are, or has no telling name and starts like one."""
    return bool(_record_files(files))


def read(files: Files, options: Options) -> Source:
    """Make a sample for each record. A first pass finds their classes and types."""
    storage = files.storage
    found = _record_files(files) or [entry.name for entry in files.entries]
    groups = splitting.by_split(files, sorted(found, key=listing.natural), "rows")
    notes: list[str] = []
    division = Division.of(files, groups)
    division.cut()
    findings = division.gather_findings("examples", partial(_inspect, division.storage), _Findings)
    columns, survey = tfrecord_rows.Columns(), tfrecord_objects.Survey()
    for split, section_spans in division.by_split().items():
        for span in (span for each in section_spans for span in each.spans if span in findings):
            with _errors_at(storage.url(span.name)):
                columns.include(findings[span].columns)
            survey.include(findings[span].objects, split)
    row_counts = {span: inspected.row_counts for span, inspected in findings.items()}
    first = next((inspected.fault for inspected in findings.values() if inspected.fault), None)
    if not columns.found:
        fault = ": ".join(first) if first else f"{storage.url(found[0])} is empty"
        raise SourceError(f"{fault}, and no record has any feature. Check the files.")
    as_rows = any(getattr(options, name) for name in COLUMN_OPTIONS)
    if as_rows or not tfrecord_objects.are_for_detection(columns.found):
        made = tfrecord_rows.splits_of(files, division, row_counts, columns, options, notes)
        return Source(format="tfrecord", splits=made, notes=notes)
    if unstored := tfrecord_objects.unstored_features(columns.found):
        notes.append(f"Read as detection records, without {names.some(unstored, 8)}.")
        files.account.report_missing(
            "in the records, for which a detection sample has no place",
            storage,
            (f"{found[0]}/{feature}" for feature in unstored if feature.endswith("/encoded")),
            "Read the records as rows, with --field FIELD=FEATURE.",
        )
    categories = survey.categories()
    numbers = {category["name"]: category["id"] for category in categories}
    made = [
        Split(
            name=split,
            items=Sections(
                partial(
                    _sections,
                    division.storage,
                    section_spans,
                    row_counts,
                    survey.key_feature(split),
                )
            ),
            make=partial(tfrecord_objects.make, numbers, survey.key_feature(split)),
            count=sum(
                row_counts[s].rows for each in section_spans for s in each.spans if s in row_counts
            ),
            metadata={"categories": categories},
            schema=detection.SCHEMA,
            basis=str(survey.key_feature(split)),
        )
        for split, section_spans in division.by_split().items()
    ]
    return Source(format="tfrecord", splits=made, notes=notes)


def _record_files(files: Files) -> list[str]:
    paths = {entry.name: posixpath.basename(entry.name).lower() for entry in files.non_images}
    if named := [path for path, name in paths.items() if _NAMED.search(name)]:
        return named
    others = [path for path, name in paths.items() if _UNNAMED.fullmatch(name)]
    looks_right = partial(tfrecord_file.looks_right, files.storage)
    if not any(map(looks_right, paired.probes(others))):
        return []
    # A numbered part counts even if it is damaged, but a README does not.
    return [path for path in others if re.search(r"\d", paths[path]) or looks_right(path)]


def _inspect(storage: Storage, span: Span) -> _Findings:
    columns, objects = tfrecord_rows.Columns(), tfrecord_objects.FileSurvey()
    good, bad, first, url = 0, 0, None, storage.url(span.name)
    for parsed in examples(storage, span.name):
        if isinstance(parsed, Problem):
            first, bad = first or parsed, bad + 1
            continue
        good, where = good + 1, f"{url}, record {parsed.number}"
        with _errors_at(where):
            columns.add(parsed.example)
        objects.add(parsed.example, where)
    return _Findings(columns, objects, RowCount(good, bad), first)


@contextmanager
def _errors_at(where: str) -> Iterator[None]:
    try:
        yield
    except SourceError as error:
        raise SourceError(f"{where}: {error}. Convert such files apart.") from None


def _sections(
    storage: Storage,
    section_spans: list[SectionSpans],
    row_counts: dict[Span, RowCount],
    key: str | None,
) -> list[Section]:
    """Make the sections. Without a `key` records are numbered, and unseen files count as empty."""
    sections, first = [], 0
    for _, spans, readers in section_spans:
        items = partial(_items, storage, [span.name for span in spans], first)
        sections.append(Section(items=items, readers=readers, first=first))
        first += 0 if key else sum(sum(row_counts.get(span, ())) for span in spans)
    return sections


def _items(storage: Storage, group: Sequence[str], first: int) -> Iterator[Item]:
    """Yield the records. A bad one takes a number too, so mending it moves no key."""
    records = ((name, record) for name in group for record in tfrecord_file.records(storage, name))
    for number, (name, record) in enumerate(records, first):
        if isinstance(record, Problem):
            yield Item(record.where, 0, record, 0)
        else:
            where = f"{storage.url(name)}, record {record[0]}"
            yield Item(where, len(record[1]) + 2048, (number, record[1]))


FORMAT = Format(
    name="tfrecord",
    priority=20,
    evidence="files are named as TFRecords, or start like them",
    recognise=recognise,
    read=read,
    options=("images", *COLUMN_OPTIONS),
)
