"""The engine as the event loop sees it: sequences in, their tokens out."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from emberline.engine.loaded import LoadedModel
from emberline.engine.loop import Engine, Token
from emberline.engine.sequence import Sequence
from emberline.protocol.errors import ApiError, InvalidRequest, Overloaded
from emberline.protocol.events import Priority
from emberline.protocol.request import invalid
from emberline.settings import Settings


class Run:
    """The sequences of one request, while the engine works on them."""

    def __init__(self, engine: Engine, sequences: list[Sequence]) -> None:
        self.unfinished = set(sequences)
        self._engine = engine
        self._loop = asyncio.get_running_loop()
        self._tokens: asyncio.Queue[Token | ApiError] = asyncio.Queue()
        engine.submit(sequences, self._deliver)

    async def next(self) -> Token:
        while True:
            token = await self._tokens.get()
            if isinstance(token, ApiError):
                raise token
            if token.sequence in self.unfinished:  # else the engine was a step ahead of a stop string
                return token

    def end(self, sequence: Sequence) -> None:
        self.unfinished.remove(sequence)
        self._engine.cancel(sequence)

    def _deliver(self, token: Token | ApiError) -> None:
        with suppress(RuntimeError):  # the caller's loop has closed
            self._loop.call_soon_threadsafe(self._tokens.put_nowait, token)


class Gate:
    """Admits to the engine what fits its context, its vocabulary and its waiting line."""

    def __init__(self, engine: Engine, model: LoadedModel, settings: Settings) -> None:
        self._engine = engine
        self._model = model
        self._seats = settings.max_running + settings.max_waiting
        self._live: set[Run] = set()

    def check_room(self, priority: Priority) -> None:
        if priority is Priority.LIVE and sum(len(run.unfinished) for run in self._live) >= self._seats:
            raise Overloaded(
                "Too many requests are waiting for the model. Try again shortly.", code="overloaded"
            )

    def check_prompt(self, tokens: list[int], param: str, *, needs_reply: bool) -> None:
        most = self._model.context_length
        if not tokens:
            raise invalid(param, "it holds no tokens")
        if len(tokens) + needs_reply > most:
            raise InvalidRequest(
                f"This model's maximum context length is {most} tokens. However, your {param} resulted in "
                f"{len(tokens)} tokens{', which leaves no room for a reply' * needs_reply}.",
                param=param,
                code="context_length_exceeded",
            )
        self.check_id(max(tokens), param)

    def check_id(self, token: int, param: str) -> None:
        if token >= self._model.vocabulary_size:
            raise invalid(
                param, f"it names token {token}, but the model's end at {self._model.vocabulary_size - 1}"
            )

    @contextmanager
    def running(self, sequences: list[Sequence]) -> Iterator[Run]:
        run = Run(self._engine, sequences)
        if sequences[0].priority is Priority.LIVE:
            self._live.add(run)
        try:
            yield run
        finally:
            self._live.discard(run)
            for sequence in list(run.unfinished):
                run.end(sequence)
