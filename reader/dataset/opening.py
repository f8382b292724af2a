"""From a URL to a Store: of a dataset's manifest, or else of the Parquet files that it names."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shards.errors import NotFoundError, OptionError
from shards.format.parquet import finding
from shards.format.parquet.files import ParquetFiles
from shards.format.parquet.survey import survey
from shards.storage import Location, Storage, is_on_hub, open_storage
from shards.storage.listing import Place

from .cache import Cache
from .parquet_store import ParquetStore
from .store import Store

# Other schemes can run programs or unpack files, so the user must name those.
_TRUSTED_SCHEMES = ("http://", "https://", "s3://", "gs://", "az://", "abfs://", "abfss://")


@dataclass(frozen=True, kw_only=True)
class Opening:
    """The options of `Dataset`, with which a URL is opened."""

    version: int | None = None
    data: Location | None = None
    config: str | None = None
    split: str | None = None
    field: Mapping[str, str] | None = None
    storage_options: Mapping[str, Any] | None = None
    cache: Cache | None = None

    def open(self, url: Location | Sequence[Location]) -> Store:
        """Open a dataset of ours or Parquet files, trying first the kind that the URL suggests.

        If neither is there, the likelier kind's error is raised.
        """
        parquet_options = [n for n in ("config", "split", "field") if getattr(self, n) is not None]
        if self.version is not None or self.data is not None:
            if parquet_options:
                raise OptionError(
                    f"{parquet_options[0]} is for Parquet files, but version and data are not."
                )
            return self._open_manifest(url)
        if parquet_options or isinstance(url, list | tuple):
            return self._open_parquet(url)
        first, second = self._open_manifest, self._open_parquet
        if finding.names_files(url):
            first, second = second, first
        elif Place.of(url).on_web:  # A folder there cannot be listed.
            return self._open_manifest(url)
        try:
            return first(url)
        except NotFoundError as error:
            first_error = error
        try:
            return second(url)
        except NotFoundError as error:
            # A folder on the Hub is more likely meant as Parquet than as a dataset of ours.
            is_likelier = second == self._open_parquet and is_on_hub(str(url))
            raise (error if is_likelier else first_error) from None

    def _open_parquet(self, url: Any) -> Store:
        storage, entries = finding.find(url, self.storage_options, self.config, self.split)
        return ParquetStore.of(survey(storage, entries, self.field), self.cache)

    def _open_manifest(self, url: Any) -> Store:
        home = open_storage(url, self.storage_options)
        data = None if self.data is None else open_storage(self.data, self.storage_options)
        store = Store.open(home, data, self.cache, self.version)
        if (parquet := store.manifest.parquet) is None:
            return store
        storage = data or self._open_indexed_files(home, parquet.location)
        files = ParquetFiles(storage, store.manifest, home)
        return ParquetStore.of(files, self.cache)

    def _open_indexed_files(self, home: Storage, location: str) -> Storage:
        """Open the storage in which an index says that its files lie, if that is safe.

        An index on a server must not choose what is read on this machine, or which other servers
        are contacted. The Hub is allowed, but gets no options that were meant for another server.
        """
        index_origin, files_origin = (Place.of(url).origin for url in (home.url(), location))
        is_local = not index_origin
        if index_origin == files_origin or (is_local and location.startswith(_TRUSTED_SCHEMES)):
            return open_storage(location, self.storage_options)
        if is_on_hub(location):
            return open_storage(location, self.storage_options if is_local else None)
        raise OptionError(
            f"{home.url()} is an index of the files in {location}. If you mean those, or have "
            "a copy, say where they are with data= or --data."
        )
