"""The configurations and splits that a Hugging Face dataset declares at the top of its README."""

import posixpath
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import yaml

from shards.checks import nearest
from shards.errors import OptionError, SourceError
from shards.storage import Storage

NAME = "README.md"

_LARGEST_BYTES = 16 << 20
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)\n---[ \t]*(?:\n|\Z)", re.DOTALL)
_CONFIGS = re.compile(r"^[\"']?configs[\"']?\s*:", re.MULTILINE)


class Config(NamedTuple):
    """One of a dataset's configurations."""

    is_default: bool
    # The patterns of each split's files. Under "", those whose own names tell their splits.
    patterns: dict[str, list[str]]


def read(storage: Storage) -> dict[str, Config]:
    """Read the configurations by name. There are none without a card, or if it declares none."""
    data = (storage.read_if_present(NAME) or b"")[:_LARGEST_BYTES]
    encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    text = re.sub(r"\r\n?", "\n", data.decode(encoding, "replace"))
    if not (front := _FRONT_MATTER.match(text)) or not _CONFIGS.search(front[1]):
        return {}
    try:
        # This loader leaves every value text, so that a configuration may be named `no` or `2024`.
        listed = yaml.load(front[1], yaml.BaseLoader)["configs"] or []
        # Old cards list only the names.
        return {str(c["config_name"]): _parse_config(c) for c in listed if not isinstance(c, str)}
    except (yaml.YAMLError, LookupError, TypeError, ValueError, RecursionError) as error:
        reason = " ".join(str(error).split())
        raise SourceError(
            f"{storage.url(NAME)} has `configs` that cannot be understood ({reason:.200}). "
            "Mend it, or name the files with a pattern such as data/train-*.parquet."
        ) from None


def choose(configs: Mapping[str, Config], name: str | None, url: str) -> Config:
    """Return the configuration with a name, or else the default one."""
    if name is None:
        defaults = [config for config in configs.values() if config.is_default or len(configs) == 1]
        if len(defaults) == 1:
            return defaults[0]
        shown = ", ".join(list(configs)[:20]) + ", ..." * (len(configs) > 20)
        raise OptionError(f"{url} has the configurations {shown}. Choose one with config=.")
    if name not in configs:
        raise OptionError(f"{url} has no configuration {name!r}. {nearest(name, list(configs))}")
    return configs[name]


def _parse_config(declared: Mapping[str, Any]) -> Config:
    folder, files = declared.get("data_dir", ""), declared.get("data_files")
    if not files:
        splits = {"": [""]}
    elif isinstance(files, dict):
        splits = files
    elif isinstance(files, list) and isinstance(files[0], dict):
        splits = {each["split"]: each["path"] for each in files}
    else:
        splits = {"train": files}
    patterns = {
        split: [
            _join_inside(folder, path) for path in ([paths] if isinstance(paths, str) else paths)
        ]
        for split, paths in splits.items()
    }
    is_marked = str(declared.get("default")).lower() in ("true", "yes")
    return Config(is_marked or declared["config_name"] == "default", patterns)


def _join_inside(folder: str, pattern: str) -> str:
    """Join a pattern to its folder, and refuse one that leaves the dataset.

    A card must not make us read, or send credentials, anywhere but in its own folder.
    """
    path = posixpath.normpath(posixpath.join(folder, pattern))
    if "://" in folder + pattern or path.startswith("/") or ".." in re.split(r"[/{},]", path):
        raise ValueError(f"{pattern!r} lies outside the dataset")
    return "" if path == "." else path
