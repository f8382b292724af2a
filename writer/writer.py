"""`Writer`: a dataset written one sample at a time."""

import sys
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from types import TracebackType
from typing import Any, Self

from shards import native
from shards.errors import ConflictError, OptionError, SampleError, ShardsError
from shards.format.limits import KEY_BYTES
from shards.storage import Location, open_storage

from . import file_names
from .output.encoding import Encoder, Shape
from .output.publish import Publication
from .output.shard import BLOCK_SIZE, SHARD_SIZE, Packing, PlainRules, ShardWriter, Written

_OVERTAKEN = "finished, but another writer published first"


class Writer:
    """Writes samples to a folder or URL, and publishes them all at once when it is closed.

    If an exception leaves the `with` block, nothing is published.

    Args:
        dst: A folder, or an S3 or fsspec URL.
        mode: "create" refuses an existing dataset. The others are "append" and "overwrite".
        compression: "zstd", or "none" for plain tars.
        shard_size: The uncompressed bytes in a shard, as a number or as text such as "64MiB".
        block_size: The same for a block, the unit that is fetched and shuffled. Smaller blocks
            shuffle better and cost more requests.
        metadata: Anything that JSON can hold, to be stored with the dataset. When appending, its
            `classes` and `categories` name the new samples' labels, which are matched by name.
        storage_options: Credentials and settings for the URL's kind of storage.

    Example:
        >>> with shards.Writer("data/notes") as writer:
        ...     writer.write({"__key__": "first", "txt": "Hello", "cls": 3})
    """

    def __init__(
        self,
        dst: Location,
        *,
        mode: str = "create",
        compression: str = "zstd",
        shard_size: int | str = SHARD_SIZE,
        block_size: int | str = BLOCK_SIZE,
        metadata: Mapping[str, Any] | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._packing = Packing.of(compression, shard_size, block_size)
        publication = self._publication = Publication(open_storage(dst, storage_options), mode)
        publication.describe(metadata)
        self._encoder = Encoder(publication.schema, publication.omitted, publication.renumbering)
        self._allowed: Shape | None = None  # The fields of the last sample.
        self._rules: PlainRules | None = None  # By which the core may add the next sample.
        self._file = ExitStack()
        self._shard: ShardWriter | None = None
        self._shards = 0
        self._attempt: int | None = None  # What it adds to the names of its shards.
        # A full shard is compressed to its end, and synced or uploaded, while the next one fills.
        self._finisher = ThreadPoolExecutor(1, "shards-finish")
        self._finishing: Future[Written] | None = None
        self._state = "open"

    def write(self, sample: Mapping[str, Any], columns: Mapping[str, Any] | None = None) -> None:
        """Add a sample. One that is refused leaves the writer as it was.

        Args:
            sample: A unique "__key__", and a value for each field. Bytes are stored as they are,
                and other values are encoded by the field's extension. "images", "audios" and
                "videos" each take a list of files. A sound or a video may be a `pathlib.Path`, and
                is then never held in memory.
            columns: Values for the index, by which the dataset can be filtered and bucketed.

        Example:
            >>> with shards.Writer("data/notes") as writer:
            ...     writer.write({"__key__": "first", "txt": "Hello there"}, columns={"words": 2})
        """
        if self._state != "open":
            raise self._unusable()
        if self._rules and not columns and self._shard:
            try:
                if self._shard.add_plain(sample, self._rules):
                    return
            except BaseException:
                self._abandon()
                raise
        self._rules, previous = None, self._allowed
        types = self._encoder.types
        encoded = self._encoder.encode(sample, columns)
        try:
            if encoded.shape is not self._allowed or self._encoder.types.schema is not types.schema:
                self._publication.check_names(encoded.shape.fields, encoded.columns or ())
                self._allowed = encoded.shape
            self._publication.keys.add(encoded.key)
        except SampleError:
            self._encoder.types = types
            raise
        try:
            shard = self._shard
            if shard is None or shard.raw_size + encoded.size > self._packing.shard_bytes:
                shard = self._next_shard()
            shard.add(encoded)
        except BaseException:
            self._abandon()
            raise
        if encoded.shape is previous and encoded.columns is None:
            self._rules = self._plain_rules(previous)

    def close(self) -> None:
        """Finish the last shard and publish the dataset.

        If another writer has published meanwhile, this raises an error and keeps the shards. A
        second call then appends them to that writer's version, or overwrites it, by the mode.

        Example:
            >>> writer = shards.Writer("data/notes")
            >>> writer.write({"__key__": "first", "txt": "Hello"})
            >>> writer.close()
        """
        if self._state == "closed":
            return
        if self._state == _OVERTAKEN:
            self._publication = self._publication.rebased()
        elif self._state != "open":
            raise self._unusable()
        try:
            self._end_shard()
            self._add_finished_shard()
            self._finisher.shutdown()
            self._state = "publishing"
            self._publication.commit()
        except BaseException as error:
            if isinstance(error, ConflictError) and self._state == "publishing":
                self._state = _OVERTAKEN
                raise ConflictError(
                    f"{self._publication.storage.url()} was written by another writer meanwhile, "
                    "so this one published nothing. Its shards are kept: with the mode 'append' "
                    "or 'overwrite', call close() again to publish them."
                ) from None
            self._abandon()
            raise
        self._state = "closed"

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if kind is None:
            self.close()
        elif self._state == "open":
            # The caller's own error must not come back as a failure of ours.
            with suppress(ShardsError):
                self._abandon()

    def _plain_rules(self, shape: Shape) -> PlainRules | None:
        """The rules for more samples of a shape, unless they need more than the core does."""
        lookups = self._publication.keys.lookups()
        if not (native.core and lookups and self._encoder.is_plain(shape)):
            return None
        return PlainRules(shape.fields, shape.plain_types, "__key__", "cls", KEY_BYTES, *lookups)

    def _next_shard(self) -> ShardWriter:
        self._end_shard()
        publication = self._publication
        if self._attempt is None:  # It cannot write a shard twice, so no rival may take the name.
            self._attempt = next(file_names.attempts(publication.is_alone()))
        path = self._packing.shard_name(publication.first + self._shards, attempt=self._attempt)
        self._shards += 1
        file = self._file.enter_context(publication.storage.create(path))
        self._shard = ShardWriter(file, path, self._packing)
        return self._shard

    def _end_shard(self) -> None:
        if self._shard is not None:
            self._add_finished_shard()
            self._finishing = self._finisher.submit(_finish, self._shard, self._file.pop_all())
            self._shard = None

    def _add_finished_shard(self) -> None:
        if self._finishing is not None:
            written = self._finishing.result()
            self._finishing = None
            self._publication.add(written)

    def _abandon(self) -> None:
        """Undo everything, because of the exception that is being handled."""
        self._state = "abandoned after an error"
        try:
            self._file.__exit__(*sys.exc_info())
        finally:
            with suppress(Exception):  # The first error is the one to report.
                self._add_finished_shard()  # So that its file is removed with the others.
            self._finisher.shutdown()
            self._publication.abandon()

    def _unusable(self) -> OptionError:
        url = self._publication.storage.url()
        return OptionError(f"The Writer of {url} is {self._state}. Open a new one.")


def _finish(shard: ShardWriter, file: ExitStack) -> Written:
    with file:
        return shard.finish()
