"""Limits on a request body's size, read time and JSON complexity, applied before anything parses it."""

import asyncio
import json
import re
from array import array
from itertools import accumulate, islice
from tempfile import SpooledTemporaryFile

from starlette.datastructures import Headers
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from batch.storage.files import MAX_FILE_BYTES
from batch.tables.rows import MAX_DEPTH
from emberline.protocol.errors import InvalidRequest, RequestTimeout, TooLarge
from emberline.settings import Settings
from handler.http.errors import body_too_large, error_response

MAX_VALUES = 500_000  # once parsed, a JSON value can take a hundred times its size in the body
MAX_FORM_BYTES = MAX_FILE_BYTES + 2**20

_SPOOL_BYTES = 2**20
_TAKES_FILES = re.compile(r"/v1/files|/v1/uploads/[^/]+/parts")
_MOST_SEARCHED = 100_000
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # as signed bytes, +1 opens a level and -1 closes it


class BodyLimits:
    """Limits a body's size with FastAPI's own counter, and adds a read time-out and checks on JSON.

    A body is read only when the route asks for it. A file streams through to the disk, and any other body
    is read whole and then checked.
    """

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._settings = settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Only POST routes take a body. A streamed reply to a GET calls `receive` too, but only to
        # watch for a disconnect, and it drops whatever else arrives.
        if scope["type"] != "http" or scope["method"] != "POST":
            await self._app(scope, receive, send)
            return
        headers = Headers(scope=scope)
        is_form = headers.get("content-type", "").lower().startswith("multipart/form-data")
        is_file = is_form and _TAKES_FILES.fullmatch(scope["path"])
        limit = MAX_FORM_BYTES if is_file else self._settings.max_body_mb * 2**20
        # FastAPI would refuse a declared length in plain text, and only after a route with no body had run.
        if (declared := headers.get("content-length", "")).isdecimal() and int(declared) > limit:
            await error_response(body_too_large(limit))(scope, receive, send)
            return

        async def call_app(scope: Scope, counted: Receive, send: Send) -> None:
            body = _Body(counted, self._settings.stall_seconds)
            await self._app(scope, body.receive_piece if is_file else body.receive_whole, send)

        await RequestBodyLimitMiddleware(call_app, limit)(scope, receive, send)


class _Body:
    def __init__(self, receive: Receive, timeout: int) -> None:
        self._receive, self._timeout = receive, timeout
        self._has_more = True

    async def receive_whole(self) -> Message:
        message = await self.receive_piece()
        if self._has_more:
            # Spool a large body to disk, so that clients that never finish sending cannot fill the memory.
            with SpooledTemporaryFile(_SPOOL_BYTES) as spool:
                spool.write(message.get("body", b""))
                while self._has_more:
                    message = await self.receive_piece()
                    spool.write(message.get("body", b""))
                if message["type"] == "http.request":
                    spool.seek(0)
                    message = {"type": "http.request", "body": spool.read()}
        _check_json(message.get("body", b""))
        return message

    async def receive_piece(self) -> Message:
        if not self._has_more:
            return await self._receive()  # only a disconnect can follow the body, so there is no time-out
        try:
            async with asyncio.timeout(self._timeout):
                message = await self._receive()
        except TimeoutError:
            raise RequestTimeout(
                f"No more of the body came for {self._timeout} s. Send the request again.",
                code="body_stalled",
            ) from None
        self._has_more = message.get("more_body", False)
        return message


def _check_json(body: bytes) -> None:
    """Checks encoding, depth and value count. A Python loop over the bytes would block every other call."""
    if not json.detect_encoding(body).startswith("utf-8"):
        raise InvalidRequest("The body cannot be parsed: send it as UTF-8.", code="invalid_json")
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = unescaped.translate(None, _NOT_STRUCTURE)
    if marks.count(b'"') > 4 * MAX_VALUES:  # a key and a string value have four quotes between them
        raise _too_many_values()
    structure = b"".join(marks.split(b'"')[::2])
    steps = structure.translate(_STEPS, b",")
    if max(accumulate(array("b", steps[: 2 * MAX_VALUES])), default=0) > MAX_DEPTH:
        raise _too_deep(unescaped)
    if structure.count(b",") + steps.count(1) > MAX_VALUES:
        raise _too_many_values()


def _too_deep(unescaped: bytes) -> InvalidRequest:
    """The error names the top-level field that is nested too deeply, if a bounded search finds it."""
    depth, field = 0, ""
    for match in islice(re.finditer(rb'"([^"]*)"|([\[{])|[\]}]', unescaped), _MOST_SEARCHED):
        if match[1] is None:
            depth += 1 if match[2] else -1
        elif depth == 1:
            field = match[1][:64].decode(errors="replace")
        if depth > MAX_DEPTH:
            break
    param = field if field and depth > MAX_DEPTH else None
    place = f", in '{param}'" if param else ""
    message = f"The body cannot be parsed: it is nested more than {MAX_DEPTH} levels deep{place}."
    return InvalidRequest(message, param=param, code="nested_too_deep")


def _too_many_values() -> TooLarge:
    message = f"The body holds more than {MAX_VALUES:,} JSON values. Split it into smaller requests."
    return TooLarge(message, code="request_too_large")
