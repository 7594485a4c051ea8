"""The stateless Responses API, as a chat request."""

from typing import Any

from pydantic import Field

from emberline.protocol.base import RequestModel, Text
from emberline.protocol.batches import Metadata
from emberline.protocol.chat import ChatRequest
from emberline.protocol.errors import InvalidRequest
from emberline.protocol.reply import Json, Reply
from emberline.protocol.request import invalid, unsupported
from emberline.protocol.responses_reply import ResponsesReply
from emberline.protocol.structure import JsonObject
from emberline.protocol.translated import TranslatedRequest

_SAME_IN_CHAT = {"model", "stream", "temperature", "top_p", "parallel_tool_calls", "top_logprobs"}
_ECHOED = _SAME_IN_CHAT - {"model", "stream"} | {"instructions", "max_output_tokens", "metadata"}
_OUR_NAMES = {"messages": "input", "response_format": "text.format", "reasoning_effort": "reasoning.effort"}
_LOGPROBS = "message.output_text.logprobs"


class TextOptions(RequestModel):
    format: JsonObject = {"type": "text"}
    verbosity: Text = "medium"


class Reasoning(RequestModel):
    effort: Text | None = None


class ResponsesRequest(TranslatedRequest):
    path = "/v1/responses"
    unsupported = {
        "previous_response_id": (),
        "conversation": (),
        "prompt": (),
        "background": (False,),
        "truncation": ("disabled",),
        "context_management": ([],),
        "moderation": (),
    }

    input: Any = Field(json_schema_extra={"type": ["string", "array"]})
    instructions: Text | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    temperature: float | None = None
    top_p: float | None = None
    tools: list[JsonObject] = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: Reasoning = Reasoning()
    include: list[Text] = []
    top_logprobs: int = 0
    metadata: Metadata | None = None

    def translate(self) -> ChatRequest:
        if self.text.verbosity != "medium":
            raise unsupported("text.verbosity", "is not supported by this server")
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        fields = self.model_dump(include=_SAME_IN_CHAT, exclude_defaults=True) | {
            "messages": system + _messages(self.input),
            "max_tokens": self.max_output_tokens,
            "tools": [_tool(index, tool) for index, tool in enumerate(self.tools)] or None,
            "tool_choice": _tool_choice(self.tool_choice),
            "response_format": _response_format(self.text.format),
            "reasoning_effort": self.reasoning.effort,
            "logprobs": bool(self.top_logprobs) or _LOGPROBS in self.include or None,
            "stream_options": {"include_usage": True} if self.stream else None,
        }
        try:
            return ChatRequest.parse(fields)
        except InvalidRequest as error:
            name = next(
                (ours for chat, ours in _OUR_NAMES.items() if str(error.param).startswith(chat)), None
            )
            raise error.renamed(name) if name else error from None

    def translate_back(self, reply: Reply, model: str) -> Reply:
        tools = [{"parameters": None, "strict": None} | tool for tool in self.tools]
        echoed = {
            "model": model,
            "tools": tools,
            "tool_choice": self.tool_choice,
            "text": self.text.model_dump(),
        }
        return ResponsesReply(reply, self.model_dump(include=_ECHOED) | echoed)


def _messages(items: object) -> list[Json]:
    if isinstance(items, str):
        return [{"role": "user", "content": items}]
    if not isinstance(items, list):
        raise invalid("input", "give a string or a list of items")
    messages: list[Json] = []
    for index, item in enumerate(items):
        match item:
            case {"type": "function_call", "call_id": id, "name": name, "arguments": arguments}:
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append({"role": "assistant"})
                call = {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
                messages[-1].setdefault("tool_calls", []).append(call)
            case {"type": "function_call_output", "call_id": id, "output": output}:
                messages.append({"role": "tool", "tool_call_id": id, "content": _content(output)})
            case {"type": "reasoning"}:
                pass  # chat templates leave out the thinking of earlier turns
            case {"role": role, "content": content} if item.get("type") in (None, "message"):
                messages.append({"role": role, "content": _content(content)})
            case _:
                raise invalid(f"input[{index}]", "it is no message, function_call or function_call_output")
    return messages


def _content(content: object) -> object:
    return list(map(_part, content)) if isinstance(content, list) else content


def _part(part: object) -> object:
    match part:
        case {"type": "input_text" | "output_text", "text": text}:
            return {"type": "text", "text": text}
        case {"type": "input_image", "image_url": str(url)}:
            return {"type": "image_url", "image_url": {"url": url}}
    return part


def _tool(index: int, tool: Json) -> Json:
    if tool.get("type") != "function":
        raise unsupported(
            f"tools[{index}].type", f"is {tool.get('type')!r}, but only function tools run here"
        )
    return {"type": "function", "function": tool}


def _tool_choice(choice: object) -> object:
    match choice:
        case {"type": "function", "name": name}:
            return {"type": "function", "function": {"name": name}}
    return None if choice == "auto" else choice


def _response_format(format: Json) -> Json | None:
    if format.get("type") == "json_schema":
        return {"type": "json_schema", "json_schema": format}
    return None if format.get("type") == "text" else format
