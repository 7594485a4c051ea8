"""Large grammars work, and those that ask for too much are refused while the server lives."""

import asyncio
import itertools
import json
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx2
import psutil
import pytest

from emberline.protocol.base import Priority
from tests.support.processes import ROOT, SMOL, eventually
from tests.support.scripted import ScriptedRunner, scripted_backend, smol_tokenizer
from tests.support.serving import client_for, error_of, serving, settings_for, user

RUNNER = ScriptedRunner()
_names = itertools.count()


def chain(length, link):
    definitions = {f"d{n}": link({"$ref": f"#/$defs/d{n + 1}"}) for n in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": definitions | {f"d{length}": {"type": "object"}}}


def optional(count):
    return {"type": "object", "properties": {f"field_{n}": {"type": "integer"} for n in range(count)}}


def untried(schema):
    return schema | {"title": str(next(_names))}


DEEP = chain(3000, lambda next: {"type": "array", "items": next})
DOUBLING = chain(
    24, lambda next: {"properties": dict.fromkeys("ab", next | {"minProperties": 0, "type": "object"})}
)
SLOW = {"type": "object", "patternProperties": {f"^k{n}_": {"type": "integer"} for n in range(1500)}}


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    settings = settings_for(store=str(tmp_path_factory.mktemp("store")))
    with serving(settings, scripted_backend(settings, RUNNER)) as url:
        yield url


@pytest.fixture
def ask(url):
    def ask(reply="{}", **fields):
        RUNNER.write(reply)
        return httpx2.post(f"{url}/v1/chat/completions", json={"messages": user("Hi")} | fields, timeout=120)

    RUNNER.reset()
    return ask


def content(response):
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["message"]["content"]


def trial_processes(parent=None):
    children = psutil.Process(parent).children()
    return [each for each in children if is_alive(each) and "emberline.text.grammar_child" in each.cmdline()]


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize(
    ("schema", "limit"),
    [(DEEP, "4 MiB of stack"), (DOUBLING, "256 MiB of memory|2 s of CPU"), (SLOW, "2 s of CPU")],
    ids=["deep", "doubling", "slow"],
)
def test_a_schema_that_asks_too_much_is_a_400_that_names_the_limit(ask, schema, limit):
    error = error_of(ask(structured_outputs={"json": schema}, stream=True), 400)
    assert error["param"] == "structured_outputs"
    assert any(f"the limit of {each}" in error["message"] for each in limit.split("|"))
    assert content(ask(structured_outputs={"json": untried({"type": "object"})})) == "{}"


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_tools_schema_is_bounded_too(ask, choice):
    tools = [{"type": "function", "function": {"name": "f", "parameters": SLOW, "strict": True}}]
    assert error_of(ask(tools=tools, tool_choice=choice), 400)["param"] == "tools"


def test_as_a_batch_line_such_a_schema_is_a_400_row(url, ask):
    RUNNER.write("{}")
    lines = [
        {"custom_id": name, "method": "POST", "url": "/v1/completions"}
        | {"body": {"model": SMOL, "prompt": "Hi", "structured_outputs": {"json": schema}}}
        for name, schema in {"deep": DEEP, "plain": {"type": "object"}}.items()
    ]
    client = client_for(url)
    file = client.files.create(file=("in.jsonl", "\n".join(map(json.dumps, lines)).encode()), purpose="batch")
    id = client.batches.create(input_file_id=file.id, endpoint="/v1/completions", completion_window="24h").id
    eventually(lambda: client.batches.retrieve(id).status == "completed")
    batch = client.batches.retrieve(id)
    row = json.loads(client.files.content(batch.error_file_id).text)
    assert (row["custom_id"], row["response"]["status_code"]) == ("deep", 400)
    assert batch.request_counts.completed == 1


def test_while_every_trial_hangs_plain_requests_and_known_grammars_are_served(ask, monkeypatch):
    from emberline.text import grammar_sandbox

    known, may_go_on, begun = {"json": untried({"type": "object"})}, threading.Event(), []
    ask(structured_outputs=known)
    monkeypatch.setattr(
        grammar_sandbox, "_try", lambda line: begun.append(line) or (may_go_on.wait() and "no")
    )
    with ThreadPoolExecutor(12) as pool:
        try:
            held = [pool.submit(ask, structured_outputs={"json": untried({})}) for _ in range(12)]
            eventually(lambda: len(begun) == 8)
            assert content(ask()) == content(ask(structured_outputs=known)) == "{}"
        finally:
            may_go_on.set()
    assert {each.result().status_code for each in held} == {400}


def test_a_live_calls_new_grammar_does_not_wait_for_those_of_a_batch(monkeypatch):
    from emberline.text import grammar_sandbox

    may_go_on = threading.Event()
    monkeypatch.setattr(
        grammar_sandbox, "_try", lambda line: "" if b"live" in line else may_go_on.wait() and "no"
    )

    async def try_behind_a_batch():
        lines = asyncio.gather(
            *(grammar_sandbox.find_fault([f"line {n}"], Priority.BATCH) for n in range(12))
        )
        try:
            await asyncio.sleep(0)
            verdict = await asyncio.wait_for(grammar_sandbox.find_fault(["live"], Priority.LIVE), 60)
        finally:
            may_go_on.set()
        return verdict, set(await lines)

    assert asyncio.run(try_behind_a_batch()) == ("", {"no"})


def test_time_spent_waiting_for_a_processor_is_not_counted(ask):
    ask(structured_outputs={"json": untried({})})
    before = {child: child.cpu_times().user for child in trial_processes()}
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(ask, structured_outputs={"json": untried(optional(1500))})
        eventually(
            lambda: reply.done() or any(each.cpu_times().user > then for each, then in before.items()),
            pause=0.005,
        )
        try:
            for child in before:
                child.suspend()
            threading.Event().wait(1.5)
        finally:
            for child in before:
                child.resume()
    assert content(reply.result()) == "{}"


def test_a_trial_process_that_was_killed_is_replaced(ask):
    ask(structured_outputs={"json": untried({})})
    children = trial_processes()
    assert children
    for child in children:
        child.kill()
    assert content(ask(structured_outputs={"json": untried({})})) == "{}"


def test_a_trial_process_ends_with_its_parent():
    program = (
        "import asyncio; from emberline.text.grammar_sandbox import Priority, find_fault;"
        "print(asyncio.run(find_fault(['start: /a/'], Priority.LIVE)), flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], cwd=ROOT, **pipes) as parent:
        assert parent.stdout.readline() == b"\n"
        [child] = trial_processes(parent.pid)
        parent.send_signal(signal.SIGKILL)
    eventually(lambda: not is_alive(child))


@pytest.mark.parametrize("count", [2100, 10_000])
def test_a_taxonomy_of_choices_works(ask, count):
    choices = [f"Home and Garden > Kitchen and Dining > Kind {n}" for n in range(count)]
    for reply in (choices[1], choices[-1]):
        assert content(ask(reply, structured_outputs={"choice": choices})) == reply


def test_a_choice_may_be_empty_or_the_start_of_another(ask):
    for reply in (choices := ["", "a", "a b", '"/\n']):
        assert content(ask(reply, structured_outputs={"choice": choices})) == reply


def test_too_many_choices_are_a_400_that_names_the_limit(ask):
    choices = [f"{n:100}" for n in range(10_000)]
    assert "1,000,000 characters" in error_of(ask(structured_outputs={"choice": choices}), 400)["message"]


@pytest.mark.parametrize("count", [520, 2000])
def test_many_optional_properties_work(ask, count):
    reply = json.dumps({"field_0": 1, "field_7": 2, f"field_{count - 1}": 3})
    assert content(ask(reply, structured_outputs={"json": optional(count)})) == reply


def test_as_many_strict_tools_as_are_allowed_work(tmp_path):
    template = "{# tools tool_calls #}{{ messages[0].content }}"
    settings, runner = settings_for(store=str(tmp_path), chat_template=template), ScriptedRunner()
    functions = [{"name": f"f{n}", "parameters": untried(optional(10)), "strict": True} for n in range(128)]
    tools = [{"type": "function", "function": function} for function in functions]
    runner.write('<tool_call>{"name": "f127", "arguments": {"field_9": 1}}</tool_call>')
    with serving(settings, scripted_backend(settings, runner, context_length=4096)) as url:
        reply = client_for(url).chat.completions.create(model=SMOL, messages=user("Hi"), tools=tools)
    assert [call.function.name for call in reply.choices[0].message.tool_calls] == ["f127"]


def test_an_endless_run_of_constants_is_not_spelled_out_in_one_step(ask):
    rest = {"items": {"const": "word " * 20}, "minItems": 10**6}
    schema = {"type": "array", "prefixItems": [{"type": "boolean"}]} | rest
    RUNNER.on_step = lambda chunks: chunks[0].sequence.guide.allowed()
    reply = '[true, "word word word'
    fields = {"structured_outputs": {"json": schema}, "max_tokens": len(smol_tokenizer().encode(reply))}
    assert content(ask(reply, **fields)) == reply


@pytest.mark.slow
def test_a_schema_whose_masks_hold_up_the_engine_loses_its_reply(ask):
    def arrays(n):
        firsts = [{"$ref": f"#/$defs/d{(n + m) % 6}"} for m in range(80)]
        return [{"type": "array", "prefixItems": [f], "items": {"const": m}} for m, f in enumerate(firsts)]

    ambiguous = {"$ref": "#/$defs/d0", "$defs": {f"d{n}": {"anyOf": arrays(n)} for n in range(6)}}
    RUNNER.on_step = lambda chunks: chunks[0].sequence.guide.allowed()
    error = ask("[" * 800, structured_outputs={"json": ambiguous}).json()["error"]
    assert "the limit of 0.1 s of CPU time for each token" in error["message"]
