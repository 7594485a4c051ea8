"""The built-in engine as a backend: loaded once, on the thread that then runs it."""

import asyncio
import logging
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future

from emberline.backends import Backend
from emberline.backends.generation import Generator
from emberline.engine.loaded import LoadedModel
from emberline.engine.loop import Engine
from emberline.protocol.chat import ChatRequest
from emberline.protocol.errors import EmberlineError, SetupError
from emberline.protocol.events import Priority
from emberline.protocol.reply import Reply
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
        self._generator: Future[Generator] = Future()

    @property
    def is_ready(self) -> bool:
        return self._generator.done() and not self._generator.exception()

    def start(self) -> None:
        with self._starting:
            if self._thread.ident is None:
                self._generator.set_running_or_notify_cancel()  # so that no waiter who gives up can cancel it
                self._thread.start()

    async def wait_until_ready(self) -> None:
        if not self.is_ready:
            self.start()
            await asyncio.wrap_future(self._generator)

    async def prepare(self, request: ChatRequest, priority: Priority) -> Reply:
        await self.wait_until_ready()
        return await self._generator.result().prepare(request, priority)

    def close(self) -> None:
        if self.is_ready:
            self._generator.result().engine.stop()
            self._thread.join()

    def _own_the_model(self) -> None:
        try:
            model = self._load(self._settings)
            engine = Engine(model.runner, model.limits)
            engine.probe()
            self._generator.set_result(Generator(engine, model, self._settings))
            engine.run()
        except BaseException as error:
            log.critical("The engine cannot go on. %s", error, exc_info=not isinstance(error, EmberlineError))
            if self._spare and not self.is_ready:
                self._generator.set_exception(SetupError(str(error)))
                return
            # Lambda reads no health route: only a process that ends is replaced.
            os._exit(1)
