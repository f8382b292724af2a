"""Turning a table's records into documents. Each record's layout is recognised by itself."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from shards.errors import OptionError, SampleError
from shards.format import images, pixel_inputs, tokens

from ...options import Options
from ...output.media_fields import Picture
from . import chat_images, chats, existing, template
from .documents import Document
from .processor import Processor
from .template import Rendered, Template
from .texts import Texts
from .tokenizer import Tokenizer

ReadFile = Callable[[str], bytes]  # Reads a file that a record names.


class Draft(NamedTuple):
    """A checked record, whose text sides are yet to be tokenised in a batch with others."""

    sides: Sequence[str | Rendered | Document]  # One, or the two of a pair.
    pictures: Sequence[Picture] = ()


class Records:
    """Tokenises records as the options say."""

    def __init__(self, options: Options) -> None:
        self._column = options.text_column and options.text_column.strip().lower()
        self._processor = None if options.processor is None else Processor(options.processor)
        self._tokenizer = self._texts = self._template = None
        self.metadata: dict[str, Any] = {}
        self.stamp = ""  # A digest of all that decides the tokens, for a rerun.
        if options.tokenizer is None:
            return
        tokenizer = self._processor.tokenizer if self._processor else Tokenizer(options.tokenizer)
        self._tokenizer, self.stamp, described = tokenizer, tokenizer.stamp(), tokenizer.describe()
        source = None
        if self._processor:
            described[pixel_inputs.MEMBER] = self._processor.description
            source, self.stamp = self._processor.template, f"{self.stamp} {described}"
        if options.chat_template is not None:
            source = template.source_of(options.chat_template)
        if options.chat:
            self._template = Template(tokenizer, source)
            self.stamp += self._template.stamp
        else:
            self._texts = Texts(tokenizer)
        self.metadata = {tokens.METADATA: described}

    def draft(self, record: Mapping[str, Any], read: ReadFile) -> Draft:
        """Check a record from `chats.folded`, and prepare its text for `encode`."""
        if self._template:
            return self._draft_chats(record, self._template, read)
        column = self._column or ("text" if self._texts and "text" in record else None)
        if self._texts and column and not isinstance(record.get(column), list):
            return Draft([self._texts.prepare(_text_member(record, column))])
        if column or existing.IDS in record or not self._texts:
            size = self._tokenizer.size if self._tokenizer else None
            return Draft([existing.document_of(record, column or existing.IDS, size)])
        chats.check_trainable(record)
        if answers := [_text_member(record, name) for name in chats.answer_columns(record)]:
            return Draft(self._texts.encode_completions(_text_member(record, "prompt"), answers))
        return Draft([self._texts.prepare("")])

    def encode(self, drafts: Sequence[Draft]) -> list[list[Document]]:
        """Tokenise the sides of many drafts at once."""
        texts: list[Any] = [s for d in drafts for s in d.sides if not isinstance(s, Document)]
        if self._template:
            documents = iter(self._template.encode(texts))
        else:
            documents = map(Document, self._texts.encode(texts) if self._texts else [])
        return [
            [s if isinstance(s, Document) else next(documents) for s in d.sides] for d in drafts
        ]

    def _draft_chats(
        self, record: Mapping[str, Any], chat_template: Template, read: ReadFile
    ) -> Draft:
        found = [chat_images.place_images(c, record) for c in chats.chats_of(record, self._column)]
        if not any(files for _, files in found):
            return Draft([chat_template.render(chat) for chat, _ in found])
        if self._processor is None:
            raise OptionError(
                "it has images, which --tokenizer alone would leave out. Give the model's "
                "--processor in its place."
            )
        if len(found) > 1:
            raise SampleError("it is a pair with images, which cannot be given tokens")
        ((chat, files),) = found
        pictures = [_read_picture(file, read) for file in files]
        (document,) = chat_template.encode([chat_template.render(chat)])
        return Draft(
            [self._processor.expand_images(document, [p.header for p in pictures])], pictures
        )


def _text_member(record: Mapping[str, Any], name: str) -> str:
    value = record.get(name, "")
    if isinstance(value, list | dict):
        raise SampleError(f"its {name} is no text. For messages, give --chat")
    return str(value)


def _read_picture(file: str | bytes, read: ReadFile) -> Picture:
    data = read(file) if isinstance(file, str) else file
    try:
        return Picture(data, images.check(data))
    except SampleError as error:
        raise SampleError(f"{file if isinstance(file, str) else 'an image'} is {error}") from None
