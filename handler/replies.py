"""Sends a reply, whole or as server-sent events, and stops the work when the caller or the time is gone."""

import asyncio
import json
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Coroutine
from contextlib import aclosing, asynccontextmanager
from typing import Any

from fastapi import Request, Response
from fastapi.responses import JSONResponse
from sse_starlette import EventSourceResponse

from emberline.protocol.errors import ApiError, OutOfTime
from emberline.protocol.reply import Reply
from handler.errors import as_api_error

log = logging.getLogger(__name__)

_CALLER_LEFT = 499
_DEADLINE_MARGIN_SECONDS = 1


class _EventStream(EventSourceResponse):
    @staticmethod
    async def _listen_for_exit_signal() -> None:
        # The original cuts streams short at shutdown, which clients take for a finished reply, and it
        # leaves a task polling for ever, which keeps a Lambda environment from being idle.
        await asyncio.Event().wait()


async def respond(request: Request, preparing: Coroutine[Any, Any, Reply], *, stream: bool) -> Response:
    deadline = _deadline(request)

    async def build() -> Response:
        async with _before(deadline):
            reply = await preparing
            if stream:
                return _EventStream(_frames(reply, deadline), headers=reply.headers, sep="\n")
            return JSONResponse(await reply.whole(), headers=reply.headers)

    building, leaving = asyncio.create_task(build()), asyncio.create_task(_until_disconnect(request))
    try:
        await asyncio.wait([building, leaving], return_when=asyncio.FIRST_COMPLETED)
        return building.result() if building.done() else Response(status_code=_CALLER_LEFT)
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


async def _frames(reply: Reply, deadline: float | None) -> AsyncGenerator[str, None]:
    try:
        async with aclosing(reply.chunks()) as chunks:
            while True:
                async with _before(deadline):
                    chunk = await anext(chunks, None)
                if chunk is None:
                    break
                yield json.dumps(chunk, separators=(",", ":"))
    except Exception as error:
        if not isinstance(error, ApiError):
            log.exception("A stream failed")
        yield json.dumps(
            as_api_error(error).envelope()
        )  # a stream that merely ends raises nothing in the SDK
    else:
        yield "[DONE]"
