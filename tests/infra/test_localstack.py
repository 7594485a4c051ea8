"""What the compose file brings up, with its own script and settings: LocalStack, a handler and a worker."""

import json
import os
import subprocess
import uuid
from contextlib import contextmanager

import boto3
import httpx2
import pytest
import yaml

from tests.infra.containers import repeated
from tests.infra.tools import from_conda_forge, has_docker_engine, succeeds
from tests.support.batches import jsonl, line, numbered, parse_rows, reply_text, rows, submit, wait
from tests.support.processes import (
    ROOT,
    eventually,
    free_port,
    running,
    serve_process,
    tool_environment,
    wait_for,
    worker_process,
)
from tests.support.serving import client_for, user

pytestmark = pytest.mark.localstack

INFRA = ROOT / "infra"
SERVICES = yaml.safe_load((INFRA / "compose.yaml").read_text())["services"]
LOCALSTACK = SERVICES["localstack"]
ENVIRONMENT = LOCALSTACK["environment"] | {"S3_SKIP_SIGNATURE_VALIDATION": "0"}
HEALTH_CHECK = ["sh", "-c", LOCALSTACK["healthcheck"]["test"]]
VERSION = LOCALSTACK["image"].partition(":")[2]
FRANCE = {"messages": user("What is the capital of France?"), "temperature": 0, "max_tokens": 9}


@contextmanager
def in_docker(folder, port):
    name = f"emberline-test-{uuid.uuid4().hex[:8]}"
    options = ["--name", name, "--publish", f"127.0.0.1:{port}:4566", *repeated("--env", ENVIRONMENT)]
    options += [f"--volume={INFRA / volume}" for volume in LOCALSTACK["volumes"]]
    try:
        with running(["docker", "run", *options, LOCALSTACK["image"]], folder / "localstack.log") as process:
            wait_for(f"http://127.0.0.1:{port}/_localstack/health", process)
            eventually(lambda: succeeds("docker", "exec", name, *HEALTH_CHECK), pause=1)
            yield
    finally:
        succeeds("docker", "rm", "--force", name)


@contextmanager
def as_process(folder, port):
    tools = tool_environment(
        "localstack",
        f"localstack-core[runtime]=={VERSION}",
        *("awscli-local", "cbor2==5.8.0", "localstack-twisted==25.5.0", "pyopenssl==25.3.0"),
        python=python_3_13(),
    )
    env = ENVIRONMENT | {
        "GATEWAY_SERVER": "hypercorn",  # the default server listens on every interface, whatever it is told
        "GATEWAY_LISTEN": f"127.0.0.1:{port}",
        "LOCALSTACK_HOST": f"127.0.0.1:{port}",
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "DNS_ADDRESS": "0",
        "DOCKER_BRIDGE_IP": "127.0.0.1",
        "DOCKER_CMD": "false",
        "DOCKER_HOST": f"unix://{folder}/no-engine",
        "FILESYSTEM_ROOT": str(folder),
        "PATH": f"{tools}{os.pathsep}{os.environ['PATH']}",
    }
    with running(
        [tools / "python", "-m", "localstack.runtime.main"], folder / "localstack.log", env
    ) as process:
        wait_for(f"http://127.0.0.1:{port}/_localstack/health", process)
        for command in ([INFRA / "localstack-ready.sh", INFRA / "templates/storage.yaml"], HEALTH_CHECK):
            subprocess.run(command, env=os.environ | env, check=True)
        yield


def python_3_13():
    """LocalStack's S3 fails on older ones."""
    if succeeds("python3.13", "--version"):
        return "python3.13"
    python = from_conda_forge("python3.13", "python=3.13", "python3.13")
    assert python, "needs Docker, Python 3.13 or micromamba"
    return python


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    start = in_docker if has_docker_engine() else as_process
    with start(tmp_path_factory.mktemp("localstack"), port := free_port()):
        yield port


@pytest.fixture(scope="module")
def env(port):
    """As in Compose, the processes know LocalStack by one name and the host by another."""
    return {
        name: value.replace("localstack:", "localhost:").replace(":4566", f":{port}")
        for name, value in SERVICES["handler"]["environment"].items()
    }


@pytest.fixture(scope="module")
def client(env, tmp_path_factory):
    folder = tmp_path_factory.mktemp("processes")
    with pytest.MonkeyPatch.context() as patch:
        for name, value in env.items():
            patch.setenv(name, value)
        with (
            serve_process(folder, *SERVICES["handler"]["command"][1:], until="health") as (url, _),
            worker_process(folder / "worker.log"),
        ):
            yield client_for(url)


@pytest.fixture
def bucket(client, env):
    return boto3.Session().resource("s3").Bucket(env["EMBERLINE_STORE"].removeprefix("s3://"))


def awaited(bucket, prefix, name):
    def found():
        return next((each for each in bucket.objects.filter(Prefix=prefix) if each.key.endswith(name)), None)

    return parse_rows(eventually(found, seconds=300, pause=0.5).get()["Body"].read())


def test_it_is_the_release_that_compose_names(port):
    assert httpx2.get(f"http://127.0.0.1:{port}/_localstack/health").json()["version"] == VERSION


def test_a_batch_by_api(client):
    batch = wait(client, submit(client, numbered(5, max_tokens=2)), seconds=300)
    assert [row["custom_id"] for row in rows(client, batch.output_file_id)] == [f"id-{n}" for n in range(5)]


def test_a_batch_by_inbox(bucket):
    bucket.put_object(Key="inbox/may 1+2.jsonl", Body=jsonl([line("france", "", **FRANCE)]))
    [row] = awaited(bucket, "outbox/may 1+2.jsonl/", "output.jsonl")
    assert "Paris" in reply_text(row)


def test_a_batch_by_raw_message(bucket, env):
    message = json.dumps({"version": 1, "type": "request", "id": "note-17", "body": FRANCE})
    boto3.Session().client("sqs").send_message(QueueUrl=env["EMBERLINE_QUEUE_URL"], MessageBody=message)
    [row] = awaited(bucket, "outbox/", "note-17.json")
    assert "Paris" in reply_text(row)


def test_a_download_link_works_from_the_host(client, port):
    data = jsonl(line(f"id-{n}", "x" * 2**20) for n in range(5))
    file = client.files.create(file=("large.jsonl", data), purpose="batch")
    link = httpx2.get(f"{client.base_url}files/{file.id}/content").headers["location"]
    assert link.startswith(f"http://127.0.0.1:{port}/")
    assert httpx2.get(link).content == data
