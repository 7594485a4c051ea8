"""What chat and text completions share: events as chunks of choices, or folded into one body."""

import time
import uuid
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterator
from contextlib import aclosing
from typing import ClassVar

from emberline.protocol.deltas import Delta, Events, Usage
from emberline.protocol.generation import GenerationRequest
from emberline.protocol.reply import Chunks, Json, Reply


class ChoicesReply(Reply):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, request: GenerationRequest, events: Events) -> None:
        self._events = events
        self._include_usage = request.stream_options.include_usage
        id = f"{self.id_prefix}-{uuid.uuid4().hex}"
        self._head = {"id": id, "created": int(time.time()), "model": request.model}

    async def chunks(self) -> Chunks:
        head = self._head | {"object": self.chunk_object}
        async with aclosing(self._events) as events:
            for choice in self._opening():
                yield head | {"choices": [choice]}
            async for event in events:
                if isinstance(event, Delta):
                    for choice in self._fragments(event):
                        yield head | {"choices": [choice]}
                elif self._include_usage:
                    yield head | {"choices": [], "usage": _usage(event)}

    async def whole(self) -> Json:
        deltas: dict[int, list[Delta]] = defaultdict(list)
        usage = Usage()
        async with aclosing(self._events) as events:
            async for event in events:
                if isinstance(event, Delta):
                    deltas[event.choice].append(event)
                else:
                    usage = event
        choices = [self._choice(Delta.join(deltas[index])) for index in sorted(deltas)]
        return self._head | {"object": self.whole_object, "choices": choices, "usage": _usage(usage)}

    def _opening(self) -> list[Json]:
        return []

    @abstractmethod
    def _fragments(self, delta: Delta) -> Iterator[Json]: ...

    @abstractmethod
    def _choice(self, whole: Delta) -> Json: ...


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
