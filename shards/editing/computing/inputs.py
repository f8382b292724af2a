"""Tracking which stored values a function reads, so that editing those clears its results."""

from collections.abc import Iterator
from typing import Any

from shards.format import media
from shards.reader.stream.stream import Stream


class Inputs:
    """The names that the function looks up, or all that the stream reads if that is unknown."""

    def __init__(self, stream: Stream) -> None:
        entries, work = stream._schedule.selection.entries, stream._work
        self._all = {*entries.fields, *entries.from_index, *entries.tabled}
        self._decodes = any(stage.expands for stage in work.pipeline.stages)
        # Any other stage may put one field's values under another's name.
        only_decodes = all(stage.decoder and stage.on_columns for stage in work.pipeline.stages)
        self._is_plain = only_decodes and not (
            work.collate or work.pipeline.batch_functions or entries.tabled
        )
        self._looked_up: set[Any] = set()

    def watch(self, batch: Any) -> Any:
        """Wrap a batch so that the function's look-ups are recorded, where that is reliable."""
        return (
            _WatchedBatch(batch, self._looked_up)
            if self._is_plain and type(batch) is dict
            else batch
        )

    def names(self) -> list[str]:
        """Return the fields and columns that the results so far depend on."""
        used = self._looked_up - {"__key__", "__pad__"}
        if not self._is_plain or not used <= self._all:
            return sorted(self._all)
        if self._decodes and used - {"txt", "cls"}:
            # Masks, positions and sounds are cut as the main image or video is.
            mains = media.aliases(tuple(sorted(self._all)))
            used |= mains.keys() - {media.AUDIO.name}
        return sorted(used)


class _WatchedBatch(dict[Any, Any]):
    """A batch that records which names are looked up. Taking all values counts as using all."""

    def __init__(self, batch: dict[Any, Any], looked_up: set[Any]) -> None:
        super().__init__(batch)
        self._looked_up, self._stored = looked_up, set(batch)

    def __getitem__(self, name: Any) -> Any:
        self._note(name)
        return super().__getitem__(name)

    def get(self, name: Any, default: Any = None) -> Any:
        self._note(name)
        return super().get(name, default)

    def pop(self, name: Any, *default: Any) -> Any:
        self._note(name)
        return super().pop(name, *default)

    def setdefault(self, name: Any, default: Any = None) -> Any:
        self._note(name)
        return super().setdefault(name, default)

    def __iter__(self) -> Iterator[Any]:
        # With this overridden, `**batch` and copies get each value through `__getitem__`.
        return super().__iter__()

    def items(self) -> Any:
        self._looked_up |= self._stored
        return super().items()

    def values(self) -> Any:
        self._looked_up |= self._stored
        return super().values()

    def popitem(self) -> tuple[Any, Any]:
        self._looked_up |= self._stored
        return super().popitem()

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (list(self.items()),)

    def _note(self, name: Any) -> None:
        if name in self._stored:
            self._looked_up.add(name)
