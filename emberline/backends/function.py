"""Another Lambda function as a backend: HTTP, carried by InvokeWithResponseStream."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import httpx2
from botocore.exceptions import BotoCoreError, ClientError
from urllib3.exceptions import HTTPError

from emberline import aws
from emberline.backends.relay import RelayBackend
from emberline.protocol.errors import Unavailable
from emberline.settings import Settings

T = TypeVar("T")

_PRELUDE_END = bytes(8)
_LONGEST_CALL_SECONDS = 910
_NOT_AWAKE = ("TooManyRequestsException", "ResourceNotReadyException", "ResourceConflictException")


def function_backend(settings: Settings, function: str) -> RelayBackend:
    http = httpx2.AsyncClient(
        base_url="https://function/v1", transport=_Invoker(function, settings.max_running)
    )
    return RelayBackend(settings, http, "The GPU function")


class _Invoker(httpx2.AsyncBaseTransport):
    def __init__(self, function: str, most_calls: int) -> None:
        self._function = function
        self._threads = ThreadPoolExecutor(most_calls, thread_name_prefix="invoke")
        # boto3's own time-out and retries would run a long generation again.
        self._lambda = aws.client(
            "lambda", read_timeout=_LONGEST_CALL_SECONDS, retries={"total_max_attempts": 1}
        )

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        event = _url_event(request.url.path, (await request.aread()).decode())
        payload = _payload(await self._in_thread(lambda: self._invoke(event)))
        prelude, first = await self._in_thread(lambda: _split_prelude(payload))

        async def body() -> AsyncIterator[bytes]:
            yield first
            while piece := await self._in_thread(lambda: next(payload, None)):
                yield piece

        return httpx2.Response(prelude["statusCode"], headers=prelude.get("headers"), content=body())

    def _invoke(self, event: dict[str, Any]) -> Any:
        with aws.aws_call("The GPU function"):
            try:
                return self._lambda.invoke_with_response_stream(
                    FunctionName=self._function, Payload=json.dumps(event)
                )
            except ClientError as error:
                if aws.error_code(error) in _NOT_AWAKE:
                    raise httpx2.ConnectError(
                        "it is waking up or has no room, which can take minutes."
                    ) from error
                raise

    async def _in_thread(self, call: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, call)


def _url_event(path: str, body: str) -> dict[str, Any]:
    return {
        "version": "2.0",
        "rawPath": path,
        "headers": {"content-type": "application/json"},
        "requestContext": {"http": {"method": "POST", "path": path, "sourceIp": "127.0.0.1"}},
        "body": body,
    }


def _payload(reply: Any) -> Iterator[bytes]:
    try:
        for event in reply["EventStream"]:
            if piece := event.get("PayloadChunk", {}).get("Payload"):
                yield piece
            elif code := (end := event.get("InvokeComplete", {})).get("ErrorCode"):
                raise httpx2.ReadError(f"{code}: {end.get('ErrorDetails')}")
    except (BotoCoreError, ClientError, HTTPError) as error:
        raise httpx2.ReadError(str(error)) from error
    finally:
        reply["EventStream"].close()


def _split_prelude(payload: Iterator[bytes]) -> tuple[dict[str, Any], bytes]:
    received = b""
    for piece in payload:
        prelude, found, first = (received := received + piece).partition(_PRELUDE_END)
        if found:
            return json.loads(prelude), first
    raise Unavailable(f"The GPU function sent no HTTP reply: {received[:300]!r}", code="upstream_error")
