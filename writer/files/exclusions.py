"""The patterns of `--exclude`: what they match, and which to offer for some files."""

import glob
import posixpath
import re
import shlex
from collections.abc import Collection, Iterable, Sequence

from shards.errors import OptionError

from . import names

UNUSED = "unused:"  # Prefixes a pattern that only excludes files which the conversion cannot use.

_MOST_OFFERED = 4
_TOKEN = re.compile(r"\*\*/|\*+|\?|\[!?\]?[^\]]*\]|.", re.DOTALL)
_WILDCARDS = {"**/": "(?:[^/]*/)*", "?": "[^/]"}


class Exclusions:
    """Patterns for paths within a source. One that matches a folder matches all that is in it.

    As in `.gitignore`, a pattern without a slash matches at any depth.
    """

    def __init__(self, patterns: Sequence[str] = (), root: str = "") -> None:
        self.root = root  # The source's URL, with its last slash.
        plain = [each for each in patterns if not each.startswith(UNUSED)]
        self._plain = {each: self._compile(each) for each in plain}
        self._all = [self._compile(each.removeprefix(UNUSED)) for each in patterns]
        self._unmatched = dict.fromkeys(plain)

    def excluded_among(self, urls: Collection[str]) -> set[str]:
        """Return the files that are to be treated as if they were not there."""
        found: set[str] = set()
        for pattern, compiled in self._plain.items():
            if matched := {url for url in urls if compiled.match(url.removeprefix(self.root))}:
                self._unmatched.pop(pattern, None)
                found |= matched
        return found

    def allow(self, url: str) -> bool:
        """Whether the user has agreed that this file may be passed over."""
        return any(compiled.match(url.removeprefix(self.root)) for compiled in self._all)

    def check(self) -> None:
        """Refuse a pattern that has matched nothing, since a misspelt one would let data in."""
        for pattern in self._unmatched:
            raise OptionError(
                f"--exclude {shlex.quote(pattern)} matches no file. Check it: its paths start at "
                f"{self.root or 'the source'}."
            )

    def _compile(self, pattern: str) -> re.Pattern[str]:
        path = pattern.rstrip("/")
        start = "/?" if "/" in path else "(?:.*/)?"
        path = path.removeprefix(self.root).removeprefix("./").lstrip("/")
        try:
            body = "".join(map(_glob_token_to_regex, _TOKEN.findall(path)))
            return re.compile(rf"{start}{body}(?:/|\Z)", re.DOTALL)
        except re.error as error:
            raise OptionError(f"--exclude {pattern!r} is no pattern: {error.msg}.") from None


def _glob_token_to_regex(token: str) -> str:
    if token[0] == "[" and len(token) > 2:
        inside = re.sub(r"[\\^\[\]&~|]", r"\\\g<0>", token[1:-1])
        return f"[^{inside[1:]}]" if inside[0] == "!" else f"[{inside}]"
    return _WILDCARDS.get(token) or ("[^/]*" if token[0] == "*" else re.escape(token))


class Suggestions:
    """Suggests patterns that match some files, and none of those that must stay."""

    def __init__(self, staying: Iterable[str]) -> None:
        self._kinds = {(names.folder(name), _ending(name)) for name in staying}
        self._endings = {ending for _, ending in self._kinds}
        self._folders = {above for folder, _ in self._kinds for above in _folders_down_to(folder)}

    def to_exclude(self, lost: Sequence[str]) -> list[str]:
        """Suggest a few patterns for the files, or else one for whatever is unused there."""
        found: dict[str, None] = {}
        for name in lost:
            found[self._widest_pattern(name, len(lost) > 1)] = None
            if len(found) > _MOST_OFFERED or name.startswith("/") or "://" in name:
                return for_unused(lost)
        return list(found)

    def _widest_pattern(self, name: str, is_one_of_many: bool) -> str:
        folder, ending = names.folder(name), _ending(name)
        if free := next((f for f in _folders_down_to(folder) if f not in self._folders), None):
            return _anchored(_escape(free))
        if ending and is_one_of_many and ending not in self._endings:
            return f"*{_escape(ending)}"
        if ending and is_one_of_many and (folder, ending) not in self._kinds:
            return _anchored(posixpath.join(_escape(folder), f"*{_escape(ending)}"))
        return _anchored(_escape(name))


def for_unused(lost: Collection[str]) -> list[str]:
    """Suggest patterns that let files like these be passed over, and spare any that are used."""
    folder = posixpath.commonprefix([f"{names.folder(name)}/" for name in lost]).rpartition("/")[0]
    if folder:
        return [UNUSED + _anchored(_escape(folder))]
    endings = sorted(set(map(_ending, lost)))
    are_few = all(endings) and len(endings) <= _MOST_OFFERED
    return [f"{UNUSED}*{_escape(ending)}" for ending in (endings if are_few else [""])]


def as_flags(patterns: Iterable[str]) -> str:
    """Format patterns as flags for a shell."""
    return " ".join(f"--exclude {shlex.quote(pattern)}" for pattern in dict.fromkeys(patterns))


def _ending(name: str) -> str:
    return name[len(names.stem(name)) :]


def _folders_down_to(folder: str) -> list[str]:
    parts = folder.split("/")
    return ["/".join(parts[:depth]) for depth in range(1, len(parts) + 1)] if folder else []


def _escape(path: str) -> str:
    """Make a pattern for one path. Unprintable characters become wildcards."""
    return "".join(each if each.isprintable() else "?" for each in glob.escape(path))


def _anchored(pattern: str) -> str:
    return pattern if "/" in pattern and not pattern.startswith(("-", UNUSED)) else f"./{pattern}"
