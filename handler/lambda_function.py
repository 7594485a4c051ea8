"""The handler for Lambda's stock Python runtime, which buffers every reply."""

import asyncio
import functools
from typing import Any

from mangum import Mangum

from batch.depot import Depot
from batch.worker.worker import Worker
from emberline.flags import load_settings
from emberline.service import Service
from handler.app import create_app
from handler.lambda_events import Event, handle_background, is_background

__all__ = ["handler"]


class _Function:
    """What lives from one call to the next. The model is loaded by the first call that needs it."""

    def __init__(self) -> None:
        settings = load_settings()
        service, depot = Service(settings), Depot.open(settings)
        self._loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self._loop)
        self._worker = Worker(depot, service)
        self._http = Mangum(create_app(service, depot, exposed=True), lifespan="off")

    def __call__(self, event: Event, context: Any) -> Event:
        asyncio.set_event_loop(self._loop)  # Mangum takes whichever loop the thread has
        if is_background(event):
            seconds_left = context.get_remaining_time_in_millis() / 1000
            return self._loop.run_until_complete(handle_background(self._worker, event, seconds_left))
        return self._http(event, context)


_function = functools.cache(_Function)


def handler(event: Event, context: Any) -> Event:
    return _function()(event, context)
