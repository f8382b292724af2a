"""Tokenising chats with a chat template, with a loss mask over the assistant's turns."""

import inspect
import json
import os
import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from shards.errors import OptionError, SampleError

from . import dialects, turns
from .chats import Chat
from .documents import Document
from .frames import Frame
from .messages import Message, text_of
from .skeletons import Skeletons, is_plain
from .special_tokens import any_of, strip_end_token
from .tokenizer import Tokenizer
from .turns import Marks, Span, Turn, Turns

_BLOCK_TAG = re.compile(r"\{%([-+]?)\s*(end)?generation\s*([-+]?)%\}")
_MOST_FRAMES = 64  # How many are cached. Each set of template variables has its own.


class Rendered(NamedTuple):
    """A chat's text, ready to be tokenised."""

    text: str
    spans: list[Span]  # The ranges of characters that are in the loss.
    literals: list[int]  # Where a message contains a special token's text, which must stay text.


class _Analysis(NamedTuple):
    """What probing has shown about a template, under one set of variables."""

    frame: Frame
    skeletons: Skeletons
    literals: re.Pattern[str]  # The special tokens that stay text when a message contains them.
    assistant_literals: re.Pattern[str]


class Template:
    """A chat template, by default the tokenizer's. transformers renders it in Jinja's sandbox."""

    def __init__(self, tokenizer: Tokenizer, text: str | None = None) -> None:
        self._tokenizer, self._given = tokenizer, text
        self._analyses: dict[tuple[str, str], _Analysis] = {}
        if not (text or tokenizer.wrapper.chat_template):
            raise OptionError(
                f"The tokenizer {tokenizer.name!r} has no chat template, which --chat needs. Use "
                "that of a model which was tuned for chat, or give --chat-template."
            )
        self.stamp = str(text or tokenizer.wrapper.chat_template)
        try:
            self.render(Chat([dialects.USER, dialects.ASSISTANT], [False, True]))
        except SampleError as error:
            raise OptionError(f"With the tokenizer {tokenizer.name!r}, {error}.") from None

    def render(self, chat: Chat) -> Rendered:
        """Render a chat, and find the text that is in the loss.

        Raises SampleError if the template leaves out any part of the chat.
        """
        source = self._tokenizer.wrapper.get_chat_template(self._given, chat.tools)
        analysis = self._analyse(source, chat)
        adapted = map(analysis.frame.dialect.adapt, chat.messages)
        chat = chat._replace(
            messages=[self._strip_stop_token(each, analysis.frame) for each in adapted]
        )
        text = self._apply_template(source, chat.variables, chat.messages, chat.tools)
        self._tokenizer.specials.check(text)
        if chat.tools and not analysis.frame.dialect.writes_tools:
            raise _omission_error("its tools")
        plain = not chat.tools and all(
            is_plain(each) and not analysis.literals.search(each["content"])
            for each in chat.messages
        )
        if not (marks := plain and analysis.skeletons.marks_in(text, chat.messages)):
            marks = self._locate_marks(text, source, chat, analysis)
            if plain:
                analysis.skeletons.learn(text, chat.messages, marks)
        walk = Turns(analysis.frame, chat.messages, text, marks)
        found = list(walk)
        last = found[-1]
        if walk.text[last.end :] == self._tokenizer.end_text:
            # Phi-3's template ends the whole chat so.
            found.append(last._replace(start=last.end, stop=last.end, end=len(walk.text)))
        trained = [turn for turn in found if chat.trained[turn.number]]
        if not (blocks := _generation_blocks(marks)):
            return Rendered(walk.text, [(turn.start, turn.end) for turn in trained], walk.literals)
        # Use the template's {% generation %} blocks, but they ignore weights, and some lack the
        # stop.
        blocks = _blocks_outside(blocks, [turn for turn in found if not chat.trained[turn.number]])
        stops = [(t.stop, t.stop + len(walk.text[t.stop : t.end].rstrip())) for t in trained]
        return Rendered(walk.text, blocks + stops, walk.literals)

    def encode(self, chats: Sequence[Rendered]) -> list[Document]:
        """Tokenise many rendered chats at once, and make their loss masks."""
        tokenizer, specials = self._tokenizer, self._tokenizer.specials
        encodings = tokenizer.backend.encode_batch(
            [c.text for c in chats], add_special_tokens=False
        )
        found = []
        for (text, spans, literals), encoding in zip(chats, encodings, strict=True):
            if literals:
                text = specials.with_aliases(text, but=set(literals))
                encoding = specials.backend.encode(text, add_special_tokens=False)
            found.append(
                Document(np.array(encoding.ids, tokenizer.dtype), _token_mask(encoding, spans))
            )
        return found

    def _locate_marks(
        self, text: str, source: str, chat: Chat, analysis: _Analysis
    ) -> list[tuple[int, int]]:
        """Render the chat with marks, and return the position in `text` and the number of each."""
        marks = Marks(text)
        source = _BLOCK_TAG.sub(partial(_block_mark, marks), source)
        tools = marks.mark_literals(chat.tools, analysis.literals)
        escaped = [
            marks.mark_literals(
                each, analysis.assistant_literals if is_assistant else analysis.literals
            )
            for each in chat.messages
            for is_assistant in [each["role"] == "assistant"]
        ]
        # A template may test whether a message is empty, or take a system message apart. So a
        # second, cautious try leaves those unmarked.
        for cautious in (False, True):
            messages = [
                each
                if cautious and each["role"] == "system"
                else marks.mark_message(
                    each, number, not cautious and each["role"] in ("user", "tool")
                )
                for number, each in enumerate(escaped)
            ]
            plain, found = marks.remove(
                self._apply_template(source, chat.variables, messages, tools)
            )
            if plain != text:
                continue
            shown = {number for _, number in found}
            for number, each in enumerate(messages):
                # Some templates write a turn's calls in the place of its text.
                needed = each is not escaped[number] and not each.get("tool_calls")
                if needed and number not in shown and text_of(escaped[number]).strip():
                    raise _omission_error(f"a message of the role {each['role']!r}")
            return found
        raise SampleError("the chat template rewrites its messages, so its turns cannot be found")

    def _strip_stop_token(self, message: Message, frame: Frame) -> Message:
        """Remove a stop token from the end of an answer, since the template adds its own."""
        content = message.get("content")
        if message["role"] == "assistant" and isinstance(content, str):
            for token in (self._tokenizer.end_text, *frame.stop_tags):
                if (body := strip_end_token(content, token)) != content:
                    return message | {"content": body}
        return message

    def _analyse(self, source: str, chat: Chat) -> _Analysis:
        """Probe the template under the chat's variables, or return the cached result."""
        key = source, json.dumps(chat.variables, sort_keys=True) if chat.variables else ""
        if key not in self._analyses:
            wrapper, specials = self._tokenizer.wrapper, self._tokenizer.specials.aliases
            for name in inspect.signature(wrapper.apply_chat_template).parameters:
                if name in chat.variables:
                    raise SampleError(f"its chat_template_kwargs cannot set {name!r}")
            render = partial(self._apply_template, source, chat.variables)
            frame = Frame(render, specials, self._tokenizer.end_text)
            # The assistant may write the tokens that belong within a turn, as around calls or
            # reasoning.
            named = (wrapper.bos_token, wrapper.eos_token, wrapper.pad_token, wrapper.unk_token)
            within = {token for token in specials if token in source}.difference(frame.tags, named)
            within |= {token for token in specials if "think" in token.lower()}
            literals = {*specials, *frame.stop_tags}
            patterns = (re.compile(any_of(group)) for group in (literals, literals - within))
            if len(self._analyses) == _MOST_FRAMES:
                self._analyses.clear()
            self._analyses[key] = _Analysis(frame, Skeletons(), *patterns)
        return self._analyses[key]

    def _apply_template(
        self, source: str, variables: Any, messages: list[Message], tools: Any = None, **more: bool
    ) -> str:
        try:
            return self._tokenizer.wrapper.apply_chat_template(
                messages, tools=tools, chat_template=source, tokenize=False, **variables, **more
            )
        except Exception as error:  # A template can raise anything.
            raise SampleError(f"the chat template fails ({error!s:.200})") from None


