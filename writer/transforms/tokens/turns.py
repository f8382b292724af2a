"""Finding the assistant's turns in the rendered text of a whole chat.

Rendering a chat turn by turn would take quadratic time, and many templates spell a turn otherwise
once more follow. So the whole chat is rendered a second time, with *marks* in it:

1. Each message gets a mark with its number at the end of its text.
2. Each special token that a message only spells gets a mark before it.
3. Without the marks, that text must be the true one. So they have changed nothing.
4. A turn starts after the first header that follows the message before it, and ends with the first
   stop after its own text.

Marks are made of digits, which no escaping or change of case alters.
"""

import re
from bisect import bisect_left
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from shards.errors import SampleError

from .frames import TAG, Ending, Frame, Lead
from .messages import REASONING, Message, calls_of, text_of

# The numbers of the marks that belong to no message.
LITERAL, BLOCK_START, BLOCK_END = 9_999_999, 9_999_998, 9_999_997

_TRAILING_TAGS = re.compile(rf"(?:\s*(?:{TAG.pattern}))+\Z")
_LONGEST_TAIL = 200

Span = tuple[int, int]


class Turn(NamedTuple):
    """Where the assistant's message with some number lies in a text."""

    number: int
    start: int
    stop: int  # Where its stop token starts.
    end: int


class Marks:
    """Inserts and removes marks, which are chosen not to occur in the chat's own text."""

    def __init__(self, text: str) -> None:
        self._salt = next(salt for n in range(len(text) + 1) if (salt := _salt(n)) not in text)
        self._pattern, self._size = re.compile(self._salt + "([0-9]{7})"), len(self[0])

    def __getitem__(self, number: int) -> str:
        return f"{self._salt}{number:07d}"

    def mark_literals(self, value: Any, tokens: re.Pattern[str]) -> Any:
        """Put a mark before each of some tokens, in all the strings of a JSON value."""
        if isinstance(value, str):
            return tokens.sub(lambda found: self[LITERAL] + found[0], value)
        if isinstance(value, dict):
            return {
                self.mark_literals(k, tokens): self.mark_literals(v, tokens)
                for k, v in value.items()
            }
        return (
            [self.mark_literals(each, tokens) for each in value]
            if isinstance(value, list)
            else value
        )

    def mark_message(self, message: Message, number: int, also_empty: bool) -> Message:
        """Put a message's number at the end of its content, and of any reasoning."""
        marked = dict(message)
        for name in ("content", *REASONING):
            value = message.get(name)
            if isinstance(value, str) and (value.strip() or (also_empty and name == "content")):
                marked[name] = self._insert(value, number)
            elif name == "content" and isinstance(value, list):
                marked[name] = [
                    part | {"text": self._insert(part["text"], number)}
                    if part.get("text", "").strip()
                    else part
                    for part in value
                ]
        return marked

    def remove(self, marked: str) -> tuple[str, list[tuple[int, int]]]:
        """Return a text without its marks, and the position in it and the number of each."""
        found = enumerate(self._pattern.finditer(marked))
        places = [(each.start() - count * self._size, int(each[1])) for count, each in found]
        return self._pattern.sub("", marked), places

    def _insert(self, text: str, number: int) -> str:
        place = tail_start(text)
        if text.endswith(self[LITERAL], 0, place):
            place -= self._size
        return text[:place] + self[number] + text[place:]


def tail_start(text: str) -> int:
    """Find where a text's trailing white space and tags start, which a template may trim."""
    place = len(text.rstrip())
    if text[place - 1 : place] in (">", "]"):
        tags = _TRAILING_TAGS.search(text, max(place - _LONGEST_TAIL, 0), place)
        return tags.start() if tags else place
    return place


def _salt(attempt: int) -> str:
    """Return digits in which only the first is a 7, so that a match cannot start elsewhere."""
    return "7" + f"309418265{attempt:09o}".replace("7", "8")


