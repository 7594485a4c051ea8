import functools

import pytest
from botocore.loaders import create_loader

from tests.infra.cloud import Cloud, model_of

_shared_loader = functools.cache(create_loader)  # or each client would parse its service's model again


@pytest.fixture
def cloud(emulator, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("AWS_ENDPOINT_URL", emulator)
    monkeypatch.setattr("infra.stacks._POLL_SECONDS", 0.05)
    monkeypatch.setattr("botocore.session.create_loader", _shared_loader)
    return Cloud(tmp_path, monkeypatch, capsys)


@pytest.fixture
def small_model(tmp_path):
    return model_of(tmp_path / "small", 1e-6)
