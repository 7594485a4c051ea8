"""Lambda's three faces on one loopback port: the Runtime API, a function URL and InvokeWithResponseStream."""

import base64
import itertools
import json
import queue
import struct
import threading
import time
import uuid
import zlib
from contextlib import contextmanager

import httpx2

from tests.support.http_server import Handler, http_server
from tests.support.lambda_events import url_event

PRELUDE_END = bytes(8)


class Call:
    def __init__(self, event, seconds):
        self.id, self.invocation_id = str(uuid.uuid4()), str(uuid.uuid4())
        self.event, self.seconds = event, seconds
        self.deadline = self.ended_at = None
        self.headers = {}  # of the runtime's reply
        self.error = None
        self.abandoned = False  # set it to make Lambda hang up on the runtime
        self.arrivals = queue.SimpleQueue()

    def pieces(self):
        return iter(lambda: self.arrivals.get(timeout=300), None)

    def result(self):
        return json.loads(b"".join(self.pieces()) or "null")


class Lambda:
    def __init__(self):
        self.url = None
        self.calls = {}
        self.pending = queue.SimpleQueue()
        self.free_slots = set()
        self.on_next = lambda: None
        self.init_error = None
        self.reset()

    def reset(self):
        self.seconds = 900
        self.refusals = iter(())  # (status, error type) for the next invocations
        self.invocations = 0

    def asleep(self):
        self.refusals = itertools.repeat((429, "TooManyRequestsException"))

    def submit(self, event, seconds=None):
        call = Call(event, seconds or self.seconds)
        self.calls[call.id] = call
        self.pending.put(call)
        return call

    @property
    def last_call(self):
        return [*self.calls.values()][-1]


class _Faces(Handler):
    def answer(self):
        service = self.server.state
        match self.path.split("/")[1:]:
            case ["2018-06-01", "runtime", "invocation", "next"]:
                self._next(service)
            case ["2018-06-01", "runtime", "invocation", call_id, action]:
                self._take_reply(service.calls[call_id], action)
            case ["2018-06-01", "runtime", "init", "error"]:
                service.init_error = json.loads(self.body())
                self.reply(202, {})
            case ["2021-11-15", "functions", _, "response-streaming-invocations"]:
                self._invoke(service)
            case _:
                self._function_url(service)

    def _next(self, service):
        service.on_next()
        service.free_slots.add(slot := threading.current_thread())
        call = service.pending.get()
        service.free_slots.remove(slot)
        call.deadline = time.time() + call.seconds
        headers = {
            "Lambda-Runtime-Aws-Request-Id": call.id,
            "Lambda-Runtime-Invocation-Id": call.invocation_id,
            "Lambda-Runtime-Deadline-Ms": int(call.deadline * 1000),
            "Lambda-Runtime-Invoked-Function-Arn": "arn:aws:lambda:us-east-1:000000000000:function:test",
        }
        self.reply(200, json.dumps(call.event).encode(), headers)

    def _take_reply(self, call, action):
        call.headers = self.headers
        try:
            if action == "error":
                call.error = json.loads(self.body())
            elif "Content-Length" in self.headers:
                call.arrivals.put(self.body())
            else:
                self._take_stream(call)
            self.reply(202, {})
        except ConnectionError:
            call.error = {"errorType": "Runtime.ExitError", "errorMessage": "The stream was cut."}
            raise
        finally:
            call.ended_at = time.time()
            call.arrivals.put(None)

    def _take_stream(self, call):
        while (size := self.rfile.readline()) != b"0\r\n":
            if not size or call.abandoned:
                raise ConnectionAbortedError
            call.arrivals.put(self.rfile.read(int(size, 16) + 2)[:-2])
        lines = iter(self.rfile.readline, b"\r\n")
        if trailers := dict(line.decode().strip().split(": ") for line in lines):
            assert set(trailers) == set(self.headers["Trailer"].split(", "))
            call.error = json.loads(base64.b64decode(trailers["Lambda-Runtime-Function-Error-Body"]))

    def _function_url(self, service):
        request = httpx2.Request(
            self.command, service.url + self.path, headers=self.headers.items(), content=self.body()
        )
        call = service.submit(url_event(request))
        pieces, received = call.pieces(), b""
        while PRELUDE_END not in received and (piece := next(pieces, None)):
            received += piece
        if call.headers.get("Lambda-Runtime-Function-Response-Mode") != "streaming":
            return self.reply(502, call.error)
        assert call.headers["Content-Type"] == "application/vnd.awslambda.http-integration-response"
        prelude, _, first = received.partition(PRELUDE_END)
        prelude = json.loads(prelude)
        return self.stream(prelude["statusCode"], itertools.chain([first], pieces), prelude["headers"])

    def _invoke(self, service):
        event = json.loads(self.body())
        service.invocations += 1
        if refusal := next(service.refusals, None):
            return self.reply(refusal[0], {"message": "Refused."}, {"x-amzn-ErrorType": refusal[1]})
        headers = {"Content-Type": "application/vnd.amazon.eventstream"}
        return self.stream(200, _event_stream(service.submit(event)), headers)


def _event_stream(call):
    for piece in call.pieces():
        # Lambda promises no boundaries: this cut falls inside the prelude's NULs, and inside each frame.
        yield from (_message("PayloadChunk", part) for part in (piece[:-3], piece[-3:]))
    end = call.error and {"ErrorCode": call.error["errorType"], "ErrorDetails": call.error["errorMessage"]}
    yield _message("InvokeComplete", json.dumps(end or {}).encode())


def _message(kind, payload):
    fields = {b":message-type": b"event", b":event-type": kind.encode()}
    headers = b"".join(
        struct.pack(f">B{len(name)}sBH", len(name), name, 7, len(value)) + value
        for name, value in fields.items()
    )

    def checked(data):
        return data + struct.pack(">I", zlib.crc32(data))

    return checked(
        checked(struct.pack(">II", 16 + len(headers) + len(payload), len(headers))) + headers + payload
    )


@contextmanager
def lambda_service():
    service = Lambda()
    with http_server(_Faces, service) as service.url:
        yield service