class Turns:
    """An iterator over a chat's assistant turns. `marks` has each mark's position and number."""

    def __init__(
        self, frame: Frame, messages: list[Message], text: str, marks: list[tuple[int, int]]
    ) -> None:
        self._frame, self._messages, self.text = frame, messages, text
        self._marks = deque(mark for mark in marks if mark[1] < len(messages))
        self.literals = [place for place, number in marks if number == LITERAL]
        self._cursor = 0  # Where the search for the next header starts.
        # Where the last turn ended, unless another message has come since.
        self._last_end: int | None = None

    def __iter__(self) -> Iterator[Turn]:
        """Yield the turns. If the chat lacks a final stop token, one is appended to `text`."""
        for number, message in enumerate(self._messages):
            if message["role"] == "assistant":
                yield from self._advance_to(number)
                before = self._messages[number - 1]["role"]
                yield self._find_turn(number, before, [call["name"] for call in calls_of(message)])
        yield from self._advance_to(len(self._messages))

    def _advance_to(self, number: int) -> Iterator[Turn]:
        """Skip the messages before one. Yield any turn whose text follows its tool results."""
        while self._marks and (owner := self._marks[0][1]) < number:
            if self._messages[owner]["role"] == "assistant":
                yield self._find_turn(owner, "tool", [])
                continue
            place, content = self._marks.popleft()[0], text_of(self._messages[owner])
            if self.text.startswith(tail := content[tail_start(content) :].rstrip(), place):
                place += len(tail)  # This tail could be mistaken for a header.
            self._cursor, self._last_end = max(place, self._cursor), None

    def _find_turn(self, number: int, previous_role: str, tool_names: list[str]) -> Turn:
        frame, text, mark_places = self._frame, self.text, []
        while self._marks and self._marks[0][1] == number:
            mark_places.append(self._marks.popleft()[0])
        limit = self._marks[0][0] if self._marks else len(text)
        place = start = self._find_start(previous_role, mark_places[0] if mark_places else limit)
        for name in tool_names:
            if (place := text.find(name, place, limit)) < 0:
                raise SampleError(f"the chat template leaves out its tool call {name!r:.60}")
            place += len(name)
        place = max([place, *mark_places])
        endings = [frame.call_ending, frame.text_ending] if tool_names else [frame.text_ending]
        following = self._messages[number + 1 : number + 2]
        if not following and endings[0].missing:
            stop, self.text = len(text), text + endings[0].missing
            end = len(self.text)
        elif found := next(filter(None, (self._find_stop(e, place, limit) for e in endings)), None):
            stop, end = found
        elif any(each["role"] == "assistant" for each in following) or previous_role == "tool":
            stop = end = place  # The next message continues this turn.
        else:
            raise _turns_not_found("nothing is seen to end one")
        self._cursor, self._last_end = stop, end
        return Turn(number, start, stop, end)

    def _find_start(self, previous_role: str, limit: int) -> int:
        """Find where the model's output starts: after all that a generation prompt would hold."""
        leads = self._frame.leads
        for lead in (leads.get(previous_role, leads["user"]), leads["user"]):
            if (start := self.text.find(lead.header, self._cursor, limit)) >= 0:
                return self._skip_prefill(lead, start + len(lead.header), limit)
        if self._last_end is None:
            raise _turns_not_found("one of them lacks the header that the others have")
        return self._last_end

    def _skip_prefill(self, lead: Lead, start: int, limit: int) -> int:
        text, header = self.text, self._frame.leads["user"].header
        if header != lead.header and text.startswith(header, start, limit):
            # The turn has the usual header, which the generation prompt lacks.
            start += len(header)
        for number, piece in enumerate(lead.prefill):
            if not text.startswith(piece, start, limit):
                # A bare </think> in the place of <think> is the prompt of a turn without thinking.
                closing = piece.replace("<", "</")
                return start + len(closing) * (
                    not number and text.startswith(closing, start, limit)
                )
            start += len(piece)
        return start

    def _find_stop(self, ending: Ending, low: int, high: int) -> Span | None:
        """Find the first stop token between two positions, except one inside a message's text."""
        found = []
        for stop in ending.stops:
            tag = stop.rstrip() or stop
            place = self.text.find(tag, low, high)
            while place >= 0 and self._is_literal(place) and tag:
                place = self.text.find(tag, place + 1, high)
            if place >= 0:
                found.append(
                    (place, place + len(stop if self.text.startswith(stop, place) else tag))
                )
        return min(found, default=None)

    def _is_literal(self, place: int) -> bool:
        at = bisect_left(self.literals, place)
        return self.literals[at : at + 1] == [place]


def _turns_not_found(reason: str) -> SampleError:
    return SampleError(f"the assistant's turns cannot be found in the template's text: {reason}")
