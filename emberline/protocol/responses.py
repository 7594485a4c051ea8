"""The stateless Responses API, as a chat request."""

from typing import Any

from pydantic import ConfigDict, Field

from emberline.protocol.base import RequestModel, Text
from emberline.protocol.batches import Metadata
from emberline.protocol.chat import ChatRequest
from emberline.protocol.reply import Json, Reply
from emberline.protocol.request import invalid, unsupported
from emberline.protocol.responses_reply import ResponsesReply
from emberline.protocol.structure import JsonObject, JsonValue
from emberline.protocol.translated import TranslatedRequest

_SETTINGS = {"temperature", "top_p", "parallel_tool_calls", "top_logprobs"}
_CHAT_ONLY = {
    *("seed", "stop", "frequency_penalty", "presence_penalty", "logit_bias", "top_k", "min_p", "typical_p"),
    *("repetition_penalty", "no_repeat_ngram_size", "structured_outputs", "chat_template_kwargs"),
}
_SAME_IN_CHAT = {"model", "stream"} | _SETTINGS | _CHAT_ONLY
_ECHOED = _SETTINGS | {"instructions", "max_output_tokens", "metadata", "tool_choice", "text"}
_OUR_NAMES = {"messages": "input", "response_format": "text.format", "reasoning_effort": "reasoning.effort"}
_THOUGHT = {"role", "reasoning_content"}
_LOGPROBS = "message.output_text.logprobs"


class TextOptions(RequestModel):
    format: JsonObject = {"type": "text"}


class Reasoning(RequestModel):
    effort: Text | None = None


class ResponsesRequest(TranslatedRequest):
    model_config = ConfigDict(extra="allow")  # for the fields that only chat knows

    path = "/v1/responses"
    unsupported = {
        "previous_response_id": (),
        "conversation": (),
        "prompt": (),
        "background": (False,),
        "truncation": ("disabled",),
        "context_management": ([],),
        "moderation": (),
        "text.verbosity": ("medium",),
        "reasoning.context": ("auto", "current_turn"),
        "reasoning.mode": ("standard",),
        "reasoning.experimental": ({},),
        "image.context_compression": ("auto", "disabled"),
        "prompt_cache_options.prewarm": (False,),
    }

    input: Any = Field(json_schema_extra={"type": ["string", "array"]})
    instructions: Text | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    temperature: float | None = None
    top_p: float | None = None
    tools: list[JsonObject] = []
    tool_choice: JsonValue = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: Reasoning = Reasoning()
    include: list[Text] = []
    top_logprobs: int = 0
    metadata: Metadata | None = None

    def translate(self) -> ChatRequest:
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        fields = {name: getattr(self, name) for name in _SAME_IN_CHAT & self.model_fields_set} | {
            "messages": system + _messages(self.input),
            "max_tokens": self.max_output_tokens,
            "tools": [_tool(index, tool) for index, tool in enumerate(self.tools)] or None,
            "tool_choice": _tool_choice(self.tool_choice),
            "response_format": _response_format(self.text.format),
            "reasoning_effort": self.reasoning.effort,
            "logprobs": bool(self.top_logprobs) or _LOGPROBS in self.include or None,
            "stream_options": {"include_usage": True} if self.stream else None,
        }
        return ChatRequest.parse(fields)

    def own_name(self, param: str) -> str:
        renamed = (ours for chat, ours in _OUR_NAMES.items() if param.startswith(chat))
        return next(renamed, param.replace("].function", "]"))

    def translate_back(self, reply: Reply, model: str) -> Reply:
        tools = [{"parameters": None, "strict": None} | tool for tool in self.tools]
        return ResponsesReply(reply, self.model_dump(include=_ECHOED) | {"model": model, "tools": tools})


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
            case {"type": "reasoning", "content": [{"text": thought}]}:
                messages.append({"role": "assistant", "reasoning_content": thought})
            case {"type": "reasoning"}:
                pass  # another server's, summarised or encrypted
            case {"role": role, "content": content} if item.get("type") in (None, "message"):
                has_thought = role == "assistant" and messages and messages[-1].keys() == _THOUGHT
                turn = messages.pop() if has_thought else {}
                messages.append(turn | {"role": role, "content": _content(content)})
            case _:
                raise invalid(f"input[{index}]", "it is no message, function_call or function_call_output")
    return messages


def _content(content: object) -> object:
    return list(map(_part, content)) if isinstance(content, list) else content


def _part(part: object) -> object:
    match part:
        case {"type": "input_text" | "output_text", "text": text}:
            return {"type": "text", "text": text}
        case {"type": "input_image", "image_url": str(url), **rest}:
            return {"type": "image_url", "image_url": {"url": url, "detail": rest.get("detail")}}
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
