"""The `decode` stage: webdataset's handlers, with upright images and without pickles."""

import random
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from webdataset import autodecode

from shards.errors import OptionError, SampleError, ShardsError
from shards.format import codecs, images, media
from shards.format.blocks import Sample
from shards.format.columns import MISSING, columns_of
from shards.format.recordings import cutting, excerpt
from shards.format.recordings.excerpt import Excerpt
from shards.threads import in_threads

from ..batch import Allocator, Batch
from . import following
from .augment.transform import Transform
from .crops import CenterCrop, FitBucket, RandomResizedCrop, Resize
from .file_decoder import FileDecoder, ImageDecoder
from .handlers import Handler, ImageSpec, checked, idle, takes
from .image_stack import ImageStack, Placing, new_image
from .masks import decode_mask
from .recordings import Audio, Clip

_PASSING_NOTES = (
    FileDecoder.START,
    FileDecoder.WINDOW,
    FileDecoder.SECONDS,
    FileDecoder.HAS_SOUND,
    FileDecoder.VALUES,
)
_OUR_HANDLERS = (
    ImageSpec,
    RandomResizedCrop,
    CenterCrop,
    Resize,
    FitBucket,
    Transform,
    Audio,
    Clip,
)


class Decoder:
    """Decodes each field that holds bytes, with the first handler that knows it."""

    def __init__(
        self,
        handlers: Sequence[Handler | str],
        *,
        pre: Sequence[Handler] | None,
        post: Sequence[Handler] | None,
        only: str | Collection[str] | None,
        columns: Collection[str],
        allow_pickle: bool,
        masks: Collection[str] = (),
    ) -> None:
        given = [*(pre or ()), *handlers, *(post or ())]
        self._clip_sounds = [each.audio for each in given if isinstance(each, Clip) and each.audio]
        given = checked([*given, *self._clip_sounds])
        self.draws = any(getattr(h, "draws", not isinstance(h, ImageSpec)) for h in given)
        # The user's own handlers are the user's functions, which see one sample at a time.
        self.takes_columns = all(type(handler) in _OUR_HANDLERS for handler in given)
        self._handlers: list[Any] = [autodecode.gzfilter] if pre is None else []
        self._handlers += given if post is not None else [*given, codecs.decode]
        self._decodes_files, self._uses_codecs = bool(given), post is None
        self.gives_sounds = any(isinstance(handler, Audio) for handler in given)
        self._draws_moments = {
            handler.medium.name
            for handler in given
            if isinstance(handler, Clip) or (isinstance(handler, Audio) and handler.seconds)
        } | {handler.medium.name for handler in self._clip_sounds}
        self._only = set(only.split()) if isinstance(only, str) else only
        self._columns, self._allow_pickle = frozenset(columns), allow_pickle
        # Masks follow the first of our handlers for images. Without one they are like any field.
        ours = [handler for handler in given if isinstance(handler, ImageDecoder | ImageSpec)]
        self._masks = frozenset(masks if ours else ())
        self._mask_handler = next(iter(ours), None)
        self._needs_boxes = any(isinstance(h, ImageDecoder) and h.needs_boxes for h in ours)

    def expands(self, fields: Collection[str]) -> bool:
        """Whether samples with these fields can become many times as large."""
        return self._decodes_files or any(
            codecs.codec_of(field).compressed and not media.of_field(field)
            for field in filter(self._wants, fields)
        )

    def check_after(self, earlier: Sequence["Decoder"], fields: Collection[str]) -> None:
        """Refuse what the stream's earlier `decode` stages would make idle, or put out of step."""
        held = {media.of_field(field) or media.BY_PLURAL.get(field) for field in fields}
        has_only_videos = media.VIDEO in held and media.IMAGE not in held
        for handler in self._handlers:
            if isinstance(handler, FileDecoder):
                own = [field for field in fields if self._decodes(field, [handler])]
                done = [any(d._decodes(field, d._handlers) for d in earlier) for field in own]
                if own and all(done):
                    raise idle(handler, "an earlier decode")
                if isinstance(handler, ImageDecoder) and has_only_videos:
                    raise OptionError(
                        f"{handler!r} would do nothing, since it takes images and this stream has "
                        "videos. Give a crop to the clip, as in Clip(crop=...)."
                    )
        moments = [d._draws_moments for d in (*earlier, self) if d._only is None]
        if len(set().union(*moments)) > max(map(len, moments), default=0):
            raise OptionError(
                "Clip and Audio(seconds=...) in two calls of decode would take different moments. "
                "Give both to one call. If they do not belong together, name a field with only=."
            )

    def __call__(self, sample: Sample, columns: dict[str, Any] | None = None) -> Sample:
        """Decode a sample. Positions among its index `columns` are moved in place."""
        if not isinstance(sample, dict):
            raise OptionError("decode needs dict samples. Put it before to_tuple.")
        decoded = {**sample, **self._first_notes(sample)}
        seed = random.getrandbits(64) if self.draws else 0
        for field in self._in_order(sample):
            if _is_stored(field, sample[field]) and self._wants(field):
                if self._needs_boxes:
                    decoded[FileDecoder.VALUES] = self._followers((columns or {}) | decoded)
                if field in self._masks:
                    decoded[field] = self._mask(field, sample, decoded, seed)
                else:
                    decoded[field] = self._value(field, sample[field], decoded, seed, new_image)
        if windows := _without_notes(decoded):
            files = [field for field in sample if field not in self._masks]
            for values in filter(None, (decoded, columns)):
                own = self._followers(values)
                values |= following.changes(sample.get("__key__"), own, windows, files)
        return decoded

    def on_columns(self, batch: Batch, seeds: list[int], allocate: Allocator | None) -> bool:
        """The batch stage. Crops are written straight into one tensor for each field."""
        columns = batch.columns
        if not isinstance(columns, dict):
            return False
        notes: dict[int, Sample] = {}  # For each row, what decoders are given and what they add.
        files = {f: v for f, v in columns.items() if media.of_field(f)}
        for field in self._in_order(columns):
            if isinstance(values := columns[field], list) and self._wants(field):
                decoded = self._by_codec(field, values)
                if decoded is None:
                    decoded = self._one_by_one(field, batch, seeds, notes, allocate, files)
                columns[field] = decoded
        self._follow(batch, {row: _without_notes(own) for row, own in notes.items()}, files)
        if any(notes.values()):
            added = columns_of([notes.get(row, {}) for row in range(len(batch))], MISSING)
            if self._clip_sounds:  # Some samples may have a sound beside the video, and some not.
                for name in added.keys() & columns.keys():
                    pairs = zip(columns[name], added[name], strict=True)
                    columns[name] = [new if old is MISSING else old for old, new in pairs]
            for name in [name for name in added if name not in columns]:
                columns[name] = added[name]
                batch.has_gaps |= any(value is MISSING for value in added[name])
        return True

    def _follow(
        self, batch: Batch, windows: dict[int, following.Windows], files: dict[str, Any]
    ) -> None:
        """Move the positions in a batch's decoded columns."""
        columns: Any = batch.columns
        fields = self._following_columns(columns)
        unmasked, moved = files.keys() - self._masks, defaultdict[str, dict[int, Any]](dict)
        for row in windows if fields else ():
            if windows[row] and row not in batch.failures:
                own, values = (
                    following.row_of(files, unmasked, row),
                    following.row_of(columns, fields, row),
                )
                try:
                    changes = following.changes(batch.keys[row], values, windows[row], own)
                except SampleError as error:
                    batch.failures[row], changes = error, {}
                for field, value in changes.items():
                    moved[field][row] = value
        for field, rows in moved.items():
            columns[field] = [rows.get(row, value) for row, value in enumerate(columns[field])]

    def _in_order(self, fields: Collection[str]) -> list[str]:
        """Put the fields that others depend on first.

        A sound may follow a clip, a mask follows its image, and a crop may go by the boxes. The
        files of lists follow nothing.
        """
        ordered = list(fields)
        if len(self._draws_moments) > 1:
            ordered.sort(key=lambda field: (field in media.BY_PLURAL, not media.VIDEO.holds(field)))
        if self._needs_boxes:
            ordered.sort(key=lambda field: not following.may_follow(field))
        if self._masks:
            ordered.sort(key=self._masks.__contains__)
        return ordered

    def _first_notes(self, files: Sample) -> Sample:
        """What a clip must know of the other fields of its sample."""
        has_sound = self._clip_sounds and any(
            media.AUDIO.holds(field) and _is_stored(field, value) for field, value in files.items()
        )
        return {FileDecoder.HAS_SOUND: True} if has_sound else {}

    def _wants(self, field: str) -> bool:
        chosen = self._only is None or field in self._only
        return chosen and field[:2] != "__" and field not in self._columns

    def _follows(self, field: str) -> bool:
        return following.may_follow(field) and (self._only is None or field in self._only)

    def _followers(self, sample: Sample) -> Sample:
        return {name: value for name, value in sample.items() if self._follows(name)}

    def _following_columns(self, columns: dict[str, Any]) -> list[str]:
        return [
            field
            for field, values in columns.items()
            if isinstance(values, list | np.ndarray) and self._follows(field)
        ]

    def _decodes(self, field: str, handlers: Sequence[Any]) -> bool:
        """Whether one of our own handlers among these decodes a field's files."""
        name = media.BY_PLURAL[field].name if field in media.BY_PLURAL else field
        return self._wants(field) and any(takes(handler, name) for handler in handlers)

    def _by_codec(self, field: str, values: list[Any]) -> list[Any] | None:
        """A whole column decoded by its codec, or None if each value needs a look of its own."""
        handled = field.rpartition(".")[2] == "gz" or (
            self._decodes_files and media.of_field(field) is not None
        )
        handled |= any(type(each) is ImageSpec and each.takes(field) for each in self._handlers)
        if self._uses_codecs and not handled and set(map(type, values)) == {bytes}:
            with suppress(Exception):
                return codecs.decode_batch(field, values, self._allow_pickle)
        return None

    def _one_by_one(
        self,
        field: str,
        batch: Batch,
        seeds: list[int],
        notes: dict[int, Sample],
        allocate: Allocator | None,
        files: dict[str, Any],  # The columns of images, sounds and videos as they were.
    ) -> Any:
        columns: Any = batch.columns
        values, shapes = list(columns[field]), columns.get("__shape__")
        stack = ImageStack(len(values), allocate)
        followers = self._following_columns(columns) if self._needs_boxes else []
        if batch.excerpts and self._decodes(field, self._handlers):  # One wait for the whole batch.
            unread = {e.recording.identity: e for e in excerpt.among(values) if e.needs_fetching}
            in_threads(Excerpt.fetch_outline, list(unread.values()))
        for row, data in enumerate(values):
            if _is_stored(field, data) and row not in batch.failures:
                row_notes = notes.get(row) or ({"__shape__": shapes[row]} if shapes else {})
                if self._clip_sounds:
                    row_notes |= self._first_notes(following.row_of(files, files, row))
                if self._needs_boxes:
                    row_notes[FileDecoder.VALUES] = following.row_of(columns, followers, row)
                seed = seeds[row] if seeds else 0
                try:
                    if field in self._masks:
                        own = following.row_of(files, files, row)
                        values[row] = self._mask(field, own, row_notes, seed)
                    else:
                        values[row] = self._value(field, data, row_notes, seed, stack.placing(row))
                except SampleError as error:
                    batch.failures[row] = error
                if row_notes:
                    notes[row] = row_notes
        return stack.column(values)

    def _mask(self, field: str, stored: Sample, sample: Sample, seed: int) -> Any:
        files = {name: value for name, value in stored.items() if name not in self._masks}
        assert self._mask_handler is not None
        return decode_mask(self._mask_handler, field, stored[field], files, sample, seed)

    def _value(self, field: str, data: Any, sample: Sample, seed: int, placing: Placing) -> Any:
        """What a field's bytes, or each file in its list, decode to. Sounds add their lengths."""
        listed, values, lengths = isinstance(data, list), [], []
        added = defaultdict[str, list[Any]](list)
        name = media.BY_PLURAL[field].name if listed else field
        for number, file in enumerate(data if listed else [data]):
            if listed:
                sample.pop(FileDecoder.START, None)
                sample.pop(FileDecoder.SECONDS, None)
            try:
                own = new_image if listed else placing
                values.append(self._handled(f".{name}", file, sample, seed, own))
            except Exception as error:
                if isinstance(error, ShardsError) and not isinstance(error, SampleError):
                    raise
                where = f"{field}[{number}]" if listed else f"field {field!r}"
                raise SampleError(f"{where} cannot be decoded: {error}") from error
            if FileDecoder.TIMES in sample:
                added[f"{field}_times"].append(sample.pop(FileDecoder.TIMES))
            if FileDecoder.TRACK in sample:
                track = f"{field}_audio" if listed or "audio" in sample else "audio"
                added[track].append(sample.pop(FileDecoder.TRACK))
                added[f"{track}_lengths"].append(sample.pop(FileDecoder.LENGTH))
            if FileDecoder.LENGTH in sample:
                lengths.append(sample.pop(FileDecoder.LENGTH))
            if window := sample.pop(FileDecoder.WINDOW, None):
                sample.setdefault(FileDecoder.WINDOWS, {}).setdefault(field, []).append(window)
        for entry, each in added.items():
            sample.setdefault(entry, each if listed else each[0])
        if not listed:
            if lengths:
                sample.setdefault(f"{field}_lengths", lengths[0])
            return values[0]
        if self.gives_sounds and field == media.AUDIO.plural:
            sample.setdefault(f"{field}_lengths", lengths)
        return values

    def _handled(self, name: str, data: Any, sample: Sample, seed: int, placing: Placing) -> Any:
        for handler in self._handlers:
            if isinstance(handler, FileDecoder):
                if handler.medium.holds(name):
                    return handler.apply(data, sample, seed, placing)
                continue
            if handler is codecs.decode or handler is autodecode.basichandlers:
                return codecs.decode(name, data, self._allow_pickle)
            if isinstance(data, Excerpt) and (
                type(handler) is ImageSpec or handler is autodecode.gzfilter
            ):
                continue
            result = handler(name, cutting.bytes_of(data))
            if result is None and name == ".image" and handler is not autodecode.gzfilter:
                result = handler(f".{images.read_header(data).extension}", data)
            if isinstance(result, autodecode.Continue):
                name, data = result.key, result.data
            elif result is not None:
                return result
        return data


def _is_stored(field: str, value: Any) -> bool:
    """Whether a value is still a field's bytes, or those of a list of files."""
    if type(value) is list and field in media.BY_PLURAL:
        return all(type(file) in (bytes, Excerpt) for file in value)
    return type(value) in (bytes, Excerpt)


def _without_notes(sample: Sample) -> following.Windows:
    """Take out what the decoders have noted only for one another, and give the windows."""
    for note in _PASSING_NOTES:
        sample.pop(note, None)
    return sample.pop(FileDecoder.WINDOWS, {})
