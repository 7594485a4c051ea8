"""Holds a reply to a schema, and gets it back as an object. Start a server first, with `make run`."""

import os
from typing import Literal

from openai import OpenAI
from pydantic import BaseModel


class Verdict(BaseModel):
    sentiment: Literal["positive", "negative", "mixed"]
    mentions_damage: bool


client = OpenAI(
    base_url=os.getenv("OPENAI_BASE_URL", "http://127.0.0.1:8000/v1"),
    api_key=os.getenv("EMBERLINE_API_KEY", "unused"),
)

reply = client.chat.completions.parse(
    model=client.models.list().data[0].id,
    messages=[{"role": "user", "content": "Judge this review, in JSON: The lid cracked in the first week."}],
    response_format=Verdict,
    temperature=0,
)
print(repr(reply.choices[0].message.parsed))
