"""Sends a reply, whole or as server-sent events, and stops the work when the caller leaves."""

import asyncio
import json
import logging
from collections.abc import AsyncGenerator, Coroutine
from contextlib import aclosing
from typing import Any

from fastapi import Request, Response
from fastapi.responses import JSONResponse
from sse_starlette import EventSourceResponse
from sse_starlette.sse import AppStatus

from emberline.protocol.chat_reply import ChatReply
from emberline.protocol.errors import ApiError
from handler.errors import as_api_error

log = logging.getLogger(__name__)

_CALLER_LEFT = 499

# At shutdown sse-starlette would cut streams short, which clients take for a finished reply.
AppStatus.disable_automatic_graceful_drain()


async def respond(request: Request, preparing: Coroutine[Any, Any, ChatReply], *, stream: bool) -> Response:
    async def build() -> Response:
        reply = await preparing
        return EventSourceResponse(_frames(reply), sep="\n") if stream else JSONResponse(await reply.whole())

    building, leaving = asyncio.create_task(build()), asyncio.create_task(_until_disconnect(request))
    try:
        await asyncio.wait([building, leaving], return_when=asyncio.FIRST_COMPLETED)
        return building.result() if building.done() else Response(status_code=_CALLER_LEFT)
    finally:
        building.cancel()
        leaving.cancel()


async def _until_disconnect(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass


async def _frames(reply: ChatReply) -> AsyncGenerator[str, None]:
    try:
        async with aclosing(reply.chunks()) as chunks:
            async for chunk in chunks:
                yield json.dumps(chunk, separators=(",", ":"))
    except Exception as error:
        if not isinstance(error, ApiError):
            log.exception("A stream failed")
        yield json.dumps(
            as_api_error(error).envelope()
        )  # a stream that merely ends raises nothing in the SDK
    else:
        yield "[DONE]"
