"""Chat messages to the token ids of a prompt."""

import json
import threading
from typing import TYPE_CHECKING, Any, cast

from jinja2 import TemplateError

from emberline.protocol.errors import InvalidRequest
from emberline.protocol.messages import FunctionCall, Message, ToolCall

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_TRANSCRIPT = (
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}\n{% endfor %}"
    "Assistant:"
)
_TRANSCRIPT_STOPS = ("\nUser:", "\nSystem:")
_ROLES = {"developer": "system", "function": "tool"}


class ChatFormat:
    """The model's chat template or, for a model with none, a plain transcript."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self._tokenizer = tokenizer
        self._encoding = threading.Lock()  # encoding sets options on the tokenizer
        self.stops: tuple[str, ...] = ()
        if tokenizer.chat_template:
            self._template = tokenizer.get_chat_template()
        else:
            adds_bos = tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]
            self._template = "{{ bos_token }}" + _TRANSCRIPT if adds_bos else _TRANSCRIPT
            self.stops = _TRANSCRIPT_STOPS

    def encode(self, messages: list[Message]) -> list[int]:
        as_turn = _turn if "tool_calls" in self._template else _turn_without_tools
        try:
            with self._encoding:
                ids = self._tokenizer.apply_chat_template(
                    [as_turn(message) for message in messages],
                    chat_template=self._template,
                    add_generation_prompt=True,
                    tokenize=True,
                    sanitize_control_tokens=True,
                    return_dict=False,
                    tokenizer_kwargs={"verbose": False},
                )
        except (TemplateError, TypeError, ValueError) as error:
            reason = f"The model's chat template refused these messages: {error}"
            raise InvalidRequest(reason, param="messages", code="invalid_messages") from error
        return cast(list[int], ids)

    def decode(self, ids: list[int]) -> str:
        text = self._tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return cast(str, text)


def _turn(message: Message) -> dict[str, Any]:
    turn = {
        "role": _ROLES.get(message.role, message.role),
        "content": message.content or message.refusal or "",
        "name": message.name,
        "tool_call_id": message.tool_call_id,
        "tool_calls": [_call(call) for call in message.calls] or None,
    }
    return {name: value for name, value in turn.items() if value is not None}


def _turn_without_tools(message: Message) -> dict[str, Any]:
    """Calls and results as plain text, for a template that would drop them or choke on them."""
    turn = _turn(message)
    if turn["role"] == "tool":
        return {"role": "user", "content": f"Tool result: {turn['content']}"}
    calls = [f"Tool call: {call.function.name}({call.function.arguments})" for call in message.calls]
    return turn | {"content": "\n".join(filter(None, [turn["content"], *calls]))}


def _call(call: ToolCall) -> dict[str, Any]:
    function = {"name": call.function.name, "arguments": _arguments(call.function)}
    return call.model_dump(exclude_none=True) | {"function": function}


def _arguments(function: FunctionCall) -> object:
    """Templates expect an object where the wire has its JSON text."""
    try:
        return json.loads(function.arguments)
    except (ValueError, RecursionError):
        return function.arguments
