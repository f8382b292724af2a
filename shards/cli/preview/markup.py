"""HTML in which any string that `tag` did not make is text."""

import html
from collections.abc import Iterable
from typing import TypeAlias

from shards.cli.common import printable

Content: TypeAlias = "str | Iterable[Content] | None"

_VOID = ("img", "input", "meta")


class Html(str):
    """Finished markup. Whatever is cut or joined from it is a plain string, and so text again."""


def tag(element: str, /, *content: Content, **attributes: object) -> Html:
    """An element. `class_` gives `class`, `aria_label` gives `aria-label`, and None is left out."""
    pairs = "".join(
        f' {name.rstrip("_").replace("_", "-")}="{_flat(str(value))}"'
        for name, value in attributes.items()
        if value is not None
    )
    end = "" if element in _VOID else f"{_flat(content)}</{element}>"
    return Html(f"<{element}{pairs}>{end}")


def clip(text: str, length: int = 80) -> str:
    """Text of at most this length."""
    return text if len(text) <= length else text[: length - 1] + "…"


def percent(share: float) -> str:
    """A length in SVG, as a share of what surrounds it."""
    return f"{100 * share:.2f}%"


def note(text: str) -> Html:
    """A remark of ours, set apart from the data."""
    return tag("p", text, class_="note")


def definitions(pairs: Iterable[tuple[str, Content]]) -> Html | None:
    """Names beside their values."""
    rows = [(tag("dt", clip(name)), tag("dd", value)) for name, value in pairs]
    return tag("dl", rows) if rows else None


def _flat(content: Content) -> str:
    if isinstance(content, Html):
        return content
    if isinstance(content, str):
        return html.escape(printable(content.replace("\r\n", "\n").replace("\t", "    ")))
    return "".join(map(_flat, content or ()))
