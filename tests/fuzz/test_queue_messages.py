"""Whatever arrives on the queue is run or set aside, and never comes again."""

import json

from hypothesis import example, given
from hypothesis import strategies as st

from batch.api.batches import Batches
from tests.fuzz.budget import fuzz
from tests.fuzz.values import altered
from tests.support.memory import drain, memory_storage
from tests.support.serving import user

BATCH_ID = "batch_" + "0" * 32
WRITTEN = {"key": "ember/inbox/a.csv", "eTag": "1", "sequencer": "2"}
EVENT = {
    "eventName": "ObjectCreated:Put",
    "eventTime": "3",
    "s3": {"bucket": {"name": "bucket"}, "object": WRITTEN},
}
FILE = {"type": "file", "id": "b", "input": "inbox/a.csv", "template": "{text}", "system": "Be brief."}
MESSAGES = [
    {
        "version": 1,
        "type": "request",
        "id": "a",
        "url": "/v1/chat/completions",
        "body": {"messages": user("Hi")},
    },
    FILE | {"max_tokens": 5, "temperature": 0.5, "choices": ["yes", "no"]},
    FILE | {"json_schema": {"type": "object", "properties": {"a": {"type": "string"}}}},
    {"version": 1, "type": "advance", "batch_id": BATCH_ID},
    {"version": 1, "type": "shard", "batch_id": BATCH_ID, "shard": 0},
    {"Records": [EVENT]},
]


@fuzz
@example(json.dumps({"Records": [EVENT]}).replace('"eTag": "1"', r'"eTag": "\ud83d"'))
@given(st.one_of(*map(altered, MESSAGES), st.text(min_size=1)))
def test_every_message_is_dealt_with_and_every_batch_ends(body):
    storage = memory_storage()
    storage.store.write("inbox/a.csv", b"text\nGood\nBad\n")
    storage.jobs.send([body])
    drain(storage)
    assert (storage.jobs.depth(), storage.work.depth()) == (0, 0)
    assert all(batch.has_ended for batch in Batches(storage).listing())
