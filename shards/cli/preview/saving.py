"""The file that a preview goes to."""

import os

from shards.errors import ConflictError, OptionError
from shards.storage import open_storage

# Every preview starts so. A change would make earlier ones look like somebody's own files.
SIGNATURE = b"<!doctype html>\n<!-- shards preview -->\n"


class Destination:
    """A local file that may be written. It is checked before any sample is fetched."""

    def __init__(self, out: str, overwrite: bool) -> None:
        if not out or "://" in out:
            raise OptionError("--out must be a file on this machine. Upload it afterwards.")
        self.path = os.path.realpath(os.path.expanduser(out))
        if out.endswith(os.sep) or (os.path.exists(self.path) and not os.path.isfile(self.path)):
            raise OptionError(f"{out} is not a file. Give --out a name such as preview.html.")
        folder, self._name = os.path.split(self.path)
        self._folder = open_storage(folder)
        self._old = None
        if os.path.exists(self.path):
            if not overwrite and self._folder.read(self._name, 0, len(SIGNATURE)) != SIGNATURE:
                raise ConflictError(
                    f"{self.path} exists and is not an earlier preview. "
                    "Choose another file with --out, or pass --overwrite."
                )
            self._old = self._folder.read(self._name)

    def write(self, page: bytes) -> None:
        """Put the page there, whole or not at all."""
        self._folder.swap(self._name, self._old, page)
