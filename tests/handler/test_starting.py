"""What a start that fails says, and what `emberline doctor` says of the same faults."""

import asyncio
import logging
import re
import socket

import boto3
import pytest

from emberline.backends.builtin.backend import BuiltinBackend
from emberline.protocol.errors import SetupError
from handler.aws_lambda.events import LambdaFunction
from handler.doctor import examine
from tests.support.http_server import Handler, http_server
from tests.support.processes import SMOL, emberline, serve_process, variables
from tests.support.running import json_lines
from tests.support.serving import settings_for


class Hub(Handler):
    """As the hub answers a caller with no token: a gated model's listing is open, and its files are not."""

    def answer(self):
        if "/gated" not in self.path:
            self.reply(401, b"", {"X-Error-Code": "RepoNotFound"})
        elif "/tree/" in self.path:
            self.reply(200, [{"type": "file", "path": "config.json", "size": 9, "oid": "b" * 40}])
        elif self.path.startswith("/api/"):
            self.reply(200, {"id": "acme/gated", "sha": "a" * 40, "siblings": [{"rfilename": "config.json"}]})
        else:
            self.reply(401, b"", {"X-Error-Code": "GatedRepo"})

    def do_HEAD(self):
        self.do_GET()


def last_words(result):
    assert result.returncode != 0
    assert "Traceback" not in result.stderr
    [complaint] = [each for each in json_lines(result.stderr) if each["level"] != "INFO"]
    return complaint["message"]


@pytest.mark.parametrize(
    ("model", "advice"), [("acme/typo", "no model of that name"), ("acme/gated", "is gated")]
)
def test_a_model_that_the_hub_withholds_gets_one_line(tmp_path, monkeypatch, model, advice):
    with http_server(Hub, None) as hub:
        for name in ("HF_HUB_OFFLINE", "HF_TOKEN"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("HF_ENDPOINT", hub)
        for name in ("HF_HOME", "HF_HUB_CACHE"):
            monkeypatch.setenv(name, str(tmp_path / "hub"))
        said = last_words(emberline("serve", cwd=tmp_path, port=0, model=model))
    assert all(each in said for each in (model, advice, "HF_TOKEN"))


def test_too_little_memory_gets_one_line(tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_LAMBDA_FUNCTION_MEMORY_SIZE", "32")
    said = last_words(emberline("serve", cwd=tmp_path, port=0, model=SMOL))
    assert re.search(r"needs \d+ MB, and cpu has 0 MB free", said)


def test_an_allocation_that_fails_gets_one_line_too(caplog):
    def load(settings):
        import torch

        return torch.empty(2**60, dtype=torch.uint8)

    with pytest.raises(SetupError, match="too little memory"):
        asyncio.run(BuiltinBackend(settings_for(), load, raise_load_errors=True).wait_until_ready())
    assert [record.exc_info for record in caplog.records] == [None]


@pytest.mark.parametrize(
    ("command", "name", "value"),
    [("serve", "store", "s3://absent/ember"), ("worker", "queue_url", "{}-absent")],
)
def test_a_missing_bucket_or_queue_gets_one_line(aws, tmp_path, command, name, value):
    value = value.format(aws.queue_url)
    result = emberline(command, cwd=tmp_path, port=0, **aws.settings | {name: value})
    [said] = result.stderr.splitlines()
    assert (result.returncode, f"{value} does not exist. Create it" in said) == (2, True)


@pytest.fixture
def doctor(capsys):
    def doctor(**settings):
        """Whether all is well, and each check's verdict and words."""
        is_well = examine(settings_for(**settings))
        found = re.findall(r"^(ok|FAIL) +(\w+) +(.*(?:\n .*)?)", capsys.readouterr().out, re.MULTILINE)
        return is_well, {name: (verdict, words) for verdict, name, words in found}

    yield doctor
    logging.disable(logging.NOTSET)


def test_the_doctor_passes_a_sound_setup_and_leaves_nothing_behind(aws, doctor):
    is_well, checks = doctor(api_key="first-key,second-key", **aws.settings)
    assert is_well, checks
    assert list(checks) == [
        "access",
        "store",
        "queue",
        "device",
        "memory",
        "path",
        "weights",
        "caches",
        "tools",
        "model",
    ]
    assert "2 API key(s)" in checks["access"][1]
    assert "first-key" not in str(checks)
    assert aws.s3.list_objects_v2(Bucket=aws.bucket)["KeyCount"] == 0
    assert aws.receive_event() is None


def test_the_doctor_names_every_fault_in_one_visit(aws, doctor, monkeypatch):
    monkeypatch.setenv("AWS_LAMBDA_FUNCTION_MEMORY_SIZE", "128")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        is_well, checks = doctor(port=port, store="s3://absent", queue_url=f"{aws.queue_url}-absent")
    advice = {
        "access": "is taken",
        "store": "Create it",
        "queue": "--queue-url",
        "memory": "Free",
        "model": "needs",
    }
    failed = {name: words for name, (verdict, words) in checks.items() if verdict == "FAIL"}
    assert (is_well, failed.keys()) == (False, advice.keys())
    assert all(advice[name] in words for name, words in failed.items()), failed


SPLIT_KEY = "a-long-and-random-secret,zq"


def test_a_server_warns_of_a_short_key_as_it_starts(tmp_path):
    with serve_process(tmp_path, until="health", api_key=SPLIT_KEY, upstream_url="http://127.0.0.1:9"):
        said = (tmp_path / "serve.log").read_text()
    [warning] = [each for each in json_lines(said) if "SHORT API KEY" in each["message"]]
    assert (warning["level"], "key 2." in warning["message"]) == ("WARNING", True)
    assert not re.search("random-secret|zq", said)


@pytest.mark.parametrize(
    ("key", "warnings"),
    [(SPLIT_KEY, 1), ("zq" + "x" * 13, 1), ("zq" * 8, 0), ("zq" * 8 + ",\n" + "y" * 16, 0)],
)
def test_a_function_warns_of_a_short_key_in_its_secret(aws, monkeypatch, caplog, key, warnings):
    boto3.Session().client("secretsmanager").create_secret(Name=aws.bucket, SecretString=key)
    for name, value in variables(aws.settings | {"api_key_secret": aws.bucket}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("emberline.logs.configure", lambda settings: None)
    LambdaFunction.open()
    assert caplog.text.count("SHORT API KEY") == warnings
    assert not re.search("random-secret|zq", caplog.text)


def test_the_doctor_warns_of_a_short_key_and_still_passes(tmp_path):
    result = emberline("doctor", cwd=tmp_path, port=0, api_key=SPLIT_KEY, gpu_function="asleep")
    assert result.returncode == 0, result.stdout
    assert re.search(r"^WARN +access +SHORT API KEY.* 2 keys", result.stdout, re.MULTILINE)
    assert not re.search("random-secret|zq", result.stdout + result.stderr)


class Denying(Handler):
    def answer(self):
        self.body()
        self.reply(403, b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>")

    def do_PUT(self):
        self.do_GET()


def test_the_doctor_names_the_permissions_that_are_missing(tmp_path, monkeypatch):
    with http_server(Denying, None) as url:
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        result = emberline(
            "doctor", cwd=tmp_path, port=0, store="s3://ours", queue_url=f"{url}/q", upstream_url=url
        )
    assert (result.returncode, result.stderr) == (1, "")
    assert re.search(r"FAIL +store .*AccessDenied.*\n.*s3:PutObject", result.stdout)
    assert re.search(r"FAIL +queue .*\n.*sqs:SendMessage", result.stdout)
    assert re.search(r"FAIL +model .*answered 403", result.stdout)
