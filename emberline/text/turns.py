"""Messages in the form that chat templates expect."""

import json
from typing import Any

from emberline.protocol.messages import FunctionCall, Message, ToolCall
from emberline.protocol.structure import Function
from emberline.text.dialects import HERMES, as_tools

Turn = dict[str, Any]

_ROLES = {"developer": "system", "function": "tool"}
_TOOL_MANUAL = """You can call these functions:
{functions}

To call one, write nothing but:
{opener}{{"name": "the function", "arguments": {{...}}}}{closer}"""


def role_of(message: Message) -> str:
    return _ROLES.get(message.role, message.role)


def as_turn(message: Message) -> Turn:
    turn = {
        "role": role_of(message),
        "content": _content(message),
        "name": message.name,
        "reasoning_content": message.reasoning_content,
        "tool_call_id": message.tool_call_id and _short(message.tool_call_id),
        "tool_calls": [_call(call) for call in message.calls] or None,
    }
    return {name: value for name, value in turn.items() if value is not None}


def as_turn_without_tools(message: Message) -> Turn:
    """Calls and results as plain text, for a template that would drop them or choke on them."""
    if role_of(message) == "tool":
        return {"role": "user", "content": f"Tool result: {message.text}"}
    calls = [f"{HERMES.opener}{_json(_call(call)['function'])}{HERMES.closer}" for call in message.calls]
    text = "\n".join(filter(None, [message.text, *calls]))
    return {"role": role_of(message), "content": text if calls else _content(message)}


def with_tool_manual(turns: list[Turn], functions: list[Function]) -> list[Turn]:
    """Puts it before the first message's text, since some templates refuse a system message."""
    listed = "\n".join(_json(tool["function"]) for tool in as_tools(functions))
    manual = _TOOL_MANUAL.format(functions=listed, opener=HERMES.opener, closer=HERMES.closer) + "\n\n"
    content = turns[0]["content"]
    content = manual + content if isinstance(content, str) else [{"type": "text", "text": manual}, *content]
    return [turns[0] | {"content": content}, *turns[1:]]


def in_parts(turn: Turn) -> Turn:
    content = turn["content"]
    return turn | {"content": [{"type": "text", "text": content}]} if isinstance(content, str) else turn


def _content(message: Message) -> object:
    if not isinstance(message.content, list):
        return message.text
    return [part if part["type"] == "text" else {"type": "image"} for part in message.content]


def _call(call: ToolCall) -> Turn:
    function = {"name": call.function.name, "arguments": _arguments(call.function)}
    return {"type": "function", "function": function} | ({"id": _short(call.id)} if call.id else {})


def _short(call_id: str) -> str:
    """Mistral's templates insist on nine letters and digits, and the others do not care."""
    return "".join(filter(str.isalnum, call_id))[-9:].zfill(9)


def _arguments(function: FunctionCall) -> object:
    """Templates expect an object where the wire has its JSON text."""
    try:
        arguments = json.loads(function.arguments)
        _json(arguments).encode()
    except (ValueError, RecursionError):
        return function.arguments
    return arguments


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
