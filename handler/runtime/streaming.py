"""Runs the app for one HTTP event, and passes on each piece of its reply as it is made."""

import asyncio
import json
import logging
from contextlib import AsyncExitStack

from starlette.types import ASGIApp, Message, Scope

from handler.runtime.api import Exchange, Invocation

log = logging.getLogger(__name__)

_PRELUDE_END = bytes(8)
_LAST_WORD_SECONDS = 0.25


class StreamedCall:
    def __init__(self, invocation: Invocation, body: bytes) -> None:
        self._invocation = invocation
        self._incoming: asyncio.Queue[Message] = asyncio.Queue()
        self._incoming.put_nowait({"type": "http.request", "body": body})
        self._connection = AsyncExitStack()
        self._exchange: Exchange | None = None

    async def run(self, app: ASGIApp, scope: Scope) -> None:
        # Managed Instances do not stop code at its deadline, so we do.
        seconds = self._invocation.get_remaining_time_in_millis() / 1000 - _LAST_WORD_SECONDS
        async with self._connection:
            try:
                async with asyncio.timeout(seconds):
                    await app(scope, self._incoming.get, self._send)
            except Exception as error:
                if self._exchange is None:
                    raise
                log.warning("The reply to %s broke off: %s", self._invocation.aws_request_id, error)
                await self._exchange.finish_with(error)
                return
            if self._exchange:
                await self._exchange.finish()

    async def _send(self, message: Message) -> None:
        if self._exchange is None:
            self._exchange = await self._connection.enter_async_context(self._invocation.stream())
            await self._exchange.write(_opening(message))
        else:
            await self._exchange.write(message.get("body", b""))


def _opening(start: Message) -> bytes:
    headers = {name.decode(): value.decode("latin-1") for name, value in start.get("headers", [])}
    headers.pop("connection", None)  # the connection is Lambda's
    filler = b""
    if headers.get("content-length") == "0" and start["status"] == 307:
        headers["content-length"], filler = "1", b"\n"  # Lambda can hang on a redirect with no body
    prelude = {"statusCode": start["status"], "headers": headers, "cookies": []}
    return json.dumps(prelude).encode() + _PRELUDE_END + filler
