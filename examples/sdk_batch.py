"""Runs requests.jsonl through the Batch API. Start a server first, with `make run`."""

import json
import os
import sys
import time
from pathlib import Path

from openai import OpenAI

client = OpenAI(
    base_url=os.getenv("OPENAI_BASE_URL", "http://127.0.0.1:8000/v1"),
    api_key=os.getenv("EMBERLINE_API_KEY", "unused"),
)

file = client.files.create(file=Path(__file__).with_name("requests.jsonl"), purpose="batch")
batch = client.batches.create(input_file_id=file.id, endpoint="/v1/chat/completions", completion_window="24h")
while batch.status not in ("completed", "failed", "expired", "cancelled"):
    time.sleep(1)
    batch = client.batches.retrieve(batch.id)

if batch.errors:
    sys.exit("\n".join(error.message for error in batch.errors.data))
for file_id in filter(None, [batch.output_file_id, batch.error_file_id]):
    for row in map(json.loads, client.files.content(file_id).content.splitlines()):
        body = row["response"]["body"] if row["response"] else row
        text = body["error"]["message"] if body.get("error") else body["choices"][0]["message"]["content"]
        print(f"{row['custom_id']}: {text}")
