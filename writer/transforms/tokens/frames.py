"""What a chat template writes around the assistant's turns, learned from a few short chats.

A template's text is compared in *pieces*: tags such as <|end|> and [INST], words, and single other
characters. So nothing depends on which of the tags the tokenizer has as tokens.
"""

import re
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

from shards.errors import SampleError

from .dialects import (
    ASSISTANT,
    SYSTEM,
    THOUGHT,
    TOOL,
    USER,
    VALUE,
    Dialect,
    Render,
    tool_call_message,
)
from .messages import Message
from .special_tokens import any_of

TAG = re.compile(r"<[^<>\s]{1,60}>|\[/?[A-Z_]{2,40}\]")


class Lead(NamedTuple):
    """How the generation prompt ends, after a message of some role."""

    header: str  # What stands before each turn of the assistant.
    prefill: list[str]  # The pieces after that, such as <think>, which not every turn has.


class Ending(NamedTuple):
    """How a turn of one kind ends."""

    stops: list[str]  # Each is the tag that stops the model, with any white space after it.
    missing: str  # The token to add at the end of a chat, where the template writes none.


class Frame:
    """One template's leads and endings.

    `specials` and `end` are the tokenizer's tokens, as text.
    """

    def __init__(self, render: Render, specials: Collection[str], end: str) -> None:
        self._render, self._end, self.dialect = render, end, Dialect(render)
        self._tag = re.compile(f"{any_of([*specials, end])}|{TAG.pattern}")
        self._piece = re.compile(rf"{self._tag.pattern}|\w+|.", re.DOTALL)
        self.leads = {"user": self._probe_lead([USER])}
        self.text_ending = self.call_ending = self._probe_ending(ASSISTANT, USER)
        if self.dialect.writes_calls:
            with suppress(SampleError):  # It may write calls, and no results.
                self.call_ending = self._probe_ending(tool_call_message(), TOOL)
                self.leads["tool"] = self._probe_lead([USER, tool_call_message(), TOOL])
        stops = self.text_ending.stops + self.call_ending.stops
        self.stop_tags = {tag for stop in stops for tag in self._tag.findall(stop)}
        # The tags that tell turns apart, unlike those that the assistant writes within one.
        around = [self._render_adapted([USER]), *self._text_after_turn(ASSISTANT, USER)]
        with suppress(SampleError):
            around.append(self._render_adapted([SYSTEM, USER]))
        around += [lead.header for lead in self.leads.values()]
        self.tags = self.stop_tags.union(self._tag.findall("\n".join(around)))

    def _probe_lead(self, before: list[Message]) -> Lead:
        """Find the header and the prefill that precede an assistant turn after these messages."""
        word = before[-1]["content"]
        closing = self._pieces_after(word, before)
        shared = prompt = self._pieces_after(word, before, add_generation_prompt=True)
        thinking = ASSISTANT | {"reasoning_content": THOUGHT, "thinking": THOUGHT}
        for turns in (
            [ASSISTANT],
            [thinking],
            [ASSISTANT, USER | {"content": "0"}],
            [tool_call_message()],
        ):
            with suppress(SampleError):
                shared = _common_prefix(shared, self._pieces_after(word, before + turns))
        header = shared[len(_common_prefix(shared, closing)) :]
        if not "".join(header).strip():  # What closes a message opens the turn, as [/INST] does.
            header = shared[self._last_tag_position(shared) or 0 :]
        return Lead("".join(header), prompt[len(shared) :])

    def _probe_ending(self, turn: Message, following: Message) -> Ending:
        """Find how `turn` ends, both as a chat's last turn and before the message `following`."""
        last, between = map(self._piece.findall, self._text_after_turn(turn, following))
        header, closing = self.leads["user"].header, _common_prefix(last, between)
        tags = [piece for piece in between if self._tag.fullmatch(piece)]
        if "".join(last).endswith(header) and turn is ASSISTANT and len(tags) > 1:
            # The template always adds a generation prompt.
            closing = last = between[: between.index(tags[0]) + 1]
        stop = self._last_tag_position(closing)
        is_open = (
            self._last_tag_position(last) is None if turn is ASSISTANT else self.text_ending.missing
        )
        rest = "".join(between[len(closing) :]).lstrip()
        if is_open and (following_tag := self._tag.match(rest)):
            return Ending([following_tag[0]], following_tag[0])  # The next role's token stops it.
        if is_open:
            return Ending(["".join(closing)], self._end) if turn is ASSISTANT else self.text_ending
        if stop is not None:
            return Ending([self._tag_with_trailing_space(closing, stop)], "")
        # The last turn ends in another token than the others.
        firsts = (
            (pieces, n) for pieces in (between, last) for n in self._tag_positions(pieces)[:1]
        )
        return Ending([self._tag_with_trailing_space(pieces, n) for pieces, n in firsts], "")

    def _text_after_turn(self, turn: Message, following: Message) -> tuple[str, str]:
        """Return the text after a turn when it ends the chat, and when `following` comes next."""
        word, stop = turn.get("content", VALUE), following["content"]
        last, more = (self._pieces_after(word, [USER, turn, *rest]) for rest in ([], [following]))
        return "".join(last), "".join(more).partition(stop)[0]

    def _pieces_after(self, word: str, messages: list[Message], **options: bool) -> list[str]:
        _, found, rest = self._render_adapted(messages, **options).partition(word)
        if not found:
            raise SampleError("the chat template leaves out what a message says")
        return self._piece.findall(rest)

    def _render_adapted(self, messages: list[Message], **options: bool) -> str:
        return self._render(list(map(self.dialect.adapt, messages)), **options)

    def _tag_positions(self, pieces: list[str]) -> list[int]:
        return [place for place, piece in enumerate(pieces) if self._tag.fullmatch(piece)]

    def _last_tag_position(self, pieces: list[str]) -> int | None:
        return max(self._tag_positions(pieces), default=None)

    @staticmethod
    def _tag_with_trailing_space(pieces: list[str], place: int) -> str:
        rest = "".join(pieces[place + 1 :])
        return pieces[place] + rest[: len(rest) - len(rest.lstrip())]


def _common_prefix(first: list[str], second: list[str]) -> list[str]:
    pairs = enumerate(zip(first, second, strict=False))
    return first[: next((n for n, (a, b) in pairs if a != b), len(second))]
