"""The process's counters and histograms, and a snapshot of the engine's load.

`handler/http/metrics.py` serves them to Prometheus, and `handler/aws_lambda/cloudwatch.py` prints them.
"""

from collections import deque
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, partial
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from prometheus_client import Histogram

_BUCKET_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_MOST_VALUES = 100  # CloudWatch's limit on the values of one metric in one log line

arrival: ContextVar[float] = ContextVar("arrival")  # when the current call arrived, by `time.monotonic`


class Timing:
    """A histogram that also keeps its latest values, because CloudWatch takes values and not buckets."""

    def __init__(self, histogram: "Histogram") -> None:
        self._histogram = histogram
        self.recent: deque[float] = deque(maxlen=_MOST_VALUES)

    def observe(self, seconds: float) -> None:
        self._histogram.observe(seconds)
        self.recent.append(seconds)


class Metrics:
    def __init__(self) -> None:
        import prometheus_client as prometheus  # imported on first use, to keep start-up fast

        prometheus.disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = prometheus.CollectorRegistry()
        counter = partial(prometheus.Counter, namespace="emberline", registry=self.registry)
        self.requests = counter("requests", "HTTP calls that have ended.", ["route", "status"])
        self.broken_streams = counter("broken_streams", "Streams that ended with an error, after their 200.")
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens that the engine has started on.")
        self.cached_tokens = counter("cached_tokens", "Prompt tokens that were found in the prefix cache.")
        self.generated_tokens = counter("generated_tokens", "Tokens that the engine generated.")
        self.batch_lines = counter("batch_lines", "Batch lines that this process ran.", ["outcome"])
        histogram = partial(
            prometheus.Histogram, namespace="emberline", registry=self.registry, buckets=_BUCKET_SECONDS
        )
        self.first_token_seconds = Timing(histogram("first_token_seconds", "Time to a call's first token."))
        self.request_seconds = Timing(histogram("request_seconds", "Time to the end of a call's reply."))


metrics = cache(Metrics)


@dataclass(frozen=True)
class Load:
    """The state of the built-in engine at one moment."""

    running_sequences: int
    waiting_sequences: int
    kv_blocks_used: int
    kv_blocks: int
    kv_tokens: int
