"""A client for the Lambda Runtime API. It uses h11, because the usual HTTP clients cannot send trailers."""

import asyncio
import base64
import json
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import h11

Headers = Mapping[str, str]

_ERROR_TYPE, _ERROR_BODY = "Lambda-Runtime-Function-Error-Type", "Lambda-Runtime-Function-Error-Body"
_NONE: Headers = MappingProxyType({})
_INVOCATION_ID = "lambda-runtime-invocation-id"
_STREAMING = {
    "Lambda-Runtime-Function-Response-Mode": "streaming",
    "Content-Type": "application/vnd.awslambda.http-integration-response",
    "Transfer-Encoding": "chunked",
    "Trailer": f"{_ERROR_TYPE}, {_ERROR_BODY}",
}


class Exchange:
    """One HTTP request and its response, on their own connection."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._http = h11.Connection(h11.CLIENT)

    async def send(self, event: h11.Request | h11.Data | h11.EndOfMessage) -> None:
        self._writer.write(self._http.send(event) or b"")
        await self._writer.drain()

    async def write(self, data: bytes) -> None:
        if data:
            await self.send(h11.Data(data))

    async def finish(self, trailers: Headers = _NONE) -> tuple[Headers, bytes]:
        await self.send(h11.EndOfMessage(headers=list(trailers.items())))
        status, headers, body = 0, {}, bytearray()
        while not isinstance(event := self._http.next_event(), h11.EndOfMessage):
            if event is h11.NEED_DATA:
                self._http.receive_data(await self._reader.read(2**16))
            elif isinstance(event, h11.Response):
                status, headers = event.status_code, {k.decode(): v.decode() for k, v in event.headers}
            elif isinstance(event, h11.Data):
                body += event.data
        if status >= 300:
            raise ConnectionError(f"The Runtime API answered {status}: {body[:300].decode(errors='replace')}")
        return headers, bytes(body)

    async def finish_with(self, error: BaseException) -> None:
        body = base64.b64encode(json.dumps(_describe(error)).encode()).decode()
        await self.finish({_ERROR_TYPE: _error_type(error), _ERROR_BODY: body})


class RuntimeApi:
    def __init__(self, address: str) -> None:
        self._address = address

    async def next(self) -> "Invocation":
        """Waits for the next invocation, with no time-out and without using CPU."""
        async with self.request("GET", "invocation/next", {}) as exchange:
            return Invocation(self, *await exchange.finish())

    async def post(self, path: str, value: Any, headers: Headers = _NONE) -> None:
        body = json.dumps(value).encode()
        framing = {"Content-Type": "application/json", "Content-Length": str(len(body))}
        async with self.request("POST", path, {**headers, **framing}) as exchange:
            await exchange.write(body)
            await exchange.finish()

    async def post_error(self, path: str, error: BaseException, headers: Headers = _NONE) -> None:
        await self.post(path, _describe(error), {**headers, _ERROR_TYPE: _error_type(error)})

    @asynccontextmanager
    async def request(self, method: str, path: str, headers: Headers) -> AsyncIterator[Exchange]:
        host, _, port = self._address.rpartition(":")
        reader, writer = await asyncio.open_connection(host.strip("[]"), int(port))
        try:
            exchange = Exchange(reader, writer)
            fields = [("Host", self._address), ("User-Agent", "emberline"), *headers.items()]
            await exchange.send(
                h11.Request(method=method, target=f"/2018-06-01/runtime/{path}", headers=fields)
            )
            yield exchange
        finally:
            writer.close()


@dataclass(frozen=True)
class Invocation:
    """One Lambda invocation. It also serves as the Lambda context object."""

    api: RuntimeApi
    headers: Headers
    payload: bytes

    @property
    def aws_request_id(self) -> str:
        return self.headers["lambda-runtime-aws-request-id"]

    def get_remaining_time_in_millis(self) -> int:
        return int(self.headers["lambda-runtime-deadline-ms"]) - int(time.time() * 1000)

    async def respond(self, value: Any) -> None:
        await self.api.post(self._path("response"), value, self._echo)

    async def fail(self, error: BaseException) -> None:
        await self.api.post_error(self._path("error"), error, self._echo)

    def stream(self) -> AbstractAsyncContextManager[Exchange]:
        return self.api.request("POST", self._path("response"), _STREAMING | self._echo)

    def _path(self, action: str) -> str:
        return f"invocation/{self.aws_request_id}/{action}"

    @property
    def _echo(self) -> dict[str, str]:
        return {name: value for name, value in self.headers.items() if name == _INVOCATION_ID}


def _error_type(error: BaseException) -> str:
    return f"Function.{type(error).__name__}"


def _describe(error: BaseException) -> dict[str, str]:
    return {"errorType": type(error).__name__, "errorMessage": str(error)[:1000]}
