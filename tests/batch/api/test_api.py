"""The Files, Uploads and Batch APIs, through a real server and the strict client, on both back ends."""

import asyncio
import hashlib
import threading

import httpx2
import openai
import pytest

from tests.support.batches import (
    CHAT,
    jsonl,
    line,
    numbered,
    parse_rows,
    reply_text,
    rows,
    start,
    submit,
    wait,
)
from tests.support.processes import eventually
from tests.support.scripted import EchoBackend
from tests.support.serving import client_for, serving, settings_for


@pytest.fixture
def gate():
    """Lines that say "wait" are held until it is set."""
    return threading.Event()


@pytest.fixture
def url(storage_settings, gate, monkeypatch):
    async def hold(text):
        while text == "wait" and not gate.is_set():  # noqa: ASYNC110
            await asyncio.sleep(0.05)

    monkeypatch.setattr("batch.storage.sqs._POLL_SECONDS", 1)
    with serving(settings_for(lease_seconds=2, **storage_settings), EchoBackend(hold)) as url:
        yield url


@pytest.fixture
def client(url):
    return client_for(url)


def upload(client, data, name="input.jsonl", **options):
    return client.files.create(file=(name, data), purpose="batch", **options)


def test_files_are_kept_listed_in_pages_and_deleted(client):
    files = [upload(client, bytes([n]) * n, f"../{n} é.jsonl") for n in range(5)]
    assert (files[2].bytes, files[2].status, files[2].filename) == (2, "processed", "../2 é.jsonl")
    assert client.files.retrieve(files[2].id) == files[2]
    content = client.files.content(files[2].id)
    assert content.content == b"\2\2"
    assert content.response.headers["content-disposition"].endswith("..%2F2%20%C3%A9.jsonl")
    assert list(client.files.list(limit=2)) == files[::-1]
    assert list(client.files.list(limit=2, order="asc")) == files
    assert list(client.files.list(purpose="batch_output")) == []

    assert client.files.delete(files[2].id).deleted
    assert len(list(client.files.list())) == 4
    for call in (client.files.retrieve, client.files.content, client.files.delete):
        with pytest.raises(openai.NotFoundError):
            call(files[2].id)
    brief = upload(client, b"x", expires_after={"anchor": "created_at", "seconds": 3600})
    assert brief.expires_at == brief.created_at + 3600


def test_a_batch_sorts_its_lines_into_output_and_errors(client):
    odd = "../\u2028 é\x85\n"
    lines = [line(odd, odd), line("bad", "x", temperature=9), line("tools", "x", audio={}), *numbered(70)]
    data = b"\xef\xbb\xbf" + jsonl(lines).replace(b"\n", b"\r\n\r\n").rstrip()
    batch = wait(client, submit(client, data, metadata={"team": "a"}))

    assert (batch.status, batch.metadata) == ("completed", {"team": "a"})
    assert batch.request_counts.model_dump() == {"total": 73, "completed": 71, "failed": 2}
    assert batch.created_at <= batch.in_progress_at <= batch.finalizing_at <= batch.completed_at
    assert (batch.usage.output_tokens, batch.usage.input_tokens_details.cached_tokens) == (142, 71)
    text = client.files.content(batch.output_file_id).text
    first, *others = parse_rows(text.encode())
    assert len(text.splitlines()) == 71
    assert (first["custom_id"], reply_text(first), first["error"]) == (odd, odd, None)
    openai.types.chat.ChatCompletion.model_validate(first["response"]["body"])
    assert [row["custom_id"] for row in others] == [f"id-{n}" for n in range(70)]
    failures = [
        (row["response"]["status_code"], row["response"]["body"]["error"]["param"], row["error"])
        for row in rows(client, batch.error_file_id)
    ]
    assert failures == [(400, "temperature", None), (400, "audio", None)]
    assert client.files.retrieve(batch.output_file_id).purpose == "batch_output"
    with pytest.raises(openai.ConflictError):
        client.batches.cancel(batch.id)


def test_a_refused_file_has_every_bad_line_named(client):
    good = line("a", "x")
    faulty = [
        {"custom_id": "b", "method": "POST", "url": CHAT},
        good,
        line("c", "x") | {"url": "/v1/embeddings"},
        line("d", "x", stream=True),
        line("e", "x", model="gpt-5"),
        line("f", "x") | {"method": "GET"},
        line(7, "x"),
        7,
        [],
    ]
    batch = wait(client, submit(client, jsonl([good]) + b"\n{\n" + jsonl(faulty)))
    assert (batch.status, batch.output_file_id, batch.error_file_id) == ("failed", None, None)
    assert [(error.line, error.code) for error in batch.errors.data] == [
        (3, "invalid_json_line"),
        (4, "missing_required_parameter"),
        (5, "duplicate_custom_id"),
        (6, "invalid_url"),
        (7, "streaming_unsupported"),
        (8, "model_not_found"),
        (9, "invalid_method"),
        (10, "invalid_value"),
        (11, "invalid_json_line"),
        (12, "invalid_json_line"),
    ]
    assert wait(client, submit(client, b"\n")).errors.data[0].code == "empty_file"
    assert len(wait(client, submit(client, b"x\n" * 500)).errors.data) == 100


