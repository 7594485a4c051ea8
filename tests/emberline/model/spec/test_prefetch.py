import os
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

from emberline.model.spec import prefetch
from emberline.settings import Settings
from tests.support.architectures import PACKED
from tests.support.http_server import Handler, http_server
from tests.support.models import save_tiny
from tests.support.processes import emberline, eventually, serve_process


@pytest.fixture
def read_by(tmp_path, monkeypatch):
    """Returns how many bytes a prefetch with these settings reads of a model of 2,500."""
    sent, sendfile = [], os.sendfile
    monkeypatch.setattr(os, "sendfile", lambda *given: sent.append(sendfile(*given)) or sent[-1])
    monkeypatch.setattr(prefetch, "_PIECE_BYTES", 1000)
    for name, size in {"model-1.safetensors": 2000, "model-2.safetensors": 500, "other.bin": 9}.items():
        (tmp_path / name).write_bytes(bytes(size))

    def run(**settings):
        prefetch.prefetch(Settings(**{"model": str(tmp_path)} | settings))
        for thread in threading.enumerate():
            if thread.name == "prefetch":
                thread.join()
        return sum(sent)

    return run


def test_the_weights_in_a_folder_are_read_whole(read_by):
    assert read_by() == 2500
    assert read_by() == 2500  # and only once


def test_nothing_is_read_for_a_relay_or_a_missing_folder_or_into_too_little_memory(read_by, monkeypatch):
    assert read_by(gpu_function="other") == read_by(model="./missing") == 0
    monkeypatch.setattr(prefetch, "free_host_bytes", lambda: 2400)
    assert read_by() == 0


class SlowS3(Handler):
    """Holds the weights back until they are released, and then refuses a secret."""

    def answer(self):
        state = self.server.state
        if self.command == "POST":
            state.is_held.wait()
            self.reply(400, {"__type": "ResourceNotFoundException"})
        elif "list-type" in self.path:
            sizes = {each.name: each.stat().st_size for each in state.folder.iterdir()}
            entry = f"<Contents><Key>m/{{}}</Key><Size>{{}}</Size><ETag>{state.folder}</ETag></Contents>"
            self.reply(200, f"<List>{''.join(map(entry.format, sizes, sizes.values()))}</List>".encode())
        else:
            self.send_file(state.folder / self.path.rpartition("/")[2], state)

    do_HEAD = Handler.do_GET

    def send_file(self, path, state):
        data, last = path.read_bytes(), self.headers.get("Range", "").partition("-")[2]
        if path.suffix == ".safetensors" and not last:
            state.is_held.set()
            eventually(state.is_released)
        self.reply(200, data[: int(last) + 1] if last else data)


@contextmanager
def slow_s3(folder, monkeypatch, is_released):
    state = SimpleNamespace(folder=Path(folder), is_held=threading.Event(), is_released=is_released)
    with http_server(SlowS3, state) as url:
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        monkeypatch.setenv("TMPDIR", str(state.folder.parent))
        yield "s3://models/m"


def test_a_start_that_fails_does_not_wait_for_the_download(tmp_path, monkeypatch):
    (folder := tmp_path / "model").mkdir()
    for name in ("config.json", "model.safetensors"):
        (folder / name).write_text("{}")
    ended = threading.Event()
    with slow_s3(folder, monkeypatch, ended.is_set) as model:
        result = emberline("serve", cwd=tmp_path, timeout=60, model=model, port=0, api_key_secret="absent")
        ended.set()
    assert (result.returncode, "API_KEY_SECRET cannot be used" in result.stderr) == (1, True)


@pytest.mark.slow
def test_transformers_is_imported_during_the_download_of_a_model_that_needs_it(tmp_path, monkeypatch):
    def is_imported():
        return "emberline.model.transformers.hooked" in (tmp_path / "serve.log").read_text()

    folder = save_tiny(tmp_path / "model", "gemma2", **PACKED["gemma2"])
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    with slow_s3(folder, monkeypatch, is_imported) as model, serve_process(tmp_path, model=model):
        assert "Traceback" not in (tmp_path / "serve.log").read_text()


@pytest.mark.parametrize(
    ("variables", "may_download"), [({}, False), ({"AWS_LAMBDA_MAX_CONCURRENCY": "4"}, True)]
)
def test_the_lambda_runtime_starts_on_the_files_before_it_imports_the_app(variables, may_download):
    script = """
import sys
from handler import cli
cli.prefetch = lambda settings, may_download: sys.exit(print(may_download, "fastapi" in sys.modules))
cli.app(["lambda"])
"""
    said = subprocess.check_output([sys.executable, "-c", script], env=os.environ | variables, text=True)
    assert said.split() == [str(may_download), "False"]
