"""Sends a reply, whole or streamed, and stops the work when the caller or the time is gone."""

import asyncio
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Coroutine
from contextlib import aclosing, asynccontextmanager
from typing import Any, Literal

from fastapi import Request, Response
from fastapi.responses import JSONResponse

from emberline import logs, metrics
from emberline.protocol.errors import ApiError, OutOfTime
from emberline.protocol.reply import Reply
from handler.http.errors import CALLER_LEFT, as_api_error
from handler.http.sse import Framing

log = logging.getLogger(__name__)

_DEADLINE_MARGIN_SECONDS = 1


async def respond(
    request: Request, preparing: Coroutine[Any, Any, Reply], framing: Framing | Literal[False]
) -> Response:
    """With no `framing`, the reply is sent whole."""
    deadline = _deadline(request)

    async def build() -> Response:
        async with _before(deadline):
            reply = await preparing
            if framing:
                return framing.response(_frames(reply, framing, deadline), reply.headers)
            return JSONResponse(await reply.whole(), headers=reply.headers)

    building, leaving = asyncio.create_task(build()), asyncio.create_task(_until_disconnect(request))
    try:
        await asyncio.wait([building, leaving], return_when=asyncio.FIRST_COMPLETED)
        return building.result() if building.done() else Response(status_code=CALLER_LEFT)
    finally:
        building.cancel()
        leaving.cancel()


def _deadline(request: Request) -> float | None:
    if (context := request.scope.get("aws.context")) is None:
        return None
    seconds: float = context.get_remaining_time_in_millis() / 1000
    return asyncio.get_running_loop().time() + seconds - _DEADLINE_MARGIN_SECONDS


@asynccontextmanager
async def _before(deadline: float | None) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout_at(deadline):
            yield
    except TimeoutError:
        advice = "Ask for fewer tokens, or use a batch."
        raise OutOfTime(f"The function reached its time limit. {advice}", code="deadline_exceeded") from None


async def _until_disconnect(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass


async def _frames(reply: Reply, framing: Framing, deadline: float | None) -> AsyncGenerator[bytes, None]:
    sent = 0
    try:
        async with aclosing(reply.chunks()) as chunks:
            while True:
                async with _before(deadline):
                    chunk = await anext(chunks, None)
                if chunk is None:
                    break
                yield framing.frame(chunk)
                sent += 1
    except Exception as error:
        if not isinstance(error, ApiError):
            log.exception("A stream failed")
        failure = as_api_error(error)
        logs.note(error=failure.code or failure.type)
        metrics.broken_streams.add()
        yield framing.frame(framing.failure(failure, sent))
    else:
        yield framing.end
