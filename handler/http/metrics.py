"""The metrics, as Prometheus scrapes them and as CloudWatch reads them out of a Lambda function's log."""

import json
import sys
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import TYPE_CHECKING

from fastapi import APIRouter, Response

from emberline import metrics
from emberline.service import Service

if TYPE_CHECKING:
    from prometheus_client import Metric

_GAUGES = {
    "running_sequences": "Sequences that the engine is advancing.",
    "waiting_sequences": "Sequences that wait for a seat or for KV blocks.",
    "kv_blocks_used": "KV blocks that sequences hold.",
    "kv_blocks": "KV blocks in the pool.",
}


def metrics_routes(service: Service) -> APIRouter:
    router = APIRouter()

    @router.get("/metrics", response_class=Response)
    async def scrape() -> Response:
        import prometheus_client  # at the first scrape, and not at every start

        text = prometheus_client.generate_latest(_Collector(service.load))
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_PLAIN_0_0_4)

    return router


@dataclass(frozen=True)
class _Collector:
    load: metrics.Load | None

    def collect(self) -> Iterator["Metric"]:
        from prometheus_client import PROCESS_COLLECTOR, core

        for count in metrics.COUNTS:
            family = core.CounterMetricFamily(f"emberline_{count.name}", count.meaning, labels=count.labels)
            for labels, value in count.values.items():
                family.add_metric(labels, value)
            yield family
        bounds = [*(str(float(bound)) for bound in metrics.BUCKET_SECONDS), "+Inf"]
        for timing in metrics.TIMINGS:
            buckets = list(zip(bounds, accumulate(timing.buckets), strict=True))
            yield core.HistogramMetricFamily(f"emberline_{timing.name}", timing.meaning, buckets, timing.sum)
        for name, meaning in _GAUGES.items() if self.load else ():
            yield core.GaugeMetricFamily(f"emberline_{name}", meaning, getattr(self.load, name))
        yield from PROCESS_COLLECTOR.collect()


class CloudWatchMetrics:
    """Lambda freezes a process between calls, so each call ends by printing what is new since the last."""

    def __init__(self, service: Service, function: str) -> None:
        self._service = service
        self._function = function
        self._printed = _totals()

    def flush(self) -> None:
        totals = _totals()
        news, self._printed = totals - self._printed, totals
        if not news:
            return  # a metric costs money in every hour in which it has a value
        values: dict[str, object] = dict(news)
        for timing in metrics.TIMINGS:
            if timing.recent:
                values[timing.name] = [round(seconds, 4) for seconds in timing.recent]
                timing.recent.clear()
        if load := self._service.load:
            values["waiting_sequences"] = load.waiting_sequences
            values["kv_used_percent"] = round(100 * load.kv_blocks_used / load.kv_blocks, 1)
        line = json.dumps(_document(self._function, values))
        sys.stdout.write(f"{line}\n")  # one write, so that no log line can split it
        sys.stdout.flush()


def _totals() -> Counter[str]:
    """CloudWatch charges for each series, so of all labels only the last one's class is kept, in the name."""
    totals: Counter[str] = Counter()
    for count in metrics.COUNTS:
        for labels, value in count.values.items():
            totals[f"{count.name}_{_class_of(labels[-1])}" if labels else count.name] += value
    return totals


def _class_of(label: str) -> str:
    return f"{label[0]}xx" if label.isdigit() and label != "429" else label


def _document(function: str, values: dict[str, object]) -> dict[str, object]:
    units = {"seconds": "Seconds", "percent": "Percent"}
    directive = {
        "Namespace": "Emberline",
        "Dimensions": [["FunctionName"]],
        "Metrics": [{"Name": name, "Unit": units.get(name.rpartition("_")[2], "Count")} for name in values],
    }
    return {
        "_aws": {"Timestamp": int(time.time() * 1000), "CloudWatchMetrics": [directive]},
        "FunctionName": function,
        **values,
    }
