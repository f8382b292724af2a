"""Lists of classes and of categories, matched by name where samples of several sources meet."""

import json
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from shards.errors import OptionError, SampleError
from shards.format import label_maps

CLASSES, CATEGORIES = "classes", "categories"
Metadata = Mapping[str, Any]

_LISTS_OF_IDS = ("neg_category_ids", "not_exhaustive_category_ids")
_LISTS_OF_OBJECTS = ("annotations", "segments_info")


class Renumbering(NamedTuple):
    """The numbers that change when samples join others. It is false if none does."""

    classes: Mapping[int, int] = {}
    categories: Mapping[int, int] = {}

    def __bool__(self) -> bool:
        return bool(self.classes or self.categories)

    def of_column(self, labels: pa.ChunkedArray) -> pa.ChunkedArray:
        """Renumber the column `cls`."""
        old, new = (
            pa.array(list(each), pa.int64()) for each in (self.classes, self.classes.values())
        )
        labels = labels.cast(pa.int64())
        return pc.coalesce(pa.chunked_array([new]).take(pc.index_in(labels, old)), labels)

    def of_json(self, data: bytes) -> bytes:
        """Renumber the category ids in a sample's annotations."""
        try:
            value = msgspec.json.decode(data)
        except msgspec.MsgspecError as error:
            raise SampleError(
                f"its json cannot be read to match its categories ({error})"
            ) from None
        if not isinstance(value, dict):
            return data
        for name in _LISTS_OF_IDS:
            if isinstance(value.get(name), list):
                value[name] = list(map(self._category, value[name]))
        for name in _LISTS_OF_OBJECTS:
            for each in value[name] if isinstance(value.get(name), list) else ():
                if isinstance(each, dict) and "category_id" in each:
                    each["category_id"] = self._category(each["category_id"])
        return msgspec.json.encode(value)

    def _category(self, number: Any) -> Any:
        return self.categories.get(number, number) if type(number) is int else number


def joined(sources: Iterable[Metadata]) -> dict[str, Any]:
    """Merge the sources' lists. The first source that has a name gives its number."""
    found: dict[str, Any] = {}
    for metadata in sources:
        if (classes := _classes(metadata)) is not None:
            known = found.setdefault(CLASSES, list(classes))
            if classes[: len(known)] == known:
                known += classes[len(known) :]
            elif known[: len(classes)] != classes:
                names = set(map(_comparable_name, known))
                known += [each for each in classes if _comparable_name(each) not in names]
        if (categories := _categories(metadata)) is not None:
            known = found.setdefault(CATEGORIES, list(categories))
            if categories != known:
                known += _new_categories(known, categories)
    return found


def renumbering(own: Metadata, lists: Metadata, where: str) -> Renumbering:
    """Work out how a source's labels must change from its `own` lists to the merged `lists`."""
    classes, categories = {}, {}
    if (before := _classes(own)) and (after := _classes(lists)) and after[: len(before)] != before:
        classes = _match_by_name(enumerate(before), enumerate(after), CLASSES, where)
    if (before := _categories(own)) and (after := _categories(lists)) and before != after:
        old, new = ([(each["id"], each["name"]) for each in both] for both in (before, after))
        categories = {} if set(old) <= set(new) else _match_by_name(old, new, CATEGORIES, where)
    if classes and (masks := label_maps.fields_in(own)):
        raise OptionError(
            f"{where} numbers its classes otherwise than the samples that it joins, and its "
            f"{masks[0]} holds those numbers as pixels. Convert both with one list of classes."
        )
    return Renumbering(classes, categories)


def moved(before: Metadata, after: Metadata, name: str) -> Any:
    """Return a label whose number in the list `name` has changed, or None."""
    old, new = _numbers_by_name(before, name), _numbers_by_name(after, name)
    return next((json.loads(n) for n in old if n in new and not old[n] <= new[n]), None)


def check_other_lists(sources: Iterable[tuple[Metadata, str]]) -> None:
    """Refuse sources that differ in a further list, such as CIFAR-100's `coarse_classes`."""
    found: dict[str, tuple[Any, str]] = {}
    for metadata, where in sources:
        for name in (name for name in metadata if name.endswith(f"_{CLASSES}")):
            value, first = found.setdefault(name, (metadata[name], where))
            if value != metadata[name]:
                raise OptionError(
                    f"{first} and {where} differ in {name!r}, so their labels mean different "
                    "things. Give both the same list."
                )


def _classes(metadata: Metadata) -> list[Any] | None:
    return found if isinstance(found := metadata.get(CLASSES), list) else None


def _categories(metadata: Metadata) -> list[dict[str, Any]] | None:
    found = metadata.get(CATEGORIES)
    named = isinstance(found, list) and all(
        isinstance(each, dict) and type(each.get("id")) is int and "name" in each for each in found
    )
    return found if named else None


def _comparable_name(value: Any) -> str:
    return json.dumps(value, sort_keys=True)


def _numbers_by_name(metadata: Metadata, name: str) -> dict[str, set[int]]:
    """The numbers that each name has in one of the lists."""
    pairs: Iterable[tuple[int, Any]] = enumerate(_classes(metadata) or ())
    if name == CATEGORIES:
        pairs = [(each["id"], each["name"]) for each in _categories(metadata) or ()]
    found: dict[str, set[int]] = {}
    for number, value in pairs:
        found.setdefault(_comparable_name(value), set()).add(number)
    return found


def _new_categories(
    known: list[dict[str, Any]], others: list[dict[str, Any]]
) -> list[dict[str, Any]]:
    """Return those of `others` that have new names. Each keeps its id if that is free."""
    names = {_comparable_name(each["name"]) for each in known}
    taken = {each["id"] for each in known}
    new = [each for each in others if _comparable_name(each["name"]) not in names]
    free = iter(range(max([0, *taken, *(each["id"] for each in new)]) + 1, 2**63))
    return [each | {"id": next(free)} if each["id"] in taken else each for each in new]


def _match_by_name(
    old: Iterable[tuple[int, Any]], new: Iterable[tuple[int, Any]], what: str, where: str
) -> dict[int, int]:
    """Map each old number to the new one with the same name, where the two differ."""
    numbers: dict[str, list[int]] = {}
    for number, value in new:
        numbers.setdefault(_comparable_name(value), []).append(number)
    found, seen = {}, set()
    for number, value in old:
        if len(new_numbers := numbers[name := _comparable_name(value)]) > 1 or name in seen:
            raise OptionError(
                f"The {what} of {where} cannot be matched by name, since two are named {value!r}. "
                "Give them different names with shards.Editor."
            )
        seen.add(name)
        found[number] = new_numbers[0]
    return {before: after for before, after in found.items() if before != after}
