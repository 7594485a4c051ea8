"""Prometheus and CloudWatch."""

import subprocess
import sys
from collections import Counter

from tests.support.batches import line, numbered, submit, wait
from tests.support.functions import CAPITAL, KEY, deployed
from tests.support.lambda_events import SCHEDULE
from tests.support.processes import ROOT, eventually
from tests.support.running import CHAT, json_lines, raw_chat
from tests.support.serving import client_for, user
from tests.support.stand_in import COMMAND


def growth(server, before):
    return Counter(server.metrics()) - Counter(before)


def test_the_counts_agree_with_the_replies(server):
    before = server.metrics()
    usages = [server.chat(messages=user("Again and again. " * 9), n=2).json()["usage"] for _ in range(2)]
    server.chat(n=0)
    server.http.get("/no/such/place")
    grown = growth(server, before)
    assert grown["prompt_tokens_total"] == sum(usage["prompt_tokens"] for usage in usages)
    assert grown["generated_tokens_total"] == 16
    assert (
        grown["cached_tokens_total"]
        == sum(each["prompt_tokens_details"]["cached_tokens"] for each in usages)
        > 0
    )
    assert grown["first_token_seconds_count"] == grown["first_token_seconds_bucket", "+Inf"] == 2
    calls = {key[1:]: value for key, value in grown.items() if key[0] == "requests_total"}
    assert calls == {(CHAT, "200"): 2, (CHAT, "400"): 1, ("other", "404"): 1}


def test_the_gauges_show_what_the_engine_holds(server):
    def load():
        now = server.metrics()
        return (
            now["running_sequences"],
            now["waiting_sequences"],
            0 < now["kv_blocks_used"] < now["kv_blocks"],
        )

    with server.connect() as connection, server.while_there_is("hold"):
        connection.sendall(raw_chat(n=5))
        eventually(lambda: load() == (4, 1, True))


def test_batch_lines_are_counted_and_ids_make_no_labels(server):
    before, client = server.metrics(), client_for(server.url)
    batch = wait(client, submit(client, [*numbered(3), line("bad", "Hi", n=0)]))
    grown = growth(server, before)
    assert (grown["batch_lines_total", "completed"], grown["batch_lines_total", "failed"]) == (3, 1)
    assert grown["requests_total", "/v1/batches/{batch_id}", "200"]
    assert (grown["first_token_seconds_count"], batch.id in str(grown)) == (0, False)


def test_the_manual_names_every_metric(server):
    manual, text = (ROOT / "docs/operations.md").read_text(), server.http.get("/metrics").text
    names = [each.split()[2] for each in text.splitlines() if each.startswith("# TYPE emberline_")]
    assert len(names) > 10
    assert [name for name in names if f"`{name.removeprefix('emberline_')}`" not in manual] == []


def test_serving_imports_no_exporter_at_its_start():
    code = "import sys, handler.cli, handler.http.server; sys.exit('prometheus_client' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0


def test_under_lambda_each_call_prints_what_it_added(tmp_path):
    env = {"AWS_LAMBDA_FUNCTION_NAME": "front"}
    with deployed(tmp_path, [*COMMAND, "lambda"], env, api_key=KEY) as function:
        replies = [function.client().chat.completions.create(**CAPITAL) for _ in range(2)]
        assert function.service.submit(SCHEDULE).result() == {}
        lines = json_lines(function.log.read_text())
    assert [each["request_id"] for each in lines if "status" in each] == [
        each._request_id for each in replies
    ]
    documents = [each for each in lines if "_aws" in each]
    assert len(documents) == 2  # an idle function's sweep makes none
    for document in documents:
        [directive] = document["_aws"]["CloudWatchMetrics"]
        assert (directive["Dimensions"], document["FunctionName"]) == ([["FunctionName"]], "front")
        assert {metric["Name"] for metric in directive["Metrics"]} == document.keys() - {
            "_aws",
            "FunctionName",
        }
        assert (document["requests_2xx"], document["generated_tokens"]) == (1, 4)
        assert len(document["first_token_seconds"]) == 1
