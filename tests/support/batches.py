"""Making batches, and reading what they leave."""

import json

from tests.support.processes import eventually
from tests.support.serving import user

CHAT = "/v1/chat/completions"
ENDED = ("completed", "failed", "expired", "cancelled")


def line(custom_id, text, **body):
    return {"custom_id": custom_id, "method": "POST", "url": CHAT, "body": {"messages": user(text), **body}}


def numbered(count, **body):
    return [line(f"id-{n}", f"Say {n}", **body) for n in range(count)]


def jsonl(lines):
    return "".join(json.dumps(each) + "\n" for each in lines).encode()


def parse_rows(data):
    return [json.loads(row) for row in data.split(b"\n") if row]


def reply_text(row):
    return row["response"]["body"]["choices"][0]["message"]["content"]


def submit(client, lines, **options):
    data = lines if isinstance(lines, bytes) else jsonl(lines)
    file = client.files.create(file=("input.jsonl", data), purpose="batch")
    return start(client, file.id, **options)


def start(client, file_id, **options):
    return client.batches.create(input_file_id=file_id, endpoint=CHAT, completion_window="24h", **options)


def wait(client, batch, seconds=120):
    def ended():
        current = client.batches.retrieve(batch.id)
        return current if current.status in ENDED else None

    return eventually(ended, seconds, pause=0.2)


def rows(client, file_id):
    return parse_rows(client.files.content(file_id).content) if file_id else []
