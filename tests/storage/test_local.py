"""What every storage inherits, tried on a folder."""

import pytest

from shards.errors import NotFoundError
from shards.storage import open_storage


def test_a_file_holds_only_its_own_bytes(tmp_path):
    (tmp_path / "a").write_bytes(b"abc")
    storage = open_storage(tmp_path)
    assert storage.holds("a", b"abc")
    assert not any(storage.holds("a", other) for other in (b"", b"ab", b"abd", b"abcd"))
    with pytest.raises(NotFoundError):
        storage.holds("b", b"")
