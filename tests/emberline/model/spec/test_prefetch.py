import os
import threading

import pytest

from emberline.model.spec import prefetch
from emberline.settings import Settings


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


def test_nothing_is_read_for_a_relay_or_a_missing_folder_or_into_too_little_memory(read_by, monkeypatch):
    assert read_by(gpu_function="other") == read_by(model="./missing") == 0
    monkeypatch.setattr(prefetch, "free_host_bytes", lambda: 2400)
    assert read_by() == 0
