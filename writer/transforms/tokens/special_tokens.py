"""Tokenising text in which only some occurrences of a special token count as that token.

A tokenizer turns every occurrence into the special token. Its switch against that is all or
nothing, and misses vocabularies that also hold the text as an ordinary piece, as T5's does. So a
copy of the tokenizer knows each special token only under an *alias*, which no text contains. An
alias is as long as its token, so that offsets stay valid.
"""

import json
import re
from collections.abc import Collection, Iterable
from typing import Any

from shards.errors import SampleError
from shards.lazy import cached_property

_NONCHARACTER, _PRIVATE_USE = "\ufdd0", 0x100000
_ALIAS = re.compile(f"{_NONCHARACTER}[\U00100000-\U0010ffff]")


def any_of(texts: Iterable[str]) -> str:
    """Return a regular expression that matches the longest of some texts, or nothing if empty."""
    longest_first = sorted(set(texts), key=lambda text: (-len(text), text))
    return "|".join(map(re.escape, longest_first)) or "(?!)"


def strip_end_token(text: str, token: str) -> str:
    """Remove `token` from the end of a text, unless it closes an element, as in <s>5</s>."""
    opening, body = token.replace("</", "<"), text.rstrip()
    if body.endswith(token) and (opening == token or opening not in text[1:]):
        return body.removesuffix(token)
    return text


class SpecialTokens:
    """The special tokens of a `tokenizers.Tokenizer`."""

    def __init__(self, backend: Any) -> None:
        self._original = backend
        added = sorted(backend.get_added_tokens_decoder().items())
        spellings = [token.content for _, token in added if token.special]
        self.aliases = {
            text: (_NONCHARACTER + chr(_PRIVATE_USE + number) * len(text))[: len(text)]
            for number, text in enumerate(spellings)
            if len(text) > 1
        }
        self.pattern = re.compile(any_of(self.aliases))

    def check(self, text: str) -> None:
        """Refuse a text that contains something that could be taken for an alias."""
        if _NONCHARACTER in text and _ALIAS.search(text):
            raise SampleError("it holds U+FDD0 before a private character, which is not text")

    def with_aliases(self, text: str, but: Collection[int] = ()) -> str:
        """Replace each special token with its alias, except those that start at `but`."""
        return self.pattern.sub(lambda m: m[0] if m.start() in but else self.aliases[m[0]], text)

    @cached_property
    def backend(self) -> Any:
        """A copy of the tokenizer in which only the aliases are special tokens."""
        settings, aliases = json.loads(self._original.to_str()), self.aliases
        for token in settings["added_tokens"]:
            if token["content"] in aliases:
                token |= {"content": aliases[token["content"]], "normalized": False}
        model = settings["model"]
        if isinstance(model["vocab"], dict):
            model["vocab"] = {aliases.get(piece, piece): n for piece, n in model["vocab"].items()}
        else:
            model["vocab"] = [[aliases.get(piece, piece), score] for piece, score in model["vocab"]]
        if model.get("unk_token") in aliases:
            model["unk_token"] = aliases[model["unk_token"]]
        if "merges" in model:
            model["merges"] = [
                pair
                for pair in model["merges"]
                if aliases.keys().isdisjoint((*pair, "".join(pair)))
            ]
        return type(self._original).from_str(json.dumps(settings))
