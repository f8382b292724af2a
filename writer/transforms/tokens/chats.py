"""Turning records in the usual layouts into the messages that a chat template takes."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from shards.errors import SampleError

from .messages import Message, from_json, has_content, messages_of, parts_of

_LISTS = ("messages", "conversations", "conversation")
_PROMPTS = ("prompt", "instruction", "question")
_PAIR = ("chosen", "rejected")
# The columns that may hold plain text, however much it looks like a number.
TEXT_COLUMNS = ("text", "system", "input", "output", "completion", *_PROMPTS, *_PAIR)
LAYOUTS = (
    "messages or conversations, instruction and output, prompt and completion, "
    "or chosen and rejected"
)

_LOSS_MARKS = ("weight", "loss_weight", "loss", "train", "training")


class Chat(NamedTuple):
    messages: list[Message]
    trained: list[bool]  # For each message, whether it is the assistant's and in the loss.
    tools: list[Any] | None = None
    variables: Mapping[str, Any] = {}  # For the template, such as enable_thinking.


def folded(row: Mapping[str, Any]) -> dict[str, Any]:
    """Drop a record's null members, and put the names of the others in lower case."""
    return {name.strip().lower(): value for name, value in row.items() if value is not None}


def is_chat(columns: Collection[str]) -> bool:
    """Whether a table's columns are those of one of the layouts."""
    names = {name.strip().lower() for name in columns}
    is_alpaca = names >= {"instruction", "output"}
    return is_alpaca or bool(names.intersection(_LISTS) or answer_columns(names))


def answer_columns(names: Collection[str]) -> tuple[str, ...]:
    """Return the members that complete a record's prompt: one, the two of a pair, or none."""
    if all(name in names for name in _PAIR):
        return _PAIR
    return ("completion",) if "prompt" in names and "completion" in names else ()


def check_trainable(record: Mapping[str, Any]) -> None:
    """Refuse half a pair, and the bad completions of an unpaired preference dataset."""
    if sum(name in record for name in _PAIR) == 1 and "completion" not in record:
        raise SampleError("it has only one of chosen and rejected")
    if "completion" in record and record.get("label") is False:
        raise SampleError("its label is false, so its completion is not one to learn")


def chats_of(record: Mapping[str, Any], column: str | None) -> list[Chat]:
    """Return a folded record's chat, or the two sides of its preference pair.

    `column` names the member with its messages, if the user has given one.
    """
    if column is not None:
        return [
            _build_chat(record, [], _parse_messages(record.get(column.strip().lower()), "messages"))
        ]
    listed = next((record[name] for name in _LISTS if name in record), None)
    check_trainable(record)
    if (answers := answer_columns(record)) != _PAIR and (listed is not None or not answers):
        if listed is None and "instruction" in record:
            return [
                _build_chat(
                    record,
                    [],
                    _prompt_messages(record) + _cell_as_messages(record.get("output"), "assistant"),
                )
            ]
        if listed is None:
            raise SampleError(f"it has no {LAYOUTS}")
        return [_build_chat(record, [], _parse_messages(listed, "messages"))]
    sides = [_cell_as_messages(record[name], "assistant") for name in answers]
    if all(side and side[0]["role"] in ("system", "developer", "user") for side in sides):
        # Each side is a whole conversation. The turns that they share are the prompt.
        shared = min(map(len, sides)) - 1
        shared = next((n for n in range(shared) if sides[0][n] != sides[-1][n]), shared)
        prompt, sides = sides[0][:shared], [side[shared:] for side in sides]
    elif listed is not None and "prompt" not in record:
        prompt = _parse_messages(listed, "messages")
    elif not (prompt := _prompt_messages(record)):
        raise SampleError(f"it has no {' or '.join(_PROMPTS)} for its {' and '.join(answers)}")
    return [_build_chat(record, prompt, side) for side in sides]


def _build_chat(record: Mapping[str, Any], prompt: list[Message], rest: list[Message]) -> Chat:
    """Make a chat in which only the assistant's turns among `rest` can be in the loss."""
    if record.get("system") and not any(each["role"] == "system" for each in prompt + rest):
        prompt = _cell_as_messages(record["system"], "system") + prompt
    messages, trained = prompt + rest, [False] * len(prompt) + list(map(_is_trained, rest))
    if not any(
        has_content(each) for each, in_loss in zip(messages, trained, strict=True) if in_loss
    ):
        raise SampleError("the assistant says nothing in its loss, so there is nothing to learn")
    tools = [from_json(tool) for tool in _as_list(record.get("tools"), "tools")]
    functions = _as_list(record.get("functions"), "functions")
    if "messages" not in record and "conversations" in record:
        # ShareGPT's tools are bare functions too.
        tools, functions = [], tools + functions
    if not all(isinstance(tool, dict) for tool in tools + functions):
        raise SampleError("its tools are not all objects")
    tools += [f if "function" in f else {"type": "function", "function": f} for f in functions]
    if not isinstance(variables := from_json(record.get("chat_template_kwargs") or {}), dict):
        raise SampleError("its chat_template_kwargs are no object")
    return Chat(messages, trained, tools or None, variables)


def _is_trained(message: Message) -> bool:
    if message["role"] != "assistant":
        return False
    marks = {name: message[name] for name in _LOSS_MARKS if name in message}
    for name, mark in marks.items():
        if mark not in (0, 1):
            raise SampleError(f"a turn's {name} is {mark!r:.40}, but a loss mask has only 0 and 1")
    return all(marks.values())


def _prompt_messages(record: Mapping[str, Any]) -> list[Message]:
    """Return the messages before an answer, including Alpaca's `history` and `input`."""
    history = _as_list(record.get("history"), "history")
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise SampleError("its history is no list of pairs")
    turns = (zip(pair, ("user", "assistant"), strict=True) for pair in history)
    messages = [message for pair in turns for turn in pair for message in _cell_as_messages(*turn)]
    name = next((name for name in _PROMPTS if name in record), None)
    if name == "instruction":
        texts = (str(record.get(name, "")) for name in ("instruction", "input"))
        return [*messages, {"role": "user", "content": "\n\n".join(filter(None, texts))}]
    return messages + (_cell_as_messages(record[name], "user") if name else [])


def _cell_as_messages(value: Any, role: str) -> list[Message]:
    """Read a cell that holds one message, several, or plain text, which gets `role`."""
    if isinstance(value, str) and value.lstrip().startswith("["):  # CSV holds messages as JSON.
        parsed = from_json(value)
        value = parsed if parsed and isinstance(parsed, list) and _is_message(parsed[0]) else value
    if isinstance(value, list) and value and not _is_message(from_json(value[0])):
        return [{"role": role, "content": parts_of(value)}]
    if isinstance(value, list | dict):
        return _parse_messages(value if isinstance(value, list) else [value], "messages")
    return [{"role": role, "content": "" if value is None else str(value)}]


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and ("role" in value or "from" in value)


def _parse_messages(value: Any, what: str) -> list[Message]:
    return messages_of(map(from_json, _as_list(value, what)))


def _as_list(value: Any, what: str) -> list[Any]:
    if not isinstance(value := from_json(value or None), list | None):
        raise SampleError(f"its {what} are no list")
    return value or []
