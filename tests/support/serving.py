"""The real server on loopback, in a thread, around any backend."""

import threading
from contextlib import contextmanager

import openai

from batch.storage import Storage
from emberline.service import Service
from emberline.settings import Settings
from handler.http.server import Server, listen
from tests.support.processes import SMOL, eventually


def settings_for(**settings):
    return Settings(**{"model": SMOL, "port": 0} | settings)


@contextmanager
def serving(settings, backend, *, with_worker=True):
    server = Server(Service(settings, backend), Storage.open(settings), with_worker=with_worker)
    with listen(settings) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            eventually(lambda: server.started)
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join(60)
    assert not thread.is_alive()


def client_for(url, **options):
    options = {"api_key": "unused", "max_retries": 0, "timeout": 120} | options
    return openai.OpenAI(base_url=f"{url}/v1", _strict_response_validation=True, **options)


def user(text):
    return [{"role": "user", "content": text}]


def joined(chunks, index=0):
    """The text and the finish reason of one choice of a stream."""
    choices = [choice for chunk in chunks for choice in chunk.choices if choice.index == index]
    return "".join(choice.delta.content or "" for choice in choices), choices[-1].finish_reason


def error_of(response, status):
    assert response.status_code == status
    assert response.json()["error"].keys() == {"message", "type", "param", "code"}
    return response.json()["error"]
