"""A backend's events as a chat completion, in chunks or folded into one."""

import time
import uuid
from contextlib import aclosing

from emberline.protocol.chat import ChatRequest
from emberline.protocol.events import Delta, Events, FinishReason, Usage
from emberline.protocol.reply import Chunks, Json, Reply


class ChatReply(Reply):
    def __init__(self, request: ChatRequest, events: Events) -> None:
        self._request = request
        self._events = events
        self._head = {
            "id": f"chatcmpl-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": request.model,
        }

    async def chunks(self) -> Chunks:
        async with aclosing(self._events) as events:
            for choice in range(self._request.n):
                yield self._choice_chunk(choice, {"role": "assistant", "content": ""})
            async for event in events:
                if isinstance(event, Delta):
                    if event.text:
                        yield self._choice_chunk(event.choice, {"content": event.text})
                    if event.finish_reason:
                        yield self._choice_chunk(event.choice, {}, event.finish_reason)
                elif self._request.stream_options.include_usage:
                    yield self._chunk([]) | {"usage": _usage(event)}

    async def whole(self) -> Json:
        deltas: list[list[Delta]] = [[] for _ in range(self._request.n)]
        usage = Usage()
        async with aclosing(self._events) as events:
            async for event in events:
                if isinstance(event, Delta):
                    deltas[event.choice].append(event)
                else:
                    usage = event
        choices = [_fold(choice) for choice in deltas]
        return self._head | {"object": "chat.completion", "choices": choices, "usage": _usage(usage)}

    def _choice_chunk(self, index: int, delta: Json, finish_reason: FinishReason | None = None) -> Json:
        choice = {"index": index, "delta": delta, "logprobs": None, "finish_reason": finish_reason}
        return self._chunk([choice])

    def _chunk(self, choices: list[Json]) -> Json:
        return self._head | {"object": "chat.completion.chunk", "choices": choices}


def _fold(deltas: list[Delta]) -> Json:
    last = deltas[-1]
    message = {"role": "assistant", "content": "".join(delta.text for delta in deltas), "refusal": None}
    return {"index": last.choice, "message": message, "logprobs": None, "finish_reason": last.finish_reason}


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }
