"""Placing a chat's images among its messages."""

import base64
from collections.abc import Mapping
from typing import Any

from shards.errors import SampleError

from .chats import Chat
from .messages import Message, Part, from_json

COLUMNS = ("images", "image")

_PLACEHOLDER = "<image>"
_RECORDINGS = ("audio", "audios", "video", "videos")


def place_images(chat: Chat, record: Mapping[str, Any]) -> tuple[Chat, list[Any]]:
    """Return the chat with a part for each image, and the path or the bytes of each image.

    Images in the record's own column fill the image parts that have no source. If there are none,
    they replace the <image> placeholders, or else go at the start of the first user message.
    """
    for name in _RECORDINGS:
        if record.get(name):
            raise SampleError(f"its {name} would be lost, since only images can be given tokens")
    cell = next(filter(None, map(record.get, COLUMNS)), None)
    cell = from_json(cell) if isinstance(cell, str) and cell.startswith("[") else cell
    listed = cell if isinstance(cell, list) else [cell] if cell else []
    messages = chat.messages
    if listed and not _image_parts(messages):
        messages = list(map(_split_at_placeholders, messages))
    if listed and not _image_parts(messages):
        first = next((n for n, each in enumerate(messages) if each["role"] == "user"), 0)
        parts = [{"type": "image"}] * len(listed) + _content_parts(messages[first])
        messages[first] = messages[first] | {"content": parts}
    if not (sources := [part.get("source") for part in _image_parts(messages)]):
        return chat, []
    if (places := sources.count(None)) != len(listed):
        raise SampleError(f"it has {len(listed)} images, but its messages have places for {places}")
    unplaced = iter(listed)
    files = [_path_or_bytes(next(unplaced) if source is None else source) for source in sources]
    return chat._replace(messages=list(map(_without_sources, messages))), files


def _image_parts(messages: list[Message]) -> list[Part]:
    contents = (each["content"] for each in messages if isinstance(each.get("content"), list))
    return [part for content in contents for part in content if part["type"] == "image"]


def _content_parts(message: Message) -> list[Part]:
    content = message.get("content", "")
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _split_at_placeholders(message: Message) -> Message:
    """Replace each <image> in a message's text with an image part."""
    if not any(_PLACEHOLDER in part["text"] for part in _content_parts(message)):
        return message
    parts: list[Part] = []
    for part in _content_parts(message):
        for number, text in enumerate(part["text"].split(_PLACEHOLDER)):
            parts += [{"type": "image"}] * bool(number) + [part | {"text": text}] * bool(text)
    return message | {"content": parts}


def _without_sources(message: Message) -> Message:
    if not isinstance(message.get("content"), list):
        return message
    parts = [{"type": "image"} if part["type"] == "image" else part for part in message["content"]]
    return message | {"content": parts}


def _path_or_bytes(source: Any) -> str | bytes:
    """Read a path, bytes, a data URL, or Hugging Face's struct of bytes and path."""
    file = source
    if isinstance(source, dict):
        data = source.get("bytes")  # Within a message, the bytes are base64 text.
        file = f"data:;base64,{data}" if isinstance(data, str) else data or source.get("path")
    if isinstance(file, str) and file.startswith("data:"):
        try:
            return base64.b64decode(file.partition("base64,")[2])
        except ValueError:
            raise SampleError(f"its image {file!r:.40} is not base64") from None
    if not file or not isinstance(file, str | bytes):
        raise SampleError(f"its images hold {source!r:.80}, which names no file")
    return file
