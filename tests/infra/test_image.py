"""Dockerfile.gpu, really built and run."""

import json
import shutil
import socket
import subprocess
from contextlib import contextmanager

import pytest

from tests.infra.containers import Buildah, Docker
from tests.infra.tools import has_docker_engine
from tests.support.batches import numbered, rows, submit, wait
from tests.support.processes import ROOT, SMOL, free_port, variables, wait_for
from tests.support.serving import client_for, joined, user

pytestmark = pytest.mark.image

NO_HUB = {"HF_HUB_OFFLINE": "1"}


@pytest.fixture(scope="module")
def engine():
    if has_docker_engine():
        engine = Docker()
    else:
        assert all(map(shutil.which, ["buildah", "debootstrap"])), "needs Docker, or buildah and debootstrap"
        engine = Buildah()
    yield engine
    engine.close()


@pytest.fixture(scope="module")
def context(tmp_path_factory):
    """A copy of the checkout, for a test to edit."""
    folder = tmp_path_factory.mktemp("context") / "emberline"
    return shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".venv*", ".git", "build", ".*_cache"))


@pytest.fixture(scope="module")
def images(engine, context):
    return {target: engine.build(context, target, MODEL=SMOL) for target in ("front", "cpu", "lean")}


@contextmanager
def serving(engine, image, log, **settings):
    url = f"http://127.0.0.1:{(port := free_port())}"
    env = variables({"host": "127.0.0.1", "api_key": "k"} | settings) | NO_HUB | {"PORT": port}
    with engine.start(image, log, env) as process:
        wait_for(f"{url}/ready", process)
        yield url


@pytest.fixture(scope="module")
def cpu_url(engine, images, tmp_path_factory):
    with serving(engine, images["cpu"], tmp_path_factory.mktemp("cpu") / "cpu.log") as url:
        yield url


def check_chat_and_batch(url):
    client = client_for(url, api_key="k")
    question = user("What is the capital of France?")
    stream = client.chat.completions.create(
        model=SMOL, messages=question, temperature=0, max_tokens=9, stream=True
    )
    chunks = list(stream)
    assert "Paris" in joined(chunks)[0]
    assert len(chunks) > 5
    batch = wait(client, submit(client, numbered(3, max_tokens=2)))
    assert [row["custom_id"] for row in rows(client, batch.output_file_id)] == ["id-0", "id-1", "id-2"]


def test_the_cpu_image_streams_a_chat_and_runs_a_batch_with_no_hub(cpu_url):
    check_chat_and_batch(cpu_url)


def test_the_front_image_relays_both(engine, images, cpu_url, tmp_path):
    upstream = {"upstream_url": f"{cpu_url}/v1", "upstream_api_key": "k"}
    with serving(engine, images["front"], tmp_path / "front.log", **upstream) as url:
        check_chat_and_batch(url)


def test_the_lean_image_also_follows_a_schema_and_calls_a_tool(engine, images, tmp_path):
    city = {"type": "string", "enum": ["Paris", "Rome"]}
    schema = {"type": "object", "properties": {"city": city}, "required": ["city"]}
    schema |= {"additionalProperties": False}
    call = {"model": SMOL, "messages": user("What is the capital of France?"), "temperature": 0}
    as_json = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    tools = [{"type": "function", "function": {"name": "visit", "parameters": schema}}]
    with serving(engine, images["lean"], tmp_path / "lean.log") as url:
        check_chat_and_batch(url)
        create = client_for(url, api_key="k").chat.completions.create
        assert "Paris" in create(**call, max_tokens=9).choices[0].message.content
        answer = create(**call, response_format=as_json).choices[0].message.content
        [asked] = (
            create(**call, tools=tools, tool_choice="required", parallel_tool_calls=False)
            .choices[0]
            .message.tool_calls
        )
        assert create(**call, tools=tools, max_tokens=9).usage.completion_tokens
    assert {json.loads(each)["city"] for each in (answer, asked.function.arguments)} <= {"Paris", "Rome"}


def test_the_lean_image_takes_weights_that_its_build_rounded(engine, context, tmp_path):
    image = engine.build(context, "lean", "lean-int8", MODEL=SMOL, QUANTIZE="int8")
    with serving(engine, image, tmp_path / "lean.log", quantize="int8") as url:
        check_chat_and_batch(url)


def test_the_lean_image_is_not_built_for_a_model_that_needs_torch(engine, context, capfd):
    with pytest.raises(subprocess.CalledProcessError):
        engine.build(context, "lean", MODEL="sentence-transformers/all-MiniLM-L6-v2")
    assert "embedding model, or has no tokenizer.json). Build the `cpu` target" in "".join(capfd.readouterr())


def test_the_doctor_passes_the_lean_image_and_names_a_setting_that_needs_torch(engine, images):
    doctor = "emberline doctor --host 127.0.0.1 --port 0"
    said = engine.shell(images["lean"], f"{doctor} && ! {doctor} --no-tuned")
    assert f"{SMOL} answers" in said
    assert "because --no-tuned is set. Use the image's `cpu` target" in said


@pytest.mark.parametrize(("target", "kept"), [("front", set()), ("lean", {"model"})])
def test_the_small_images_hold_no_torch_and_the_front_no_weights(engine, images, target, kept):
    names = set(engine.shell(images[target], "ls /opt /opt/venv/lib/*/site-packages").split())
    assert "fastapi" in names
    assert names & {"torch", "transformers", "accelerate", "model"} == kept


@pytest.mark.parametrize("target", ["front", "cpu", "lean"])
def test_an_image_is_compiled_has_no_compiler_and_runs_as_nobody(engine, images, target):
    script = """
        id -u
        command -v gcc
        find /opt /usr /etc /lists -writable ! -type l 2> /dev/null
        cd /opt && ls emberline/handler/__pycache__/cli.* venv/lib/*/*/fastapi/__pycache__/routing.* | wc -l
    """
    assert engine.shell(images[target], script).split() == ["65534", "2"]


def test_the_c_sources_were_built_and_their_libraries_are_there(engine, images):
    load = "import ctypes, sys, torch; print(len([ctypes.CDLL(path) for path in sys.argv[1:]]))"
    loaded = engine.shell(images["cpu"], f"python -c '{load}' $(find /opt/emberline -name '*.so')")
    assert bool(int(loaded)) == any((ROOT / "emberline").rglob("*.c"))


def test_under_lambda_the_image_asks_for_a_call(engine, images, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as runtime_api:
        runtime_api.settimeout(120)
        env = {"AWS_LAMBDA_RUNTIME_API": f"127.0.0.1:{runtime_api.getsockname()[1]}"} | NO_HUB
        with engine.start(images["cpu"], tmp_path / "lambda.log", env), runtime_api.accept()[0] as call:
            assert call.recv(4096).startswith(b"GET /2018-06-01/runtime/invocation/next ")


def test_a_change_of_code_changes_only_the_last_layer(engine, context, images):
    if not engine.keeps_layers:
        pytest.skip("buildah has no overlay file system here")
    before = engine.layers(images["cpu"])
    with (context / "handler/http/app.py").open("a") as source:
        source.write("# changed\n")
    after = engine.layers(engine.build(context, "cpu", MODEL=SMOL))
    assert after[:-1] == before[:-1]
    assert after[-1] != before[-1]
