"""Restores a store of tests/fixtures/store-v1, and runs commands on it."""

import csv
import hashlib
import json
import os
import re
import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.support.http_server import http_server
from tests.support.processes import EMBERLINE, ROOT, free_port, running, variables, wait_for
from tests.support.serving import client_for
from tests.support.upstream import Exchange, Upstream

MODEL = "acme/echo"
RECORDED_AT, RECORDED_UPSTREAM = 1798255602, "http://127.0.0.1:43065"
HOUR = 3600

# The records hold dates of expiry and retention, so commands run with the clock set to the store's time.
WITH_CLOCK = """
import runpy, sys, time
real, shift = time.time, int(sys.argv[1]) - time.time()
time.time = lambda: real() + shift
sys.argv = sys.argv[2:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@dataclass
class Placement:
    """A folder with a recorded store in it, and an upstream that echoes."""

    folder: Path
    upstream: Upstream
    age: int = HOUR  # every lease has run out, and no batch has expired

    @property
    def store(self):
        return self.folder / ".emberline"

    @property
    def asked(self):
        return sorted(seen.text for seen in self.upstream.seen)

    def command(self, *arguments):
        clock = [sys.executable, "-c", WITH_CLOCK, str(RECORDED_AT + self.age)]
        return [*clock, EMBERLINE, *arguments]

    @property
    def env(self):
        return os.environ | variables({"model": MODEL, "upstream_url": self.upstream.url})

    def batch(self, *arguments):
        command = self.command("batch", *arguments)
        return subprocess.run(
            command, cwd=self.folder, env=self.env, capture_output=True, text=True, timeout=120
        )

    @contextmanager
    def serving(self, *flags):
        url = f"http://127.0.0.1:{(port := free_port())}"
        command = self.command("serve", "--port", str(port), *flags)
        with running(command, self.folder / "serve.log", self.env) as process:
            wait_for(f"{url}/ready", process)
            yield client_for(url)

    def queue(self, statement, *values):
        with closing(sqlite3.connect(self.store / "queues/jobs.db", timeout=30)) as db, db:
            return db.execute(statement, values).fetchall()

    def send(self, message):
        self.queue("INSERT INTO messages (body, visible_at) VALUES (?, 0)", json.dumps(message))

    def output(self):
        with (self.folder / "out.csv").open(encoding="utf-8-sig", newline="") as stream:
            return list(csv.DictReader(stream))


@contextmanager
def restored(name, folder):
    upstream = Upstream()
    with http_server(Exchange, upstream) as upstream.url:
        site = Placement(folder, upstream)
        unpack(ROOT / f"tests/fixtures/store-v1/{name}.txt", site.store)
        for bookmark in list(site.store.glob("runs/*")):
            move_to_upstream(bookmark, site.store, upstream.url)
        yield site


def unpack(archive, store):
    _, *fields = re.split(r"^==> (\S+) (\d+)\n", archive.read_text(), flags=re.MULTILINE)
    for key, mtime, text in zip(fields[::3], fields[1::3], fields[2::3], strict=True):
        (path := store / key).parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".db":
            with closing(sqlite3.connect(path)) as db:
                db.executescript(text)
        else:
            path.write_text(text.removesuffix("\n"))
            os.utime(path, ns=(int(mtime), int(mtime)))


def move_to_upstream(bookmark, store, url):
    """A run's key is a hash that covers its upstream's port. Give it the key for our upstream."""
    requests = (store / "contents" / json.loads(bookmark.read_text())["file_id"]).read_bytes()

    def key(upstream_url):
        settings = json.dumps({"model": MODEL, "upstream_url": upstream_url}, separators=(",", ":"))
        return hashlib.sha256(ascii((hashlib.sha256(requests).hexdigest(), settings)).encode()).hexdigest()

    assert bookmark.name == key(RECORDED_UPSTREAM)
    bookmark.rename(bookmark.with_name(key(url)))


def named(client):
    return {batch.metadata["name"]: batch for batch in client.batches.list() if batch.metadata}


def counts(batch):
    return batch.status, batch.request_counts.completed, batch.request_counts.failed