def source_of(given: Any) -> str:
    """Return the template that the option `chat_template` gives, as text or as a file."""
    if isinstance(given, str) and ("{%" in given or "{{" in given):
        return given
    try:
        text = Path(os.path.expanduser(given)).read_text("utf-8-sig")
        if text.lstrip().startswith("{") and os.fspath(given).lower().endswith(".json"):
            return str(json.loads(text)["chat_template"])
        return text
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise OptionError(
            f"--chat-template {given!r:.200} cannot be read ({error!r:.200}). Give a Jinja file "
            "in UTF-8, or a JSON file with a member chat_template."
        ) from None


def _omission_error(what: str) -> SampleError:
    return SampleError(f"the chat template leaves out {what}. Give another with --chat-template")


def _block_mark(marks: Marks, tag: re.Match[str]) -> str:
    """Replace {% generation %} or its end tag with a mark that trims white space alike."""
    mark = marks[turns.BLOCK_END if tag[2] else turns.BLOCK_START]
    return f"{{%{tag[1]} if true %}}{mark}{{% endif {tag[3]}%}}"


def _generation_blocks(marks: list[tuple[int, int]]) -> list[Span]:
    starts = [place for place, number in marks if number == turns.BLOCK_START]
    ends = [place for place, number in marks if number == turns.BLOCK_END]
    return [(start, end) for start, end in zip(starts, ends, strict=False) if start < end]


def _blocks_outside(blocks: list[Span], unwanted: list[Turn]) -> list[Span]:
    """Return the blocks that overlap none of some turns, which are in ascending order."""
    starts, ends = [turn.start for turn in unwanted], [turn.end for turn in unwanted]
    return [(a, b) for a, b in blocks if bisect_right(ends, a) >= bisect_left(starts, b)]


def _token_mask(encoding: Any, spans: list[Span]) -> np.ndarray:
    """Whether each token has a character in one of the spans."""
    mask, places = np.zeros(len(encoding), bool), range(len(encoding))
    for start, end in spans:
        if start < end:
            first = bisect_right(places, start, key=lambda n: encoding.token_to_chars(n)[1])
            mask[first : bisect_left(places, end, key=lambda n: encoding.token_to_chars(n)[0])] = (
                True
            )
    return mask
