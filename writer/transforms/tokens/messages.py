"""Converting stored messages to the form that transformers uses. Other members are kept."""

import json
from collections.abc import Iterable
from typing import Any

from shards.errors import SampleError

Message = dict[str, Any]
Part = dict[str, Any]  # Text, or an image with the `source` that the record gives for it, if any.

REASONING = ("reasoning_content", "thinking", "reasoning")

_ROLES = {"human": "user"}
_ROLES |= dict.fromkeys(("observation", "function_response", "function", "ipython"), "tool")
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bot", "model", "function_call"), "assistant")
_KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool")
_IMAGE_SOURCES = ("image", "image_url", "url", "path", "value")


def messages_of(given: Iterable[Any]) -> list[Message]:
    """Normalise a record's messages.

    Older forms of tool calls get ids, which some templates need.
    """
    messages, unanswered, count = [], list[Message](), 0
    for message, functions in map(_normalise_message, given):
        if functions:
            unanswered = [
                {"id": f"call{number:05d}", "type": "function", "function": function}
                for number, function in enumerate(functions, count)
            ]
            message["tool_calls"], count = [*unanswered], count + len(functions)
        elif message["role"] == "tool" and unanswered:
            call = unanswered.pop(0)
            message = {"tool_call_id": call["id"], "name": call["function"].get("name")} | message
        if not all(isinstance(call.get("name"), str) for call in calls_of(message)):
            raise SampleError("one of its tool calls has no name")
        messages.append(message)
    return messages


def _normalise_message(given: Any) -> tuple[Message, list[Any]]:
    """Return a message, and the functions that it calls in ShareGPT's or OpenAI's old form."""
    if not isinstance(given, dict):
        raise SampleError(f"{given!r:.60} is no message with a role and a content")
    message = {name: value for name, value in given.items() if value is not None}
    stored_role = str(message.pop("role", None) or message.pop("from", None)).strip().lower()
    if (role := _ROLES.get(stored_role, stored_role)) not in _KNOWN_ROLES:
        raise SampleError(
            f"it has the role {role!r:.40}, which is none of {', '.join(_KNOWN_ROLES)}"
        )
    content = message.pop("content") if "content" in message else message.pop("value", None)
    called = from_json(message.pop("function_call", []))
    if stored_role == "function_call":
        called, content = from_json(content), None
    functions = called if isinstance(called, list) else [called]
    if "tool_calls" in message:
        message["tool_calls"] = from_json(message["tool_calls"]) or []
    for calls in (functions, message.get("tool_calls", [])):
        if not isinstance(calls, list) or not all(isinstance(call, dict) for call in calls):
            raise SampleError(f"its tool call {calls!r:.60} is no JSON with a name and arguments")
    if isinstance(content, list):
        content = parts_of(content)
    elif not isinstance(content, str | None):
        raise SampleError(f"a message's content is no text: {content!r:.60}")
    return {"role": role} | ({} if content is None else {"content": content}) | message, functions


def parts_of(content: list[Any]) -> list[Part]:
    """Normalise the parts of a message's content to text parts and image parts."""
    parts = []
    for part in content:
        kind = (part.get("type") or "text") if isinstance(part, dict) else None
        if kind in ("image", "image_url", "input_image"):
            source = next(filter(None, map(part.get, _IMAGE_SOURCES)), None)
            source = source.get("url", source) if isinstance(source, dict) else source
            parts.append({"type": "image", "source": source})
            continue
        text = part.get("text", part.get("value")) if str(kind).endswith("text") else None
        if not isinstance(text, str):
            raise SampleError(f"a part of a message is neither text nor an image: {part!r:.60}")
        parts.append({"type": "text", "text": text})
    return parts


def calls_of(message: Message) -> list[dict[str, Any]]:
    """Return the objects that hold the name and the arguments of a message's tool calls."""
    calls = message.get("tool_calls", ())
    return [call["function"] if isinstance(call.get("function"), dict) else call for call in calls]


def text_of(message: Message) -> str:
    """Return all the text in a message's content."""
    content = message.get("content", "")
    return content if isinstance(content, str) else "".join(p.get("text", "") for p in content)


def has_content(message: Message) -> bool:
    return bool(text_of(message).strip() or message.get("tool_calls"))


def from_json(value: Any) -> Any:
    """Parse a value that is JSON text, as in a CSV file. Return any other value as it is."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value
