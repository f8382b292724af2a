"""Finding out which forms of a message a chat template understands, by rendering probes.

Templates disagree on whether a content is a text or a list of parts, and on whether a call's
arguments are an object or JSON text. Given the other form, many write nothing or Python's spelling
of it, without an error. A message keeps its form wherever the template understands that.
"""

import json
from collections.abc import Callable
from typing import Any

from shards.errors import SampleError

from .messages import Message, calls_of, from_json, text_of

# Renders messages and any tools, with a generation prompt if asked. It may raise SampleError.
Render = Callable[..., str]

# Probe texts are numbers that no template contains, and that no change of case alters.
ASKED, ANSWERED, RESULT, VALUE, THOUGHT = (f"860417{number}" for number in range(5))
USER: Message = {"role": "user", "content": ASKED}
ASSISTANT: Message = {"role": "assistant", "content": ANSWERED}
SYSTEM: Message = {"role": "system", "content": RESULT}
TOOL: Message = {"role": "tool", "content": RESULT, "name": "qzname", "tool_call_id": "qzcall000"}
_PARAMETERS = {"type": "object", "properties": {"qzkey": {"type": "string", "description": "A"}}}
_OFFERED = {
    "type": "function",
    "function": {"name": VALUE, "description": "A", "parameters": _PARAMETERS},
}


def tool_call_message(arguments: Any = {"qzkey": VALUE}) -> Message:  # noqa: B006
    """Return an assistant's message with one tool call."""
    function = {"name": TOOL["name"], "arguments": arguments}
    call = {"id": TOOL["tool_call_id"], "type": "function", "function": function}
    return {"role": "assistant", "tool_calls": [call]}


class Dialect:
    """The forms of contents and tool calls that one template takes."""

    def __init__(self, render: Render) -> None:
        self._render = render
        # For each role, whether the template renders a text, and whether it renders a list of
        # parts.
        self._contents = dict.fromkeys(("user", "assistant", "system", "tool"), (True, False))
        if ASKED not in self._try_render([USER]):
            self._contents = dict.fromkeys(self._contents, (False, True))
        user = self._adapt_content(USER)
        self._probe_contents([], USER, [])
        self._probe_contents([user], ASSISTANT, [])
        self._probe_contents([], SYSTEM, [user])
        self.writes_tools = VALUE in self._try_render([user, self.adapt(ASSISTANT)], [_OFFERED])
        self._needs_content = self._takes_objects = self._takes_json = False
        self.writes_calls = False
        self._probe_calls(user)
        if self.writes_calls:
            self._probe_contents([user, self.adapt(tool_call_message())], TOOL, [])

    def adapt(self, message: Message) -> Message:
        """Convert a message to a form that the template understands."""
        if not message.get("tool_calls"):
            return self._adapt_content({"content": ""} | message)
        if not self.writes_calls:
            raise SampleError(
                "the chat template leaves out tool calls. Give --chat-template one that writes them"
            )
        calls = [
            call | {"function": self._adapt_function(function)}
            if function is not call
            else self._adapt_function(function)
            for call, function in zip(message["tool_calls"], calls_of(message), strict=True)
        ]
        message = message | {"tool_calls": calls}
        if self._needs_content or "content" in message:
            return self._adapt_content({"content": ""} | message)
        return message

    def _adapt_content(self, message: Message) -> Message:
        content = message["content"]
        takes_text, takes_parts = self._contents.get(message["role"], self._contents["system"])
        if isinstance(content, str):
            return message if takes_text or not takes_parts else _text_as_parts(message)
        if takes_parts or any(part["type"] != "text" for part in content):
            return message
        return message | {"content": text_of(message)}

    def _adapt_function(self, function: dict[str, Any]) -> dict[str, Any]:
        arguments = function.get("arguments")
        if isinstance(arguments, str) and not self._takes_json:
            if not isinstance(arguments := from_json(arguments.strip() or "{}"), dict):
                raise SampleError(f"a tool call's arguments are no JSON object: {arguments!r:.60}")
        elif isinstance(arguments, str) or (arguments is not None and self._takes_objects):
            return function
        elif self._takes_objects:
            arguments = {}
        else:
            arguments = json.dumps(arguments or {}, ensure_ascii=False)
        return function | {"arguments": arguments}

    def _probe_contents(self, before: list[Message], probe: Message, after: list[Message]) -> None:
        texts = (
            self._try_render([*before, form, *after]) for form in (probe, _text_as_parts(probe))
        )
        word = probe["content"]
        as_text, as_parts = (word in t and f"'{word}'" not in t for t in texts)
        if as_parts and as_text:  # A template may just dump the list as JSON.
            as_parts = '"type"' not in self._try_render([*before, _text_as_parts(probe), *after])
        self._contents[probe["role"]] = as_text, as_parts

    def _probe_calls(self, user: Message) -> None:
        json_arguments = json.dumps({"qzkey": VALUE})
        for content in ({}, {"content": ""}):
            as_object, as_json = (
                self._try_render([user, self._adapt_content(call | content) if content else call])
                for call in (tool_call_message(), tool_call_message(json_arguments))
            )
            # Single quotes mean that the template wrote Python's repr, which is not JSON.
            self._takes_objects = VALUE in as_object and "'qzkey'" not in as_object
            self._takes_json = (
                as_json == as_object if self._takes_objects else json_arguments in as_json
            )
            if self._takes_objects or self._takes_json:
                self.writes_calls, self._needs_content = True, bool(content)
                return

    def _try_render(self, messages: list[Message], tools: Any = None) -> str:
        try:
            return self._render(messages, tools)
        except SampleError:
            return ""


def _text_as_parts(message: Message) -> Message:
    return message | {"content": [{"type": "text", "text": message["content"]}]}
