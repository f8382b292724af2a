"""Write docs/reference.md from the docstrings and the commands' own help: `make reference`."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer

import shards
from shards.cli import app
from shards.reader import recipes
from shards.reader.run.stats import Stats
from shards.writer.dry_run import Outline
from shards.writer.files.account import FileGroup
from shards.writer.run import Result

_GROUPS = {
    "Writing": "convert Writer write commit",
    "Reading": "Dataset concat mix Stream Loader TrainerMixin",
    "Batching": "Buckets AspectBuckets Pack pad_collate",
    "Decoding": "RandomResizedCrop CenterCrop Resize FitBucket Transform Audio Clip",
    "Changing": "Editor compute",
    "Errors": "ShardsError",
}
_SECTION = re.compile(r"^(Args|Attributes|Returns|Example):\n", re.MULTILINE)
_INTRODUCTION = """\
<!-- Made from the docstrings by `make reference`. Change those, not this file. -->
# Reference

These are all the public names, and later releases keep them working. All else in the package is
private. `help()` shows the same text. The examples assume `import shards` and
`import pyarrow.compute as pc`. Warnings go to the logger `"shards"`.
"""
_OF_DECODERS = ("apply", "draws", "needs_boxes", "window")
_NOTES = {
    "Results": "Functions return these. They are not imported by name.",
    "Recipes": "These are imported from `shards.reader.recipes`. See [Recipes](recipes.md).",
}


def _groups() -> dict[str, dict[str, Any]]:
    groups = {title: {n: getattr(shards, n) for n in own.split()} for title, own in _GROUPS.items()}
    if odd := {name for own in groups.values() for name in own} ^ set(shards.__all__):
        raise LookupError(f"Put {odd} into a group of the reference.")
    groups["Results"] = {kind.__name__: kind for kind in (Result, FileGroup, Outline, Stats)}
    groups["Recipes"] = {name: getattr(recipes, name) for name in recipes.__all__}
    return groups


def _with_members(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    yield name, value
    for member, each in vars(value).items() if inspect.isclass(value) else ():
        # What a decoder overrides is for the Stream to call, and the mixin's is for the Trainer.
        internal = member[0] == "_" or member in _OF_DECODERS or name == "TrainerMixin"
        if not internal and (inspect.isfunction(each) or isinstance(each, property)):
            yield f"{name}.{member}", each


def everything() -> Iterator[tuple[str, Any]]:
    """Each public function, class, method and property, with its name."""
    for group in _groups().values():
        for name, value in group.items():
            yield from _with_members(name, value)


def parts(docstring: str) -> tuple[str, dict[str, str]]:
    """A docstring's description, and the text of each of its sections."""
    description, *rest = _SECTION.split(docstring)
    bodies = (textwrap.dedent(body).strip() for body in rest[1::2])
    return description.strip(), dict(zip(rest[::2], bodies, strict=True))


def entries(section: str) -> list[tuple[str, str]]:
    """The names in a section of arguments or attributes, each with its text."""
    pairs = (entry.partition(": ") for entry in re.split(r"\n(?! )", section) if entry)
    return [(names, " ".join(text.split())) for names, _, text in pairs]


def _table(heads: tuple[str, ...], rows: list[tuple[str, ...]]) -> str:
    lines = [heads, ("---",) * len(heads), *rows]
    return "\n".join(f"| {' | '.join(c.replace('|', '&#124;') for c in row)} |" for row in lines)


def _signature(name: str, value: Any) -> str:
    own = [each for each in inspect.signature(value).parameters.values() if each.name != "self"]
    bare = [each.replace(annotation=each.empty) for each in own]
    text = re.sub(r"<function (\w+) at \w+>", r"\1", f"{name}{inspect.Signature(bare)}")
    return textwrap.fill(text, 96, subsequent_indent="    ", break_on_hyphens=False)


def _entry(name: str, value: Any) -> Iterator[str]:
    description, sections = parts(inspect.getdoc(value) or "")
    yield f"{'####' if '.' in name else '###'} `{name}`"
    if "Args" in sections or inspect.isfunction(value):
        yield f"```text\n{_signature(name, value)}\n```"
    yield description
    for title, head in (("Args", "Argument"), ("Attributes", "Attribute")):
        if rows := entries(sections.get(title, "")):
            yield _table((head, "Meaning"), [(f"`{n}`".replace(", ", "`, `"), t) for n, t in rows])
    if "Returns" in sections:
        yield f"**Returns:** {sections['Returns']}"
    if "Example" in sections:
        yield f"```pycon\n{sections['Example']}\n```"


def _commands() -> Iterator[str]:
    yield "## Commands"
    yield (
        "Messages go to standard error, and `--json` prints a result for scripts. A failure\n"
        "is one message and a non-zero exit. `shards --version` also says whether the compiled\n"
        "core is in use."
    )
    group: Any = typer.main.get_command(app)
    for name, command in group.commands.items():
        rows = []
        for each in command.params:
            is_option = each.param_type_name == "option"
            spelled = [*each.opts, *each.secondary_opts] if is_option else [each.name.upper()]
            shown = each.default not in (None, False, True) and not each.required
            default = f"`{each.default}`" if shown else ""
            rows.append((", ".join(f"`{word}`" for word in spelled), default, each.help or ""))
        yield f"### `shards {name}`"
        yield inspect.cleandoc(command.help)
        yield _table(("Argument", "Default", "Meaning"), rows)


def page() -> str:
    """The whole reference, as Markdown."""
    blocks = [_INTRODUCTION.strip()]
    for title, group in _groups().items():
        blocks += [f"## {title}", *filter(None, [_NOTES.get(title)])]
        for name, value in group.items():
            blocks += [block for pair in _with_members(name, value) for block in _entry(*pair)]
    return "\n\n".join([*blocks, *_commands()]) + "\n"


if __name__ == "__main__":
    (Path(__file__).parents[1] / "docs" / "reference.md").write_text(page())
