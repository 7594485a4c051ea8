"""The streaming runtime with many slots, on the real model."""

import gzip
import json
import time
from concurrent.futures import ThreadPoolExecutor

import httpx2
import openai
import psutil
import pytest

from tests.handler.aws_lambda.conftest import SLOTS
from tests.support.batches import line, numbered, rows, submit
from tests.support.functions import CAPITAL, first_text
from tests.support.lambda_events import SCHEDULE
from tests.support.processes import eventually
from tests.support.scripted import END
from tests.support.serving import joined, user

NO_END = {"logit_bias": {str(END): -100}}


def test_the_model_is_loaded_before_the_first_call_is_taken(gpu):
    assert gpu.had_model_at_first_next
    assert "Loaded" in gpu.log_at_first_next
    assert httpx2.get(f"{gpu.service.url}/ready").status_code == 200


def test_the_first_token_arrives_before_the_second_is_made(gpu):
    gpu.steps.hold(after_tokens=1)
    stream = gpu.client().chat.completions.create(stream=True, **CAPITAL)
    assert (first_text(stream), gpu.steps.sizes) == ("The", [1])
    gpu.steps.release()
    assert joined(list(stream))[0].startswith(" capital of France is Paris")
    call = gpu.service.last_call
    assert (call.headers["Lambda-Runtime-Invocation-Id"], call.error) == (call.invocation_id, None)


def test_eight_calls_share_one_model_and_its_steps(gpu):
    countries = ["France", "Italy", "Spain", "Germany", "Japan", "Russia", "Greece", "Egypt"]
    capitals = ["Paris", "Rome", "Madrid", "Berlin", "Tokyo", "Moscow", "Athens", "Cairo"]
    client = gpu.client()
    gpu.steps.hold(after_tokens=0)
    questions = [CAPITAL | {"messages": user(f"What is the capital of {name}?")} for name in countries]
    streams = [client.chat.completions.create(stream=True, **question) for question in questions]
    gpu.steps.release()
    for capital, stream in zip(capitals, streams, strict=True):
        assert capital in joined(list(stream))[0]
    assert max(gpu.steps.sizes) == 8
    assert gpu.log.read_text().count("Loaded") == 1
    assert not psutil.Process(gpu.process.pid).children()


@pytest.mark.parametrize("stream", [True, False])
def test_a_deadline_reaches_the_client_as_an_error_and_stops_the_work(gpu, stream):
    gpu.steps.hold(after_tokens=1)
    gpu.service.seconds = 2.5
    client, calls = gpu.client(max_retries=2), len(gpu.service.calls)
    with pytest.raises(openai.APIError, match="reached its time limit") as caught:
        list(client.chat.completions.create(stream=stream, **CAPITAL))
    assert caught.value.code == "deadline_exceeded"
    assert len(gpu.service.calls) == calls + 1  # the SDK was told not to try again
    call = gpu.service.last_call
    assert eventually(lambda: call.ended_at) < call.deadline
    assert_runs_alone(gpu)


def assert_runs_alone(gpu):
    gpu.service.reset()
    gpu.steps.release()
    gpu.client().chat.completions.create(**CAPITAL | {"max_tokens": 2})
    assert set(gpu.steps.sizes) == {1}


def test_a_failure_in_mid_stream_reaches_the_client_as_an_error(gpu):
    gpu.steps.fail(after_tokens=2)
    stream = gpu.client().chat.completions.create(stream=True, **CAPITAL)
    assert first_text(stream) == "The"
    with pytest.raises(openai.APIError, match="the device fell over"):
        list(stream)
    assert_runs_alone(gpu)


def test_when_lambda_hangs_up_the_work_stops_and_the_process_goes_on(gpu):
    stream = gpu.client().chat.completions.create(stream=True, **CAPITAL | NO_END | {"max_tokens": 5000})
    first_text(stream)
    gpu.service.last_call.abandoned = True
    eventually(lambda: len(gpu.service.free_slots) == SLOTS)
    assert_runs_alone(gpu)


def test_a_shard_cut_by_the_deadline_is_finished_by_a_later_call(gpu):
    client = gpu.client()
    lengths = {"long-1": 4, "short-1": 1, "long-2": 4, "short-2": 1}
    batch = submit(client, [line(name, "Hi", max_tokens=n, **NO_END) for name, n in lengths.items()])
    gpu.run_queue(gpu.aws)  # the plan
    gpu.steps.hold(after_tokens=3)
    gpu.run_queue(gpu.aws, seconds=5)
    call = gpu.service.last_call
    assert call.ended_at < call.deadline
    cut = client.batches.retrieve(batch.id)
    assert (cut.status, cut.request_counts.completed) == ("in_progress", 2)

    gpu.steps.release()
    gpu.drain(gpu.aws)
    batch = client.batches.retrieve(batch.id)
    assert (batch.status, batch.error_file_id) == ("completed", None)
    output = rows(client, batch.output_file_id)
    made = [(row["custom_id"], row["response"]["body"]["usage"]["completion_tokens"]) for row in output]
    assert made == list(lengths.items())


