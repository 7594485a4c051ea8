"""The stateless Responses API: translates its request into a chat request, and the chat reply back."""

import copy
import itertools
import time
import uuid
from collections.abc import Iterator
from contextlib import aclosing
from typing import Any

from pydantic import ConfigDict, Field

from emberline.protocol.base import Chunks, Json, Reply, RequestModel, Text, invalid, unsupported
from emberline.protocol.batches import Metadata
from emberline.protocol.chat import ChatRequest
from emberline.protocol.errors import ApiError
from emberline.protocol.generation import JsonObject, JsonValue, TranslatedRequest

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

_PARTS = {"message": "output_text", "reasoning": "reasoning_text"}


class TextOptions(RequestModel):
    format: JsonObject = {"type": "text"}


class Reasoning(RequestModel):
    effort: Text | None = None


class ResponsesRequest(TranslatedRequest):
    model_config = ConfigDict(extra="allow")  # lets the fields in `_CHAT_ONLY` through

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
                pass  # reasoning from another server, which is summarised or encrypted
            case {"role": role, "content": content} if item.get("type") in (None, "message"):
                has_thought = role == "assistant" and messages and messages[-1].keys() == _THOUGHT
                turn = messages.pop() if has_thought else {}
                messages.append(turn | {"role": role, "content": _content(content)})
            case _:
                raise invalid(f"input[{index}]", "give a message, function_call or function_call_output")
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


class ResponsesReply(Reply):
    def __init__(self, chat: Reply, echoed: Json) -> None:
        self._chat = chat
        self._draft = _Draft(echoed)
        self.headers = chat.headers

    async def chunks(self) -> Chunks:
        draft = self._draft
        async with aclosing(self._chat.chunks()) as chunks:
            yield draft.snapshot("created")
            yield draft.snapshot("in_progress")
            async for chunk in chunks:
                for event in draft.absorb(chunk, "delta"):
                    yield event
        for event in draft.finish():
            yield event

    async def whole(self) -> Json:
        *_, last = *self._draft.absorb(await self._chat.whole(), "message"), *self._draft.finish()
        return dict(last["response"])


class _Draft:
    """The response being built. Each method that changes it yields the matching stream events."""

    def __init__(self, echoed: Json) -> None:
        self._output: list[Json] = []
        self._response = echoed | {
            "id": _new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "store": False,
            "output": self._output,
            "usage": None,
        }
        self._numbers = itertools.count()
        self._scores: list[Json] = []  # logprobs of tokens whose text has not arrived yet
        self._was_cut = False

    def snapshot(self, name: str) -> Json:
        return self._event(name, response=self._response)

    def absorb(self, body: Json, key: str) -> Iterator[Json]:
        if usage := body.get("usage"):
            self._response["usage"] = _usage(usage)
        for choice in body["choices"]:
            said = choice[key]
            if thought := said.get("reasoning_content") or said.get("reasoning"):
                yield from self._write("reasoning", thought, [])
            self._scores += (choice.get("logprobs") or {}).get("content") or []
            if said.get("content"):
                yield from self._write("message", said["content"], self._scores)
            if thought or said.get("content") or said.get("tool_calls"):
                self._scores = []
            for call in said.get("tool_calls") or []:
                yield from self._call(call)
            self._was_cut |= choice.get("finish_reason") == "length"

    def finish(self) -> Iterator[Json]:
        status = "incomplete" if self._was_cut else "completed"
        if not self._output:
            yield from self._write("message", "", [])
        yield from self._close(status)
        details = {"reason": "max_output_tokens"} if self._was_cut else None
        self._response.update(status=status, incomplete_details=details)
        yield self.snapshot(status)

    def _write(self, kind: str, text: str, logprobs: list[Json]) -> Iterator[Json]:
        if not self._output or self._output[-1]["type"] != kind:
            yield from self._open_text(kind)
        [part] = self._output[-1]["content"]
        part["text"] += text
        scores = {"logprobs": logprobs} if kind == "message" else {}
        part.get("logprobs", []).extend(logprobs)
        yield self._item_event(f"{part['type']}.delta", content_index=0, delta=text, **scores)

    def _open_text(self, kind: str) -> Iterator[Json]:
        part: Json = {"type": _PARTS[kind], "text": ""}
        if kind == "message":
            part |= {"annotations": [], "logprobs": []}
            yield from self._open(id=_new_id("msg"), type=kind, role="assistant", content=[])
        else:
            yield from self._open(id=_new_id("rs"), type=kind, summary=[], content=[])
        self._output[-1]["content"].append(part)
        yield self._item_event("content_part.added", content_index=0, part=part)

    def _call(self, call: Json) -> Iterator[Json]:
        """A tool call from a relay may arrive in many fragments. The first one carries the name."""
        function = call.get("function") or {}
        if name := function.get("name"):
            call_id = call.get("id") or _new_id("call")
            yield from self._open(
                id=_new_id("fc"), type="function_call", call_id=call_id, name=name, arguments=""
            )
        if arguments := function.get("arguments"):
            if not self._output or self._output[-1]["type"] != "function_call":
                raise ApiError("The upstream server sent arguments outside a call.", code="upstream_error")
            self._output[-1]["arguments"] += arguments
            yield self._item_event("function_call_arguments.delta", delta=arguments)

    def _open(self, **item: object) -> Iterator[Json]:
        if self._output:
            yield from self._close("completed")
        self._output.append(item | {"status": "in_progress"})
        yield self._event("output_item.added", output_index=len(self._output) - 1, item=self._output[-1])

    def _close(self, status: str) -> Iterator[Json]:
        item = self._output[-1]
        item["status"] = status
        if item["type"] == "function_call":
            yield self._item_event(
                "function_call_arguments.done", name=item["name"], arguments=item["arguments"]
            )
        else:
            [part] = item["content"]
            whole = {name: part[name] for name in ("text", "logprobs") if name in part}
            yield self._item_event(f"{part['type']}.done", content_index=0, **whole)
            yield self._item_event("content_part.done", content_index=0, part=part)
        yield self._event("output_item.done", output_index=len(self._output) - 1, item=item)

    def _item_event(self, event: str, /, **fields: object) -> Json:
        return self._event(
            event, item_id=self._output[-1]["id"], output_index=len(self._output) - 1, **fields
        )

    def _event(self, event: str, /, **fields: object) -> Json:
        return {"type": f"response.{event}", "sequence_number": next(self._numbers)} | copy.deepcopy(fields)


def _new_id(kind: str) -> str:
    return f"{kind}_{uuid.uuid4().hex}"


def _usage(usage: Json) -> Json:
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
    reasoning = (usage.get("completion_tokens_details") or {}).get("reasoning_tokens") or 0
    given, made = usage.get("prompt_tokens", 0), usage.get("completion_tokens", 0)
    return {
        "input_tokens": given,
        "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
        "output_tokens": made,
        "output_tokens_details": {"reasoning_tokens": reasoning},
        "total_tokens": given + made,
    }
