"""Cutting out the segment of a sound or a video that a row's times name, in a worker."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from shards.errors import SampleError
from shards.format import media
from shards.format.recordings import excerpt

from ..files import names
from ..output.media_fields import Recording, checked
from .times import Times


class _Opened(NamedTuple):
    url: str
    file: Recording
    whole: excerpt.Excerpt


class RowParts:
    """Cuts rows' segments, and keeps each field's latest recording open for the next rows.

    `shared` has the URLs of the recordings that several rows name.
    """

    def __init__(self, times: Times, shared: Collection[str]) -> None:
        self._times, self._shared, self.columns = times, shared, times.names
        self._opened: dict[str, _Opened] = {}

    def part(
        self, field: str, path: str, url: str, read: Callable[[], Any], cells: Mapping[str, Any]
    ) -> tuple[Recording, dict[str, Any]]:
        """Return a row's file or segment, and any index columns that the Encoder cannot derive.

        A file whose bytes are in the table has neither a `path` nor a `url`.
        """
        if not url or field not in self._opened or self._opened[field].url != url:
            medium: Any = media.of_field(field)
            file: Any = checked(medium, read())
            name = names.stem(names.cleaned(path.strip())) if path else None
            whole = replace(excerpt.excerpt_of(medium, file.data), name=name)
            self._opened[field] = _Opened(url, file, whole)
        (_, file, whole), times = self._opened[field], self._times
        duration = file.header.duration
        if (span := times.span(cells, duration, url in self._shared)) is None:
            place = zip(excerpt.COLUMNS, (whole.name, 0.0, duration), strict=True)
            return file, dict(place) if times.start else {}
        if fault := span.fault(duration):
            raise SampleError(
                f"{fault} (if {' and '.join(times.names)} are no times within the file, give "
                "--no-segments)"
            )
        part = replace(whole, span=span)
        return Recording(part, part.header()), {}
