"""Turning what the user's function returns into columns and fields."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import pyarrow as pa

from shards.errors import OptionError, SampleError
from shards.format import arrays, codecs, media
from shards.reader.dataset.store import Store
from shards.reader.order.arrays import Ints
from shards.writer.output.encoding import Encoder

from .. import new_columns

# These are extensions in webdataset, but by themselves they name a number to filter or sort by.
_NUMBERS = ("cls", "cls2", "class", "count", "id", "index", "inx")


class Results(NamedTuple):
    """The values for some samples."""

    positions: Ints
    columns: dict[str, pa.Array | pa.ChunkedArray]
    fields: dict[str, list[bytes | None]]

    def pick(self, places: Ints) -> "Results":
        columns = {name: values.take(places) for name, values in self.columns.items()}
        fields = {name: [each[n] for n in places.tolist()] for name, each in self.fields.items()}
        return Results(self.positions[places], columns, fields)


def is_field(name: str) -> bool:
    """Whether a result with this name is stored as a field, and not in the index."""
    return name.lower() not in _NUMBERS and codecs.has_codec(name)


def check_names(store: Store, names: Collection[str], rows: Ints, replace: bool) -> None:
    """Refuse results that the dataset cannot take, or that would overwrite values unasked."""
    found, url = store.manifest, store.storage.url()
    computed = store.names.computed
    stored_fields = [field for field in found.fields if field not in computed]
    fields = [name for name in names if isinstance(name, str) and is_field(name)]
    for name in names:
        if name not in fields:
            store.names.check_new_column(name, fields)
            if name in store.names.copies:
                raise OptionError(
                    f"{name!r} is a column of the table that {url} came from, which its samples "
                    "hold too. Choose another name, or change it with shards.Editor."
                )
            values = store.columns([name], rows)[name] if name in found.columns else pa.nulls(0)
            taken = values.null_count < len(values)
        elif name in computed:
            taken = store.layers[name].present[rows].any()
        elif name in stored_fields or name in store.names.columns or name.startswith("__"):
            raise OptionError(
                f"{url} already uses the name {name!r}, and compute replaces only fields that it "
                f"has added. Choose another name, such as 'new.{name.rpartition('.')[2]}'."
            )
        elif (
            (medium := media.of_field(name))
            and medium.main_field(stored_fields)
            and medium.main_field([*stored_fields, name]) == name
        ):
            raise OptionError(
                f"A field {name!r} would take the place of the main {medium.noun} of {url}. Choose "
                f"a longer name, such as 'new.{name.rpartition('.')[2]}'."
            )
        else:
            taken = False
            same_but_case = [
                other for other in {*found.fields, *fields} if other.lower() == name.lower()
            ]
            Encoder().encode({"__key__": "any"} | dict.fromkeys(same_but_case, b""), None)
        if taken and not replace:
            raise OptionError(
                f"{url} already has {name!r} for some of these samples. Pass replace=True, or "
                "choose another name."
            )


def positions_of_keys(keys: Any, positions: Ints, expected: list[str]) -> Ints:
    """Return the positions of the samples with these keys. `expected` has each position's key."""
    keys = keys.tolist() if hasattr(keys, "tolist") else keys
    if not isinstance(keys, list | tuple) or not all(isinstance(key, str) for key in keys):
        raise OptionError(
            "With collate or map_batch, compute matches results to samples by key. Keep the list "
            "of keys in the batch as '__key__', or return it from the function under that name."
        )
    if list(keys) == expected:
        return positions
    places = dict(zip(expected, range(len(expected)), strict=True))
    if len(places) < len(expected) or len(set(keys)) < len(keys) or not places.keys() >= set(keys):
        raise OptionError(
            f"The batch that starts with {expected[0]!r} has come back with keys that are repeated "
            "or are not its own, so its results cannot be matched to its samples."
        )
    return positions[[places[key] for key in keys]]


def encode_results(returned: Any, positions: Ints, key_at: Callable[[int], str]) -> Results:
    """Check and encode one batch's results. They share no memory with the batch."""
    count = len(positions)
    if not isinstance(returned, Mapping) or not returned.keys() - {"__key__"}:
        raise OptionError(
            "The function must return a dict such as {'score': scores}, with a value for each "
            f"sample; got {returned!r:.80}."
        )
    results = Results(positions, {}, {})
    for name, values in returned.items():
        if name == "__key__":
            continue
        sized = hasattr(values, "__len__") and getattr(values, "ndim", 1) > 0
        single = not sized or isinstance(values, str | bytes | Mapping | set)
        if single or len(values) != count:
            what = f"one {type(values).__name__}" if single else f"{len(values):,} values"
            raise OptionError(
                f"The function gave {what} for {name!r}, where it needs a value for each of the "
                f"{count:,} samples in the batch that starts with {key_at(positions[0])!r}."
            )
        if isinstance(name, str) and is_field(name):
            results.fields[name] = _encode_field(name, values, lambda n: key_at(positions[n]))
        else:
            results.columns[name] = new_columns.array_of(name, values)
    return results


def _encode_field(field: str, values: Any, key_of: Callable[[int], str]) -> list[bytes | None]:
    if hasattr(values, "detach"):
        values = values.detach().cpu()  # One copy from the device, and not one for each sample.
        plain = field.lower().rpartition(".")[2] == "npy" and "bfloat" not in str(values.dtype)
        values = arrays.as_array(values) if plain else [row.clone() for row in values]
    elif isinstance(values, pa.Array | pa.ChunkedArray):
        values = values.to_pylist()
    encoded: list[bytes | None] = []
    try:
        for value in values:
            encoded.append(None if value is None else codecs.encode(field, value))
    except SampleError as error:
        raise SampleError(f"Sample {key_of(len(encoded))!r}: {error}.") from error.__cause__
    return encoded
