"""Keys as tar member names: what WebDataset or tar would misread is percent-escaped."""

import re
from urllib.parse import unquote

_MISREAD = re.compile(r"[%.\\\x00-\x1f\x7f]|\A/|\A_(?=_)|(?<=/)/|/\Z")
_PLAIN = re.compile(r"[^%.\\\x00-\x1f\x7f/_][^%.\\\x00-\x1f\x7f/]*")
# webdataset's own metadata, hidden folders, and what file managers leave behind. Indexes of other
# writers' tars count samples by this rule, so it can never change.
_NO_SAMPLE = re.compile(
    r"\A__[^/]*__/|(?:\A|/)(?:\.(?!\.?/)|(?:__MACOSX|@eaDir)/|(?:Thumbs\.db|desktop\.ini)\Z)"
)


def escape(key: str) -> str:
    """The part of a member's name that stands for `key`. It holds no dot."""
    if _PLAIN.fullmatch(key):  # Several times faster than finding nothing to replace.
        return key
    return _MISREAD.sub(lambda match: f"%{ord(match[0]):02X}", key)


def escaped(keys: list[str]) -> list[str]:
    """`escape` for each key, quickly if none needs it."""
    # Between slashes, a key that starts or ends with one shows as two in a row.
    joined = f"/{'/'.join(keys)}/"
    plain = joined.isprintable() and not any(s in joined for s in ("%", ".", "\\", "//", "/__"))
    return keys if plain else list(map(escape, keys))


def unescape(stem: str) -> str:
    """The inverse of `escape`."""
    return unquote(stem)


def split_foreign(name: str) -> tuple[str, str] | None:
    """The key and field of a member of another writer's tar; None if it is part of no sample."""
    while name.startswith("./"):
        name = name[2:]
    folder, slash, base = name.rpartition("/")
    stem, _, field = base.partition(".")
    if not (stem and field) or field.startswith("__") or _NO_SAMPLE.search(name):
        return None
    return folder + slash + stem, field.lower()
