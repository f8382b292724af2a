"""From the files of a table to the splits that they make."""

import dataclasses
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from shards.format import rows

from ..files.division import SectionSpans, Span
from ..files.source_files import Files
from ..jobs.tasks import Item
from ..options import Options
from ..source import Section, Sections, Split
from . import (
    roles,
    row_blocks,
    split_column,
    token_samples,
)
from .base import Table
from .items import RowItems, first_paths, named_files
from .linked import Linked
from .samples import Maker
from .segment_items import SegmentItems


def splits_of(table: Table, files: Files, options: Options) -> list[Split]:
    """Make the splits of a table's files. Assumptions are added to the table's notes."""
    if options.splits:
        split_column.check(table)
    tokenising = token_samples.applies(table, options)
    asked = token_samples.options_for_roles(table, options) if tokenising else options
    note_count = len(table.notes)
    found = roles.assign(table, asked, table.notes, not (tokenising or options.columnar))
    if options.columnar:
        found = row_blocks.columnar_roles(found, options, table.notes)
    elif tokenising:
        found = roles.only_asked(found, options, table.notes)
    else:
        table.notes.extend(row_blocks.columnar_hint(table, found))
    linked = Linked.of(files, paths_by_table := first_paths(table, found), table.in_memory)
    names_files = any(each.holding.startswith("path") for each in found.file_columns)
    if names_files or any(paths_by_table.values()) or table.in_memory:
        table.division.team.share_tasks()
    guessed = len(found.file_columns) == len(found.assumed)
    if found.assumed and guessed and (lost := linked.none_found(paths_by_table)):
        # Convert the table without its media, which may be what is wanted.
        del table.notes[note_count:]
        found = roles.assign(table, asked, table.notes, finds_media=False)
        files.account.report_missing(
            "that the table names, but that cannot be found",
            files.storage,
            [lost],
            "Nor can its other first files. Give --images the folder where their paths start.",
        )
    metadata: dict[str, Any] = {rows.METADATA: found.describe(table.schema)}
    maker = token_samples.Maker.of(table, found, linked, options) if tokenising else None
    if maker is not None:
        metadata = dict(maker.records.metadata)
    if found.classes is not None:
        metadata["classes"] = found.classes
    layout = row_blocks.layout_for(table.schema, found) if options.columnar else None

    if found.file_columns and max(len(files.seen), len(files.entries)) > len(table.division.names):
        look = partial(named_files, table.read_span, found, linked)
        for urls in table.division.gather_findings(
            ("files", found.file_columns), look, list[str]
        ).values():
            files.account.use_listed("files that rows name", urls)
        if table.division.team.lacks_findings:  # Other parts' rows may name the remaining files.
            others = (entry.name for entry in files.entries)
            files.account.leave_out("that other parts' rows may name", files.storage, others, "")
    split = Split(
        name="",
        items=(),
        make=Maker(found, linked),
        metadata=metadata,
        schema=found.index_schema,
        may_be_empty=table.typed,
        basis=_describe_types(table, found, tokenising),
    )
    row_items = RowItems(
        read=table.read_span,
        columns=table.schema.names,
        roles=found,
        linked=linked,
        tokenising=tokenising,
    )
    cutter = None
    if maker is not None:
        stamp = maker.records.stamp
        split = dataclasses.replace(split, make=maker, schema=maker.schema, stamp=stamp)
    elif layout is not None and options.packing is not None:
        cutter = row_blocks.Cutter(
            roles=found,
            layout=layout,
            where=linked.where,
            packing=options.packing,
            read_groups=table.read_span if table.in_workers else None,
        )
        split = dataclasses.replace(split, make=cutter, layout=layout)
    return [
        dataclasses.replace(
            split,
            name=name,
            items=Sections(partial(_sections, table, section_spans, row_items, cutter)),
            count=_rows_in(table, [span for each in section_spans for span in each.spans]),
        )
        for name, section_spans in table.division.by_split().items()
    ]


def _sections(
    table: Table,
    section_spans: list[SectionSpans],
    row_items: RowItems,
    cutter: row_blocks.Cutter | None,
) -> list[Section]:
    """Make a split's sections. One whose first row's number is unknown starts at 0 for now."""
    division, found, sections = table.division, row_items.roles, []
    lacks_classes = found.class_numbers is not None and division.team.lacks_findings
    total = sum(division.weight(span) for each in section_spans for span in each.spans)
    paths = [
        found.fields[f].column for f in found.recording_fields if found.fields[f].holding == "path"
    ]
    if paths and found.times and found.times.start:
        # Rows may come in any order.
        every = [span for each in section_spans for span in each.spans]
        return [Section(items=partial(SegmentItems(row_items, paths[0]), every, 0))]
    first: int | None = 0
    for _, spans, readers in section_spans:
        row_counts = {span: table.row_counts[span] for span in spans if span in table.row_counts}
        items: Callable[[], Iterator[Item]] = partial(row_items, spans, first or 0)
        if cutter is not None:
            # The table's length is estimated from this section alone, since a part may know no
            # more.
            weight = sum(map(division.weight, spans)) or 1
            most = row_blocks.block_rows((_rows_in(table, spans) or 0) * total // weight)
            items = partial(cutter.items, table.read_span, row_counts, most, first or 0)
        provisional = lacks_classes or first is None
        section_readers = None if division.team.shares_tasks else readers
        sections.append(
            Section(
                items=items, readers=section_readers, first=first or 0, is_provisional=provisional
            )
        )
        if found.key is None and first is not None:
            first = (
                first + sum(map(sum, row_counts.values()))
                if len(row_counts) == len(spans)
                else None
            )
    return sections


def _rows_in(table: Table, spans: list[Span]) -> int | None:
    known = all(span in table.row_counts for span in spans)
    return sum(table.row_counts[span].rows for span in spans) if known else None


def _describe_types(table: Table, found: roles.Roles, tokenising: bool) -> str:
    """Describe the types that the samples depend on. Tokens ignore the columns that they omit."""
    used = {found.key, *(each.column for name, each in found.fields.items() if name == "cls")}
    used |= {each.column for each in found.index.values()}
    return repr(
        [
            (field.name, str(field.type), field.metadata, table.readings.get(field.name))
            for field in table.schema
            if field.name in used or not tokenising
        ]
    )
