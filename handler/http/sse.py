"""How each API puts a stream on the wire. Each has a frame for failure, since a mere end raises nothing."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass

from fastapi import Response
from fastapi.responses import StreamingResponse
from sse_starlette import EventSourceResponse

from emberline.protocol.base import Json
from emberline.protocol.errors import ApiError


class _EventStream(EventSourceResponse):
    @staticmethod
    async def _listen_for_exit_signal() -> None:
        # The original cuts streams short at shutdown, which clients take for a finished reply, and it
        # leaves a task polling for ever, which keeps a Lambda environment from being idle.
        await asyncio.Event().wait()


@dataclass(frozen=True)
class StreamFormat:
    frame: Callable[[Json], bytes]
    failure: Callable[[ApiError, int], Json]  # the number is that of the frames before it
    response: Callable[[AsyncIterator[bytes], Mapping[str, str]], Response]
    end: bytes = b""


def _line(value: Json) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode() + b"\n"


def _event_stream(frames: AsyncIterator[bytes], headers: Mapping[str, str]) -> Response:
    return _EventStream(frames, headers=headers, sep="\n")


def _error_event(error: ApiError, number: int) -> Json:
    """The API's own fields, and the envelope, which is what makes the SDKs raise."""
    return {**error.envelope()["error"], "type": "error", "sequence_number": number, **error.envelope()}


CHUNKS = StreamFormat(
    frame=lambda chunk: b"data: %b\n" % _line(chunk),
    failure=lambda error, _: error.envelope(),
    response=_event_stream,
    end=b"data: [DONE]\n\n",
)
EVENTS = StreamFormat(
    frame=lambda event: b"event: %b\ndata: %b\n" % (event["type"].encode(), _line(event)),
    failure=_error_event,
    response=_event_stream,
)
LINES = StreamFormat(
    frame=_line,
    failure=lambda error, _: {"code": error.status, "message": error.message, "data": [], **error.envelope()},
    response=lambda frames, headers: StreamingResponse(frames, 200, headers, "application/x-ndjson"),
)
