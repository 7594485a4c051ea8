"""A server in a process of its own, and what an operator can see of it."""

import json
import socket
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from subprocess import Popen

import httpx2
from prometheus_client.parser import text_string_to_metric_families

from tests.support.processes import SMOL, eventually, free_port, running, variables, wait_for
from tests.support.serving import user
from tests.support.stand_in import COMMAND

CHAT = "/v1/chat/completions"


@dataclass
class Running:
    port: int
    process: Popen
    folder: Path
    http: httpx2.Client

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def chat(self, **fields):
        return self.http.post(CHAT, json={"messages": user("Hi")} | fields)

    def metrics(self):
        return read_metrics(self.http.get("/metrics").text)

    def log(self):
        return (self.folder / "serve.log").read_text()

    def logged(self, **wanted):
        """The first line with these fields, once it is there."""
        lines = lambda: (line for line in json_lines(self.log()) if wanted.items() <= line.items())  # noqa: E731
        return eventually(lambda: next(lines(), None), seconds=60)

    def wait_until_idle(self):
        busy = ("running_sequences", "waiting_sequences", "kv_blocks_used")
        eventually(lambda: not any(map(self.metrics().__getitem__, busy)))

    @contextmanager
    def while_there_is(self, name):
        (self.folder / name).touch()
        try:
            yield
        finally:
            (self.folder / name).unlink()

    def connect(self):
        """With little room for a reply, so that one that is not read soon backs up."""
        connection = socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
        connection.settimeout(120)
        connection.connect(("127.0.0.1", self.port))
        return connection


@contextmanager
def stand_in_server(folder, until="ready", **settings):
    url = f"http://127.0.0.1:{(port := free_port())}"
    env = variables({"model": SMOL, "port": port, "model_aliases": "*"} | settings)
    key = settings.get("api_key", "").partition(",")[0]
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    with (
        running([*COMMAND, "serve"], folder / "serve.log", env) as process,
        httpx2.Client(base_url=url, headers=headers, timeout=120) as http,
    ):
        wait_for(f"{url}/{until}", process)
        yield Running(port, process, folder, http)


def request_head(path, length, kind="application/json"):
    lines = [f"POST {path} HTTP/1.1", "Host: localhost", f"Content-Type: {kind}", f"Content-Length: {length}"]
    return "\r\n".join([*lines, "", ""]).encode()


def raw_chat(**fields):
    body = json.dumps({"messages": user("Hi")} | fields).encode()
    return request_head(CHAT, len(body)) + body


def json_lines(text):
    return [json.loads(line) for line in text.split("\n")[:-1] if line.startswith("{")]


def read_metrics(text):
    """Keyed by name, or by name and label values."""
    samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    return {
        (name, *each.labels.values()) if each.labels else name: each.value
        for each in samples
        for name in [each.name.removeprefix("emberline_")]
    }
