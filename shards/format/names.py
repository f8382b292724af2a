"""What a name means in a dataset: a field, a column of the index, or a column of its table.

Reading, filtering, editing and exporting all ask here. The rules are:

- `key` is the sample's key, and `cls` its label, whether a field or only the index holds that.
- Any other column of the table that a dataset came from is the table's. The index may have a copy.
- Where a value for each sample is asked for, a field comes before a column of the same name.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any, Self

import pyarrow as pa

from shards.errors import OptionError, SampleError
from shards.format import columnar, images, index, manifest, media, rows
from shards.format.recordings import excerpt
from shards.lazy import cached_property


@dataclass
class Names:
    """The names of one version. An edit changes its own copy as it goes."""

    url: str
    fields: set[str]
    computed: set[str]  # Those of the fields that have shards of their own.
    indexed: dict[str, str]  # The index's columns, with their types as text.
    tabled: dict[str, pa.DataType]  # The columns in a columnar dataset's blocks.
    table: dict[str, Any]  # Which column of the source's table filled what, if it was one.
    has_segments: bool = False

    @classmethod
    def of(cls, found: manifest.Manifest, url: str) -> Self:
        layout = columnar.layout_of(found.columnar) if found.columnar else None
        tabled = (
            {n: layout.block_schema.field(n).type for n in layout.schema.names} if layout else {}
        )
        table = found.metadata.get(rows.METADATA)
        computed = set(manifest.computed_fields(found))
        table = table if isinstance(table, dict) else {}
        return cls(
            url,
            set(found.fields),
            computed,
            dict(found.columns),
            tabled,
            table,
            manifest.has_segments(found),
        )

    @property
    def columns(self) -> list[str]:
        """The index's columns, and then those that only the blocks have."""
        return list(dict.fromkeys([*self.indexed, *self.tabled]))

    @cached_property
    def copies(self) -> dict[str, str]:
        """For each index column that is a copy of one of the table's, the name of that column."""
        pairs = self.table.get("index", {}).items()
        return {name: column for name, column in pairs if not rows.is_length(name, column)}

    def is_in_blocks(self, name: str) -> bool:
        """Whether a column's values must come from a columnar dataset's blocks."""
        if name not in self.tabled or name == "key":
            return False
        if name == "cls":
            return "cls" not in self.fields
        return name not in self.indexed or self.copies.get(name) != name

    def has_exact_copy(self, name: str) -> bool:
        """Whether the index has a column of the blocks under the same name and type."""
        return self.copies.get(name) == name and self.indexed.get(name) == str(self.tabled[name])

    def table_column(self, name: str) -> str | None:
        """The column of the source's table that holds a column's values, if any does."""
        if name in self.indexed and name in self.copies:
            return self.copies[name]
        return name if self.is_in_blocks(name) else None

    def type_in_table(self, column: str) -> pa.DataType:
        return rows.plain_type(rows.schema_of(self.table).field(column).type)

    def check_unambiguous(self, name: str) -> None:
        """Refuse `key` or `cls` as a column where the table has another column of that name."""
        if name not in ("key", "cls") or "schema" not in self.table or self.is_in_blocks(name):
            return
        source = self.table.get("key") if name == "key" else self.table.get("fields", {}).get(name)
        if source != name and name in rows.schema_of(self.table).names:
            what, flag = ("key", "--key-column") if name == "key" else ("label", "--label-column")
            copy = [indexed for indexed, column in self.copies.items() if column == name]
            advice = f"The index has the latter as {copy[0]!r}" if copy else f"Use --index {name}"
            raise OptionError(
                f"In {self.url}, {name!r} could mean a sample's {what} or the table's own column. "
                f"{advice}, or convert with {flag} {name} to make them one."
            )

    @property
    def omitted(self) -> set[str]:
        """The index columns that the stored samples could fill but do not.

        Appended samples must leave them out too.
        """
        possible = {*media.column_types(self.fields - self.computed), *self.table.get("index", ())}
        return possible - self.indexed.keys() - {medium.count_column for medium in media.MEDIA}

    def check_new_column(self, name: Any, fields: Collection[str] = ()) -> None:
        """Refuse a name that an edit may not give to a column, also beside some more `fields`."""
        if not isinstance(name, str) or name in ("", "key") or name.startswith("__"):
            raise OptionError(f"{name!r} cannot name a new column: 'key' and '__...' are reserved.")
        if self.has_segments and name in excerpt.COLUMNS:
            raise OptionError(
                f"The column {name!r} says which part of a recording a segment is, and changing it "
                "would not move the segment. Convert the source again with other times."
            )
        if name in self.tabled:
            raise OptionError(
                f"{name!r} is a column in the table's blocks. Change its rows with update, or give "
                "the new column another name."
            )
        stored = tuple(sorted({*self.fields, *fields}))
        if name in stored or name in media.aliases(stored):
            raise OptionError(
                f"{name!r} is a field, which is stored in the samples. Change it with update, or "
                "give the column another name."
            )
        if name in ("width", "height") and media.IMAGE.main_field(stored):
            raise OptionError(f"The column {name!r} comes from the images. Choose another name.")

    def check_appended(self, fields: Collection[str], columns: Iterable[str]) -> None:
        """Refuse new samples that would give a name a second meaning."""
        if clash := self.computed.intersection(fields):
            raise SampleError(
                f"{min(clash)!r} is a computed field of {self.url}. Append the samples without it, "
                "and then give it to them with shards.compute or Editor.update."
            )
        for new, existing, kinds in [
            (set(fields) - self.fields, self.indexed, "an index column of {}, but a field"),
            (set(columns) - self.indexed.keys(), self.fields, "a field of {}, but an index column"),
        ]:
            if clash := new.intersection(existing).difference(index.SAMPLE_SCHEMA.names):
                raise SampleError(
                    f"{min(clash)!r} is {kinds.format(self.url)} of the new samples. Store it in "
                    "the same way in both."
                )


def fields_among(datasets: Collection[Names], columns: Collection[str]) -> list[str]:
    """Return the names that mean a field when datasets with these columns are read together."""
    stored = sorted({name for each in datasets for name in each.fields})
    aliases = [*media.aliases(tuple(stored)), *media.lists_in(stored, columns)]
    # A table's column of paths may be in the index as `audio` or `video`, and then keeps the name.
    return stored + [
        n for n in aliases if n not in stored and (n == images.MAIN or n not in columns)
    ]


def check_one_meaning(name: str, datasets: Collection[Names]) -> None:
    """Refuse a name that is a field of one dataset, and only a column of another."""
    as_field = next((each for each in datasets if name in each.fields), None)
    for each in datasets if as_field and name != "cls" else ():
        if as_field and name in each.columns and name not in each.fields:
            raise OptionError(
                f"{name!r} is a field of {as_field.url}, but only a column of {each.url}. Store it "
                "in the same way in both, as `field` can for Parquet, or stream them apart."
            )
