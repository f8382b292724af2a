"""Tokenising plain texts.

A special token inside a text stays text, with three exceptions: an end token at its end, a start
token at its start, and all tokens in a text that is already formatted for the model.
"""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from shards.errors import SampleError
from shards.format.tokens import common_length
from shards.lazy import cached_property

from .documents import EMPTY, Document
from .frames import TAG
from .special_tokens import strip_end_token
from .tokenizer import Tokenizer


class Texts:
    """Tokenises in two steps: `prepare` checks one text, and `encode` takes many at once."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._specials = tokenizer, tokenizer.specials
        self._start: str = tokenizer.wrapper.bos_token or ""
        self._start_id = tokenizer.backend.token_to_id(self._start)

    def prepare(self, text: str) -> str:
        """Check a text, and replace the special tokens that count as such with their aliases."""
        if not text.strip():
            raise SampleError(EMPTY)
        self._specials.check(text)
        if self._is_formatted(text):
            return self._specials.with_aliases(text)
        start = self._start
        end = self._tokenizer.end_text
        with_aliases = self._specials.with_aliases
        body = strip_end_token(text, end)
        head, tail = "", text[len(body) :]
        # In "<s>5</s> or 4", the start token is HTML.
        if body.startswith(start) and (start == end or end not in body):
            head, body = start, body[len(start) :]
        if not body.strip():
            raise SampleError(EMPTY)
        return with_aliases(head) + body + with_aliases(tail)

    def encode(self, prepared: Sequence[str]) -> list[np.ndarray]:
        """Tokenise prepared texts, with the tokenizer's usual special tokens and one end token."""
        end, alias = self._tokenizer.end, self._specials.with_aliases(self._tokenizer.end_text)
        found = []
        for text, encoding in zip(
            prepared, self._specials.backend.encode_batch_fast(prepared), strict=True
        ):
            ids = encoding.ids
            if ids[:2] == [self._start_id] * 2:
                del ids[0]
            if not text.rstrip().endswith(alias):
                ids += [end] * (ids[-1:] != [end])
            elif ids[-1] == end and encoding.special_tokens_mask[-1]:  # The tokenizer added one.
                del ids[-1]
            found.append(np.array(ids, self._tokenizer.dtype))
        return found

    def encode_completions(self, prompt: str, completions: Sequence[str]) -> list[Document]:
        """Tokenise a prompt with each of its completions. Only the completion is in the loss."""
        if not all(map(str.strip, completions)):
            raise SampleError("its completion is empty, so there is nothing to learn")
        wholes = self.encode([self.prepare(prompt + completion) for completion in completions])
        if prompt.strip():
            prompt_ids = self.encode([self.prepare(prompt)])[0][:-1]
        else:  # Without a prompt, the start that a pair's sides share counts as one.
            prompt_ids = wholes[0][: common_length(*wholes) if wholes[1:] else 0]
        return [
            Document(ids, np.arange(len(ids)) >= common_length(ids, prompt_ids)) for ids in wholes
        ]

    def _is_formatted(self, text: str) -> bool:
        """Whether a text starts like a rendered chat, or with an unusual special token."""
        first = self._specials.pattern.match(text.removeprefix(self._start))
        wrapper = self._tokenizer.wrapper
        usual = (self._start, self._tokenizer.end_text, wrapper.unk_token, wrapper.mask_token)
        return bool(first and first[0] not in usual) or text.startswith(self._chat_starts)

    @cached_property
    def _chat_starts(self) -> tuple[str, ...]:
        """How rendered chats begin, such as "<s>[INST]" and "[INST]"."""
        found = []
        user = {"role": "user", "content": "0"}
        for messages in ([user], [user | {"role": "system"}, user]):
            with suppress(Exception):  # There may be no template, and one can raise anything.
                text = self._tokenizer.wrapper.apply_chat_template(messages, tokenize=False)
                rest = text.removeprefix(self._start).lstrip()
                start = text[: len(text) - len(rest)]
                if tag := TAG.match(rest):
                    found += [start + tag[0], tag[0]]
                elif start.strip():
                    found.append(start + rest.split()[0])
        return tuple(found)
