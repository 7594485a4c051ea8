"""Both entry points under AWS's own Runtime Interface Emulator, which buffers what is streamed."""

import json
import os
import platform
import shutil
import socket
import sys
from contextlib import contextmanager, suppress

import httpx2
import psutil
import pytest

from tests.support.batches import numbered, rows, submit
from tests.support.functions import CAPITAL, KEY
from tests.support.lambda_events import SCHEDULE, function_url, url_event
from tests.support.lambda_service import PRELUDE_END
from tests.support.processes import (
    EMBERLINE,
    ROOT,
    SMOL,
    eventually,
    free_port,
    running,
    tool_environment,
    variables,
)
from tests.support.serving import client_for, joined

pytestmark = pytest.mark.slow


def packages_of(name, *requirements):
    [folder] = tool_environment(name, *requirements).parent.glob("lib/*/site-packages")
    return folder


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def emulated(command, folder, env):
    """Yields a function from an event to the bytes of its reply."""
    name = f"aws-lambda-rie-{'x86_64' if platform.machine() == 'x86_64' else 'arm64'}"
    packages = packages_of("rie", "--no-deps", "aws-sam-cli==1.170.0")
    shutil.copy(packages / "samcli/local/rapid" / name, emulator := folder / name)
    emulator.chmod(0o755)
    port = free_port()
    flags = ["--runtime-interface-emulator-address", f"127.0.0.1:{port}"]
    flags += ["--runtime-api-address", f"127.0.0.1:{free_port()}"]
    url = f"http://127.0.0.1:{port}/2015-03-31/functions/function/invocations"
    with running([emulator, *flags, *command], folder / "emulator.log", env) as process:
        try:
            eventually(lambda: is_listening(port))
            yield lambda event: httpx2.post(url, json=event, timeout=300).content
        finally:
            for child in psutil.Process(process.pid).children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    child.kill()


def check_every_kind_of_event(invoke, http, aws):
    client = client_for("https://function.invalid", api_key=KEY, http_client=http)
    assert "Paris" in client.chat.completions.create(**CAPITAL).choices[0].message.content
    assert "Paris" in joined(list(client.chat.completions.create(stream=True, **CAPITAL)))[0]
    assert json.loads(invoke({}))["errorType"] == "InvalidRequest"
    assert json.loads(invoke(SCHEDULE)) == {}

    batch = submit(client, numbered(2, max_tokens=2))
    while event := aws.receive_event():
        aws.acknowledge(event, json.loads(invoke(event)))
    output = rows(client, client.batches.retrieve(batch.id).output_file_id)
    assert [row["custom_id"] for row in output] == ["id-0", "id-1"]


@pytest.fixture
def env(aws):
    return variables({"model": SMOL, "api_key": KEY} | aws.settings)


def test_the_streaming_runtime(aws, env, tmp_path):
    with emulated([EMBERLINE, "lambda"], tmp_path, env) as invoke:

        def call(request):
            prelude, _, body = invoke(url_event(request)).partition(PRELUDE_END)
            prelude = json.loads(prelude)
            return httpx2.Response(prelude["statusCode"], headers=prelude["headers"], content=body)

        check_every_kind_of_event(invoke, httpx2.Client(transport=httpx2.MockTransport(call)), aws)


def test_the_mangum_handler_under_awslambdaric(aws, env, tmp_path):
    env["PYTHONPATH"] = os.pathsep.join(map(str, [ROOT, packages_of("awslambdaric", "awslambdaric==4.2.3")]))
    command = [sys.executable, "-m", "awslambdaric", "handler.lambda_function.handler"]
    with emulated(command, tmp_path, env) as invoke:
        check_every_kind_of_event(invoke, function_url(lambda event, _: json.loads(invoke(event))), aws)
