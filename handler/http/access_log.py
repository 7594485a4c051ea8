"""Middleware that gives each call a request id, logs one line for it, and counts it in the metrics."""

import logging
import re
import time
import uuid
from collections.abc import Callable

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from batch.storage import ids
from emberline import logs
from emberline.metrics import arrival, metrics
from handler.http.errors import CALLER_LEFT, as_api_error, error_response

log = logging.getLogger(__name__)

_PROBES = frozenset({"/health", "/ready", "/metrics"})
_POLLS = frozenset({"/v1/batches", "/v1/batches/{batch_id}"})
_PLAIN_ID = re.compile(r"[A-Za-z0-9._:=-]{1,128}")


class AccessLog:
    """Also turns an unexpected exception into a 500, so that the reply has an id to look for in the log."""

    def __init__(self, app: ASGIApp, after_call: Callable[[], None]) -> None:
        self._app = app
        self._after_call = after_call

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request_id, status, arrived = _request_id(scope), None, time.monotonic()

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message.get("headers", []), (b"x-request-id", request_id.encode())]
            await send(message)

        arrival.set(arrived)
        with logs.fields(request_id=request_id):
            try:
                await self._app(scope, receive, send_with_id)
            except Exception as error:
                log.exception("A call failed")
                if status:
                    raise  # the status is already sent, so only a broken connection can signal the failure
                await error_response(as_api_error(error))(scope, receive, send_with_id)
            finally:
                _record(scope, status or CALLER_LEFT, time.monotonic() - arrived)
                self._after_call()


def _request_id(scope: Scope) -> str:
    """Reuses a proxy's or Lambda's request id if there is one, so that their logs can be joined with ours."""
    if _PLAIN_ID.fullmatch(given := Headers(scope=scope).get("x-request-id", "")):
        return given
    return getattr(scope.get("aws.context"), "aws_request_id", None) or f"req_{uuid.uuid4().hex}"


def _record(scope: Scope, status: int, seconds: float) -> None:
    route = getattr(scope.get("route"), "path", "other")  # the route template, so that labels stay few
    if route in _PROBES:
        return
    metrics().requests.labels(route, str(status)).inc()
    metrics().request_seconds.observe(seconds)
    if ids.is_id(ids.BATCH, batch_id := scope.get("path_params", {}).get("batch_id", "")):
        logs.note(batch_id=batch_id)
    logs.note(status=status, seconds=round(seconds, 3))
    is_poll = status == 200 and scope["method"] == "GET" and route in _POLLS
    level = logging.ERROR if status >= 500 else logging.DEBUG if is_poll else logging.INFO
    log.log(level, "%s %.200s", scope["method"], scope["path"])
