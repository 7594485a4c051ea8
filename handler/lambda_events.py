"""The Lambda events that are not HTTP: SQS deliveries, and the schedule that runs the sweep."""

import asyncio
from typing import Any

from batch.pipeline.sweep import sweep
from batch.queue import Delivery
from batch.worker import off_loop
from batch.worker.worker import Worker

Event = dict[str, Any]

_HAND_OFF_SECONDS = 10


def is_background(event: Event) -> bool:
    return _is_schedule(event) or any(record.get("eventSource") == "aws:sqs" for record in _records(event))


async def handle_background(worker: Worker, event: Event, seconds_left: float) -> Event:
    deadline = worker.depot.clock() + seconds_left - min(_HAND_OFF_SECONDS, seconds_left / 4)
    if _is_schedule(event):
        await off_loop(sweep, worker.depot, deadline)
        return {}
    records = _records(event)
    done = await asyncio.gather(*(worker.handle(_delivery(worker, record), deadline) for record in records))
    failed = [record["messageId"] for record, is_done in zip(records, done, strict=True) if not is_done]
    return {"batchItemFailures": [{"itemIdentifier": message_id} for message_id in failed]}


def _is_schedule(event: Event) -> bool:
    return event.get("detail-type") == "Scheduled Event"


def _records(event: Event) -> list[Event]:
    return event.get("Records") or []


def _delivery(worker: Worker, record: Event) -> Delivery:
    depot = worker.depot
    name = record.get("eventSourceARN", "").rpartition(":")[2]
    from_work = (depot.settings.work_queue_url or "").endswith(f"/{name}")
    return Delivery(depot.work if from_work else depot.jobs, record["body"], record["receiptHandle"])
