"""The handler for Lambda's stock Python runtime, which buffers every reply."""

import asyncio
import functools
from typing import Any

from handler.aws_lambda.events import Event, LambdaFunction, is_background

__all__ = ["handler"]


def handler(event: Event, context: Any) -> Event:
    function, loop = _function()
    asyncio.set_event_loop(loop)  # Mangum uses the thread's current event loop
    if is_background(event):
        return loop.run_until_complete(function.background(event, context))
    return function.http(event, context)


@functools.cache
def _function() -> tuple[LambdaFunction, asyncio.AbstractEventLoop]:
    """Cached, so that invocations share them. The model is loaded by the first call that needs it."""
    return LambdaFunction.open(), asyncio.new_event_loop()
