"""A cache that saves the second rendering for chats that have only roles and texts.

Such a chat usually renders as its messages' texts between fixed strings, which depend only on the
roles. These strings are its *skeleton*. It is learned from one chat, and is used for another only
if it reproduces that chat's rendered text.
"""

from collections.abc import Sequence
from itertools import accumulate

from .messages import Message
from .turns import tail_start

_MOST_SKELETONS = 256


class Skeletons:
    """The skeletons of one template, by the roles of the messages."""

    def __init__(self) -> None:
        self._by_roles: dict[tuple[str, ...], list[str]] = {}

    def marks_in(self, text: str, messages: Sequence[Message]) -> list[tuple[int, int]] | None:
        """Return each mark's position and number, or None if no known skeleton fits the text."""
        if (skeleton := self._by_roles.get(_roles(messages))) is None:
            return None
        pairs = [
            before + message["content"] for before, message in zip(skeleton, messages, strict=False)
        ]
        if "".join(pairs) + skeleton[-1] != text:
            return None
        return list(zip(accumulate(map(len, pairs)), range(len(pairs)), strict=True))

    def learn(self, text: str, messages: Sequence[Message], marks: list[tuple[int, int]]) -> None:
        """Keep a chat's skeleton, if each mark follows the whole text of its message."""
        if len(self._by_roles) == _MOST_SKELETONS or [n for _, n in marks] != [
            *range(len(messages))
        ]:
            return
        skeleton, start = [], 0
        for (end, _), message in zip(marks, messages, strict=True):
            if not text.endswith(message["content"], start, end):
                return
            skeleton.append(text[start : end - len(message["content"])])
            start = end
        self._by_roles[_roles(messages)] = [*skeleton, text[start:]]


def is_plain(message: Message) -> bool:
    """Whether a message is only a role and a text with no trailing white space or tags."""
    content = message.get("content")
    return (
        len(message) == 2 and isinstance(content, str) and 0 < len(content) == tail_start(content)
    )


def _roles(messages: Sequence[Message]) -> tuple[str, ...]:
    return tuple(message["role"] for message in messages)
