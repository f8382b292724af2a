"""Keys as tar member names: what WebDataset or tar would misread is percent-escaped."""

import re
from urllib.parse import unquote

_MISREAD = re.compile(r"[%.\\\x00-\x1f\x7f]|\A/|\A_(?=_)|(?<=/)/|/\Z")
_PLAIN = re.compile(r"[^%.\\\x00-\x1f\x7f/_][^%.\\\x00-\x1f\x7f/]*")


def escape(key: str) -> str:
    """The part of a member's name that stands for `key`. It holds no dot."""
    if _PLAIN.fullmatch(key):  # Several times faster than finding nothing to replace.
        return key
    return _MISREAD.sub(lambda match: f"%{ord(match[0]):02X}", key)


def unescape(stem: str) -> str:
    """The inverse of `escape`."""
    return unquote(stem)


def split_foreign(name: str) -> tuple[str, str] | None:
    """The key and field of a member of another writer's tar; None if it is part of no sample."""
    folder, slash, base = name.rpartition("/")
    stem, dot, field = base.partition(".")
    top = name.partition("/")[0]
    if not (stem and dot and field) or (top.startswith("__") and top.endswith("__")):
        return None
    return folder + slash + stem, field.lower()
