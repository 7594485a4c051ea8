"""The built-in engine as a backend: loaded once, on the thread that then runs it."""

import asyncio
import logging
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future

from emberline.backends import Backend
from emberline.backends.answers.embedding import Embedder
from emberline.backends.answers.gate import Gate
from emberline.backends.answers.generation import Generator
from emberline.engine.loaded import LoadedModel
from emberline.engine.loop import Engine
from emberline.protocol.errors import EmberlineError, SetupError
from emberline.protocol.events import Priority
from emberline.protocol.reply import Reply
from emberline.protocol.request import BackendRequest
from emberline.settings import Settings

log = logging.getLogger(__name__)


def _load_with_torch(settings: Settings) -> LoadedModel:
    from emberline.model.loading import load_model  # seconds of imports, which only the model's users pay

    return load_model(settings)


class BuiltinBackend(Backend):
    """A model that cannot be loaded ends the process. A `spare` raises `SetupError` instead."""

    def __init__(
        self,
        settings: Settings,
        load: Callable[[Settings], LoadedModel] = _load_with_torch,
        *,
        spare: bool = False,
    ) -> None:
        self._spare = spare
        self._settings = settings
        self._load = load
        self._thread = threading.Thread(target=self._own_the_model, name="engine", daemon=True)
        self._starting = threading.Lock()
        self._answerer: Future[Generator | Embedder] = Future()
        self._engine: Engine | None = None

    @property
    def is_ready(self) -> bool:
        return self._answerer.done() and not self._answerer.exception()

    def start(self) -> None:
        with self._starting:
            if self._thread.ident is None:
                self._answerer.set_running_or_notify_cancel()  # so that no waiter who gives up can cancel it
                self._thread.start()

    async def wait_until_ready(self) -> None:
        if not self.is_ready:
            self.start()
            await asyncio.wrap_future(self._answerer)

    async def prepare(self, request: BackendRequest, priority: Priority) -> Reply:
        await self.wait_until_ready()
        return await self._answerer.result().prepare(request, priority)

    def close(self) -> None:
        if self._engine and self.is_ready:
            self._engine.stop()
            self._thread.join()

    def _own_the_model(self) -> None:
        try:
            model = self._load(self._settings)
            engine = self._engine = Engine(model.runner, model.limits)
            engine.probe()
            gate = Gate(engine, model, self._settings)
            self._answerer.set_result(
                Embedder(gate, model, model.embedding)
                if model.embedding
                else Generator(gate, model, self._settings)
            )
            engine.run()
        except BaseException as error:
            log.critical("The engine cannot go on. %s", error, exc_info=not isinstance(error, EmberlineError))
            if self._spare and not self.is_ready:
                self._answerer.set_exception(SetupError(str(error)))
                return
            # Lambda reads no health route: only a process that ends is replaced.
            os._exit(1)
