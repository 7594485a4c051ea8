"""An OpenAI-compatible server that does what a test tells it to."""

import json
import select
import threading
import time
from dataclasses import dataclass
from typing import Any

from tests.support.http_server import Handler

HEAD = {"id": "chatcmpl-1", "created": 1, "model": "theirs"}
DONE = b"data: [DONE]\n\n"


def frame(text, finish_reason=None):
    choice = {"index": 0, "delta": {"content": text}, "finish_reason": finish_reason}
    chunk = HEAD | {"object": "chat.completion.chunk", "choices": [choice]}
    return f"data: {json.dumps(chunk, ensure_ascii=False)}\r\n\r\n".encode()


@dataclass
class Seen:
    path: str
    headers: Any
    body: dict
    at: float

    @property
    def text(self):
        return self.body["messages"][-1]["content"]


class Upstream:
    """Each request takes the next of `script`, or else `otherwise`: functions of the exchange."""

    def __init__(self):
        self.url = None
        self.seen, self.script = [], []
        self.otherwise = Exchange.echo
        self.gate, self.hung_up = threading.Event(), threading.Event()


class Exchange(Handler):
    def answer(self):
        upstream = self.server.state
        self.seen = Seen(self.path, self.headers, json.loads(self.body()), time.time())
        upstream.seen.append(self.seen)
        (upstream.script.pop(0) if upstream.script else upstream.otherwise)(self)

    def echo(self):
        message = {"role": "assistant", "content": self.seen.text}
        choice = {"index": 0, "message": message, "finish_reason": "stop"}
        usage = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
        self.reply(200, HEAD | {"object": "chat.completion", "choices": [choice], "usage": usage})

    def echo_at_the_gate(self):
        self.server.state.gate.wait(120)
        self.echo()

    def events(self, pieces):
        self.stream(200, pieces, {"Content-Type": "text/event-stream"})

    def go_on_until_hung_up(self):
        def pieces():
            yield frame("Hi")
            if select.select([self.connection], [], [], 120)[0]:
                self.server.state.hung_up.set()

        self.events(pieces())


def refusal(status, body=None, headers=()):
    return lambda exchange: exchange.reply(status, body or {"error": {"message": "Not now."}}, headers)
