"""`emberline lambda` in a process of its own, under a Lambda of its own."""

from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from subprocess import Popen

import psutil

from tests.support.lambda_service import Lambda, lambda_service
from tests.support.processes import EMBERLINE, SMOL, eventually, running, variables
from tests.support.serving import client_for, user

KEY = "the-key"
CAPITAL = {
    "model": SMOL,
    "messages": user("What is the capital of France?"),
    "temperature": 0,
    "max_tokens": 9,
}


@dataclass
class Deployed:
    service: Lambda
    process: Popen
    log: Path
    had_model_at_first_next: bool | None = None
    log_at_first_next: str | None = None

    def client(self, **options):
        return client_for(self.service.url, **{"api_key": KEY} | options)

    def note_first_next(self):
        if self.log_at_first_next is None:
            self.had_model_at_first_next = has_model(self.process)
            self.log_at_first_next = self.log.read_text()

    def run_queue(self, aws, seconds=None):
        """One turn of an event source mapping. False if the queue had nothing."""
        if event := aws.receive_event(most=1):
            aws.acknowledge(event, self.service.submit(event, seconds).result())
        return bool(event)

    def drain(self, aws):
        while self.run_queue(aws):
            pass


@contextmanager
def deployed(folder, command=(EMBERLINE, "lambda"), env=(), **settings):
    with lambda_service() as service:
        runtime = {"AWS_LAMBDA_RUNTIME_API": service.url.removeprefix("http://"), "OMP_NUM_THREADS": "1"}
        env = runtime | variables({"model": SMOL} | settings) | dict(env)
        with running(command, log := folder / "lambda.log", env) as process:
            function = Deployed(service, process, log)
            service.on_next = function.note_first_next
            eventually(lambda: service.free_slots or process.poll() is not None, seconds=300)
            yield function


def has_model(process):
    """Whether it has loaded torch or the C kernels, one of which every model needs."""
    paths = [region.path for region in psutil.Process(process.pid).memory_maps()]
    return any("libtorch" in path or "emberline/model/cpu/" in path for path in paths)


def first_text(stream):
    return next(text for chunk in stream if (text := chunk.choices[0].delta.content))