def test_a_running_batch_shows_its_lines_and_can_be_cancelled_and_retried(url, client, gate):
    batch = submit(client, [line("first", "go"), line("held", "wait"), line("last", "go")])
    eventually(lambda: client.batches.retrieve(batch.id).request_counts.completed == 2)
    so_far = parse_rows(httpx2.get(f"{url}/v1/batches/{batch.id}/results").content)
    assert httpx2.post(f"{url}/v1/batches/{batch.id}/retry").status_code == 409

    assert client.batches.cancel(batch.id).status in ("cancelling", "cancelled")
    batch = wait(client, batch)
    assert client.batches.cancel(batch.id) == batch
    assert (batch.status, rows(client, batch.output_file_id)) == ("cancelled", so_far)
    [held] = rows(client, batch.error_file_id)
    assert (held["custom_id"], held["response"], held["error"]["code"]) == ("held", None, "batch_cancelled")

    gate.set()
    again = wait(client, client.post(f"/batches/{batch.id}/retry", cast_to=openai.types.Batch))
    assert [row["custom_id"] for row in rows(client, again.output_file_id)] == ["held"]


def test_a_retried_create_starts_no_second_batch_and_a_new_one_does(url, client):
    def create(file, **headers):
        body = {"input_file_id": file.id, "endpoint": CHAT, "completion_window": "24h"}
        reply = httpx2.post(
            f"{url}/v1/batches", json=body, headers={k.replace("_", "-"): str(v) for k, v in headers.items()}
        )
        return reply.json().get("id", reply.status_code)

    one, other = upload(client, jsonl(numbered(1))), upload(client, jsonl(numbered(1)))
    a, b, c, d = (create(one, x_stainless_retry_count=count) for count in (0, 1, 0, 2))
    assert a == b != c == d
    overtaking, overtaken, new = (create(other, x_stainless_retry_count=count) for count in (1, 0, 0))
    assert overtaking == overtaken != new
    keyed = create(one, idempotency_key="k")
    assert (create(one, idempotency_key="k"), create(other, idempotency_key="k")) == (keyed, 409)
    assert [batch.id for batch in client.batches.list(limit=2)] == [keyed, new, overtaking, c, a]


def test_a_large_file_arrives_in_parts_and_comes_back_whole(url, client, storage_settings):
    data = jsonl(line(f"id-{n}", "word " * 1000) for n in range(1000))
    done = client.uploads.upload_file_chunked(
        file=data,
        filename="big.jsonl",
        bytes=len(data),
        mime_type="application/jsonl",
        purpose="batch",
        part_size=2**21,
        md5=hashlib.md5(data).hexdigest(),
    )
    assert (done.status, done.file.bytes) == ("completed", len(data))
    assert client.files.content(done.file.id).content == data
    direct = httpx2.get(f"{url}/v1/files/{done.file.id}/content")
    assert direct.status_code == (307 if "queue_url" in storage_settings else 200)
    assert len(rows(client, wait(client, start(client, done.file.id)).output_file_id)) == 1000


def test_an_upload_must_add_up_and_ends_once(client):
    begun = client.uploads.create(bytes=4, filename="a", mime_type="text/plain", purpose="batch")
    ab, cd = (client.uploads.parts.create(begun.id, data=part).id for part in (b"ab", b"cd"))
    for parts, md5 in (([ab], None), ([ab, "../upload"], None), ([], None), ([ab, cd], "0" * 32)):
        with pytest.raises(openai.BadRequestError):
            client.uploads.complete(begun.id, part_ids=parts, md5=md5)
    first, repeat = (client.uploads.complete(begun.id, part_ids=[cd, ab]).file for _ in range(2))
    assert (first, client.files.content(first.id).content) == (repeat, b"cdab")
    with pytest.raises(openai.ConflictError):
        client.uploads.cancel(begun.id)

    dropped = client.uploads.create(bytes=4, filename="a", mime_type="text/plain", purpose="batch")
    assert client.uploads.cancel(dropped.id).status == "cancelled"
    with pytest.raises(openai.ConflictError):
        client.uploads.parts.create(dropped.id, data=b"ab")


@pytest.mark.parametrize("storage_settings", ["aws"], indirect=True)
def test_a_presigned_upload_makes_a_file(client):
    begun = client.uploads.create(bytes=5, filename="a", mime_type="text/plain", purpose="batch")
    httpx2.put(begun.upload_url, content=b"hello").raise_for_status()
    assert client.files.content(client.uploads.complete(begun.id, part_ids=[]).file.id).content == b"hello"


@pytest.mark.parametrize("storage_settings", ["embedded"], indirect=True)
def test_bad_calls_are_refused_by_name(url, client):
    file = upload(client, jsonl(numbered(1)))
    calls = {
        "purpose": lambda: client.files.create(file=("a", b"x"), purpose="fine-tune"),
        "endpoint": lambda: client.batches.create(
            input_file_id=file.id, endpoint="/v1/videos", completion_window="24h"
        ),
        "completion_window": lambda: client.batches.create(
            input_file_id=file.id, endpoint=CHAT, completion_window="1h"
        ),
        "metadata": lambda: start(client, file.id, metadata={str(n): "x" for n in range(17)}),
        "input_file_id": lambda: start(client, "../files/" + file.id),
        "after": lambda: client.batches.list(after="../files/"),
        "batch_id": lambda: client.batches.retrieve("batch_" + "0" * 32),
        "bytes": lambda: client.uploads.create(
            bytes=2**31 + 1, filename="a", mime_type="a/b", purpose="batch"
        ),
    }
    for param, call in calls.items():
        with pytest.raises((openai.BadRequestError, openai.NotFoundError)) as caught:
            call()
        assert caught.value.param == param
    for path in ("files/..%2Fqueues%2Fjobs.db/content", "files/%00", "batches/%2E%2E"):
        assert httpx2.get(f"{url}/v1/{path}").status_code == 404
