"""The planner: validates a batch's input, splits it into shards and commits the manifest."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict

from pydantic_core import to_json

from batch.pipeline.blame import STRIKES_ALONE, PlanningAttempt, PlanningHistory
from batch.pipeline.ledger import Ledger, Line, Manifest, Order, Shard
from batch.pipeline.validation import MAX_ERRORS, check_lines, find_endpoint
from batch.storage import Storage
from batch.storage.files import MAX_FILE_BYTES, content_key
from batch.storage.store import Missing
from batch.tables.jsonl import read_jsonl
from batch.tables.requests import read_requests
from batch.tables.rows import Fault, Row
from emberline.protocol.batches import BatchError

# Shards start small, to spread a short batch over workers, and grow, so that a long one makes few calls.
# Batches take turns shard by shard, so the largest size also limits how long one turn lasts.
FEWEST_LINES, MOST_LINES, GROWTH = 64, 500, 8
_MOST_SHARD_BYTES = 4 * 2**20
_UNREADABLE = Fault(
    "unreadable_file",
    f"The file was read {STRIKES_ALONE} times on an otherwise idle worker, and each time it failed, crashed "
    "the worker or timed out. Split it, or save it in another format.",
)
_NEVER_READ = Fault("batch_cancelled", "The batch was cancelled after a failed attempt to read its file.")


def plan(storage: Storage, ledger: Ledger, order: Order) -> Manifest | None:
    """Return the batch's manifest, or None while another planner holds a lease.

    Each attempt writes shards under its own prefix and only one manifest wins, so attempts never mix.
    """
    earlier = PlanningHistory.read(storage, ledger)
    if earlier.lease_left:
        return None
    attempt, cut = PlanningAttempt(storage, ledger, order, earlier), _Cut(order.endpoint)
    with attempt.charged():
        if earlier.is_guilty:
            cut.faults.append(_UNREADABLE)
        elif earlier.strikes and ledger.verdict():
            cut.faults.append(_NEVER_READ)
        else:
            for shard in cut.shards(storage, order):
                shard.overwrite(storage.store, ledger.shard_key(attempt.id, cut.shard_count - 1))
                attempt.renew_lease()
        errors = [BatchError(**asdict(fault)) for fault in cut.faults]
        manifest = Manifest(
            at=storage.now(),
            attempt=attempt.id,
            endpoint=cut.endpoint,
            shards=0 if errors else cut.shard_count,
            lines=0 if errors else cut.line_count,
            ahead=None if order.is_local else storage.settings.shards_ahead,
            errors=errors,
        )
        return ledger.commit_manifest(manifest)


class _Cut:
    def __init__(self, endpoint: str) -> None:
        self.endpoint = endpoint
        self.faults: list[Fault] = []
        self.shard_count = 0
        self.line_count = 0

    def shards(self, storage: Storage, order: Order) -> Iterator[Shard]:
        lines: list[Line] = []
        size = 0
        for line, line_size in self._valid_lines(self._read(storage, order)):
            lines.append(line)
            size += line_size
            most = min(MOST_LINES, max(FEWEST_LINES, self.line_count // GROWTH))
            if len(lines) >= most or size >= _MOST_SHARD_BYTES:
                yield self._shard(lines)
                lines, size = [], 0
        if lines and not self.faults:
            yield self._shard(lines)

    def _shard(self, lines: list[Line]) -> Shard:
        self.shard_count += 1
        self.line_count += len(lines)
        return Shard(lines=lines)

    def _valid_lines(self, items: Iterable[Line | Fault]) -> Iterator[tuple[Line, int]]:
        """Yield each line and its size until the first fault. After that, read on only to report more."""
        total = 0
        for item in items:
            if isinstance(item, Fault):
                self.faults.append(item)
                if len(self.faults) >= MAX_ERRORS:
                    return
            elif not self.faults:
                size = len(to_json(item))
                if (total := total + size) > 2 * MAX_FILE_BYTES:  # gzip and templates make files grow
                    message = f"The requests add up to over {2 * MAX_FILE_BYTES:,} bytes. Split the file."
                    self.faults.append(Fault("file_too_large", message))
                    return
                yield item, size

    def _read(self, storage: Storage, order: Order) -> Iterator[Line | Fault]:
        try:
            rows = _rows(storage, order)
            if order.recipe:
                self.endpoint, rows = find_endpoint(rows, order.endpoint)
            lines = check_lines(rows, self.endpoint, order.names)
            yield from _only_named(lines, storage, order.only_ids_in) if order.only_ids_in else lines
        except Missing:
            yield Fault("file_not_found", "The input was deleted or replaced before it could be read.")


def _rows(storage: Storage, order: Order) -> Iterator[Row | Fault]:
    stat = order.source.store(storage).stat(order.source.key)
    if stat and stat.size > MAX_FILE_BYTES:  # a file dropped in the inbox has had no size check yet
        yield Fault("file_too_large", f"The file is over the limit of {MAX_FILE_BYTES:,} bytes. Split it.")
    elif order.recipe is None:
        with order.source.open(storage) as stream:
            yield from read_jsonl(stream)
    else:
        for item in read_requests(lambda: order.source.open(storage), order.source.name, order.recipe):
            yield item if isinstance(item, Fault) else item[1]


def _only_named(lines: Iterator[Line | Fault], storage: Storage, file_id: str) -> Iterator[Line | Fault]:
    """Keep only the lines that an error file lists. Both are in input order, so one pass is enough."""
    with storage.store.open(content_key(file_id)) as rows:
        for row in rows:
            wanted = json.loads(row)["custom_id"]
            for line in lines:
                if isinstance(line, Fault):
                    yield line
                elif line.custom_id == wanted:
                    yield line
                    break
