"""Messages in the form that chat templates expect."""

import json
from typing import Any

from emberline.protocol.messages import FunctionCall, Message, Parts, ToolCall
from emberline.protocol.structure import Function
from emberline.text.tool_formats import HERMES, as_tools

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
        return {"role": "user", "content": _joined("Tool result: ", _content(message))}
    calls = [f"{HERMES.opener}{_json(_call(call)['function'])}{HERMES.closer}" for call in message.calls]
    lines = "\n".join(["", *calls] if message.text else calls)
    return {"role": role_of(message), "content": _joined(_content(message), lines)}


def with_tool_manual(turns: list[Turn], functions: list[Function]) -> list[Turn]:
    """Puts it before the first message's text, since some templates refuse a system message."""
    listed = "\n".join(_json(tool["function"]) for tool in as_tools(functions))
    manual = _TOOL_MANUAL.format(functions=listed, opener=HERMES.opener, closer=HERMES.closer) + "\n\n"
    return [turns[0] | {"content": _joined(manual, turns[0]["content"])}, *turns[1:]]


def in_parts(turn: Turn) -> Turn:
    return turn | {"content": _as_parts(turn["content"])}


def _as_parts(content: str | Parts) -> Parts:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _joined(first: str | Parts, second: str | Parts) -> str | Parts:
    if isinstance(first, str) and isinstance(second, str):
        return first + second
    return [part for content in (first, second) if content for part in _as_parts(content)]


def _content(message: Message) -> str | Parts:
    if not isinstance(message.content, list):
        return message.text
    return [
        part if part["type"] == "text" else {"type": "image", "detail": part["image_url"].get("detail")}
        for part in message.content
    ]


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
