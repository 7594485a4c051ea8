"""What this process has done, as plain numbers: counting costs one addition, and imports nothing.

They are written on the event loop alone. `handler.http.metrics` spells them for Prometheus and CloudWatch.
"""

from bisect import bisect_left
from collections import Counter, deque
from contextvars import ContextVar
from dataclasses import dataclass

BUCKET_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_MOST_VALUES = 100  # that CloudWatch takes for one metric at a time


class Count:
    def __init__(self, name: str, meaning: str, *labels: str) -> None:
        self.name, self.meaning, self.labels = name, meaning, labels
        self.values: Counter[tuple[str, ...]] = Counter() if labels else Counter({(): 0})

    def add(self, *labels: str, amount: int = 1) -> None:
        self.values[labels] += amount


class Timing:
    def __init__(self, name: str, meaning: str) -> None:
        self.name, self.meaning = name, meaning
        self.buckets = [0] * (len(BUCKET_SECONDS) + 1)
        self.sum = 0.0
        self.recent: deque[float] = deque(maxlen=_MOST_VALUES)

    def add(self, seconds: float) -> None:
        self.buckets[bisect_left(BUCKET_SECONDS, seconds)] += 1
        self.sum += seconds
        self.recent.append(seconds)


@dataclass(frozen=True)
class Load:
    """The built-in engine at one moment."""

    running_sequences: int
    waiting_sequences: int
    kv_blocks_used: int
    kv_blocks: int
    kv_tokens: int


arrival: ContextVar[float] = ContextVar("arrival")  # of the call under way, by `time.monotonic`

requests = Count("requests", "HTTP calls that have ended.", "route", "status")
broken_streams = Count("broken_streams", "Streams that ended with an error, after their 200.")
prompt_tokens = Count("prompt_tokens", "Tokens of the prompts that the engine took up.")
cached_tokens = Count("cached_tokens", "Of those, the ones found in the prefix cache.")
generated_tokens = Count("generated_tokens", "Tokens that the engine made.")
batch_lines = Count("batch_lines", "Batch lines that this process ran.", "outcome")
first_token = Timing("first_token_seconds", "From a live call's arrival to its first token.")
duration = Timing("request_seconds", "From a call's arrival to the end of its reply.")

COUNTS = (requests, broken_streams, prompt_tokens, cached_tokens, generated_tokens, batch_lines)
TIMINGS = (first_token, duration)