def test_shards_leave_slots_free_for_live_calls(gpu):
    client, aws = gpu.client(), gpu.aws
    batches = [submit(client, numbered(1, max_tokens=1)) for _ in range(SLOTS)]
    plans = aws.receive_event()
    aws.acknowledge(plans, gpu.service.submit(plans).result())
    gpu.steps.hold(after_tokens=0)
    events = [aws.receive_event(most=1) for _ in batches]
    calls = [gpu.service.submit(event) for event in events]
    eventually(lambda: sum(call.ended_at is not None for call in calls) == 2)

    streams = [client.chat.completions.create(stream=True, **CAPITAL) for _ in range(2)]
    assert sum(call.ended_at is None for call in calls) == 6
    gpu.steps.release()
    assert all("Paris" in joined(list(stream))[0] for stream in streams)

    replies = [call.result() for call in calls]
    turned_away = [event for event, reply in zip(events, replies, strict=True) if reply["batchItemFailures"]]
    assert len(turned_away) == 2
    for event in turned_away:
        assert gpu.service.submit(event).result() == {"batchItemFailures": []}
    for event in events:
        aws.acknowledge(event, {"batchItemFailures": []})
    gpu.drain(aws)
    assert {client.batches.retrieve(batch.id).status for batch in batches} == {"completed"}


def test_only_the_message_that_failed_is_reported(gpu):
    client, aws = gpu.client(), gpu.aws
    broken, sound = (submit(client, numbered(1, max_tokens=1)) for _ in range(2))
    record = {"Bucket": aws.bucket, "Key": f"ember/batches/{broken.id}"}
    aws.s3.put_object(**record, Body=b'{"version": 99}')
    event = aws.receive_event()
    [expected] = [record["messageId"] for record in event["Records"] if broken.id in record["body"]]
    assert gpu.service.submit(event).result() == {"batchItemFailures": [{"itemIdentifier": expected}]}
    aws.s3.delete_object(**record)
    aws.acknowledge(event, {"batchItemFailures": []})
    gpu.drain(aws)
    assert client.batches.retrieve(sound.id).status == "completed"


def test_the_schedule_runs_the_sweep(gpu):
    client = gpu.client()
    batch = client.batches.cancel(submit(client, numbered(2)).id)
    assert batch.status == "cancelling"
    assert gpu.service.submit(SCHEDULE).result() == {}
    assert client.batches.retrieve(batch.id).status == "cancelled"
    gpu.drain(gpu.aws)


def test_files_of_any_bytes_come_back_whole_from_concurrent_calls(gpu):
    client = gpu.client()

    def round_trip(data):
        return client.files.content(client.files.create(file=("é.bin", data), purpose="batch").id).content

    contents = [bytes(8) + bytes(range(256)) * count for count in (0, 1, 8000)]
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(round_trip, contents)) == contents
    assert len(client.files.list(limit=2).data) == 2


def test_a_download_that_breaks_off_is_reported_in_the_trailers(gpu):
    client, aws = gpu.client(), gpu.aws
    file = client.files.create(file=("lost.bin", b"x" * 4321), purpose="batch")
    [key] = [
        each["Key"] for each in aws.s3.list_objects_v2(Bucket=aws.bucket)["Contents"] if each["Size"] == 4321
    ]
    aws.s3.delete_object(Bucket=aws.bucket, Key=key)
    with pytest.raises(openai.APIConnectionError):
        client.files.content(file.id)
    assert gpu.service.last_call.error["errorType"] == "Missing"
    with httpx2.stream("GET", f"{gpu.service.url}/v1/files/{file.id}/content") as response:
        assert next(response.iter_raw()) == b"\n"  # not even a failed reply may be empty


def test_a_redirect_has_a_body(gpu):
    response = httpx2.get(f"{gpu.service.url}/v1/files/")
    assert (response.status_code, response.text) == (307, "\n")


def test_an_empty_reply_has_a_body_that_clients_read_as_empty(gpu):
    client = gpu.client()
    file = client.files.create(file=("empty.bin", b""), purpose="batch")
    batch = submit(client, numbered(1, max_tokens=1))
    for path in (f"files/{file.id}/content", f"batches/{batch.id}/results"):
        url = f"{gpu.service.url}/v1/{path}"
        assert httpx2.get(url).raise_for_status().content == b""
        with httpx2.stream("GET", url) as response:
            assert gzip.decompress(sent := b"".join(response.iter_raw())) == b"" != sent
        for accepted in ("identity", "br, gzip;q=0"):
            assert httpx2.get(url, headers={"Accept-Encoding": accepted}).content == b"\n"
    gpu.drain(gpu.aws)
    client.files.delete(file.id)


@pytest.mark.parametrize("event", [None, [], {}, {"Records": [{"eventSource": "aws:s3"}]}], ids=json.dumps)
def test_any_other_event_fails_with_the_reason(gpu, event):
    call = gpu.service.submit(event)
    assert call.result() is None
    assert "function URL, an SQS queue or a schedule" in call.error["errorMessage"]


def test_an_idle_function_never_wakes(gpu):
    list(gpu.client().chat.completions.create(stream=True, **CAPITAL | {"max_tokens": 1}))
    process = psutil.Process(gpu.process.pid)

    def activity():
        return [(thread, psutil.Process(thread.id).num_ctx_switches()) for thread in process.threads()]

    def rests():
        before = activity()
        time.sleep(2)
        return activity() == before

    eventually(rests, seconds=20)
