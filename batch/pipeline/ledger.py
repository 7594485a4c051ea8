"""The records of one batch, and where they lie. Its status follows from which of them exist."""

from typing import Any, BinaryIO, Literal, Self

from pydantic import BaseModel

from batch.storage import Storage, open_store
from batch.storage.ids import digest
from batch.storage.records import Record
from batch.storage.store import Store
from batch.tables.jsonl import dump_line
from batch.tables.recipe import Recipe
from emberline.protocol.batches import Batch, BatchError
from emberline.protocol.models import ModelNames

Ending = Literal["completed", "cancelled", "expired"]

ORDERS, OPEN = "batches/", "open/"


class InputLocation(BaseModel, frozen=True):
    key: str
    name: str  # tells the format
    root: str | None = None  # an allow-listed place, or else the store itself
    etag: str | None = None  # pins the version of an object that its owner can still replace

    def store(self, storage: Storage) -> Store:
        return open_store(self.root) if self.root else storage.store

    def open(self, storage: Storage) -> BinaryIO:
        return self.store(storage).open(self.key, self.etag)


class Order(Record):
    """What was asked for."""

    id: str
    created_at: int
    expires_at: int | None  # None: a local run, which no sweep touches
    endpoint: str  # with a recipe, only the default: the file's first line decides
    names: ModelNames
    input_file_id: str
    source: InputLocation
    recipe: Recipe | None = None  # None: the input must be OpenAI's JSONL
    only_ids_in: str | None = None  # a retry runs the lines that this error file names
    metadata: dict[str, str] | None = None
    output_seconds: int | None = None
    outbox: str | None = None  # a folder of keys for the results, or one key for a single result
    identity: str | None = None  # the write-once key that this order won
    fingerprint: str | None = None  # of what claimed that key

    @property
    def is_local(self) -> bool:
        return self.expires_at is None

    def is_overdue(self, now: int) -> bool:
        return self.expires_at is not None and now >= self.expires_at


class Manifest(Record):
    """Commits one planner's cut, or its refusal."""

    at: int
    attempt: str
    endpoint: str
    shards: int = 0
    lines: int = 0
    ahead: int | None = None  # shards that wait in the queue at a time; None: all
    errors: list[BatchError] = []


class Line(BaseModel):
    custom_id: str
    body: dict[str, Any]


class Shard(Record):
    lines: list[Line]


class Verdict(Record):
    """How the batch will end. Completion, cancel and expiry race for this one key."""

    ending: Ending
    at: float


class PassedOver(Record):
    """The last time that a worker left the batch to one of its own model. Overwritten."""

    at: int
    served: str  # the model of that worker
    lines_done: int


class End(Record):
    batch: Batch


class Ledger:
    def __init__(self, store: Store, batch_id: str) -> None:
        self.store = store
        self.batch_id = batch_id
        self.order_key = f"{ORDERS}{batch_id}"
        self.open_key = f"{OPEN}{batch_id}"
        self.state = f"state/{batch_id}/"  # small, and kept as long as the batch
        self.work = f"work/{batch_id}/"  # prompts and replies, of no use once it has ended

    def order(self) -> Order | None:
        return Order.find(self.store, self.order_key)

    def manifest(self) -> Manifest | None:
        return Manifest.find(self.store, f"{self.state}manifest")

    def commit_manifest(self, manifest: Manifest) -> Manifest:
        return manifest.commit(self.store, f"{self.state}manifest")

    def verdict(self) -> Verdict | None:
        return Verdict.find(self.store, f"{self.state}verdict")

    def decide(self, ending: Ending, at: float) -> Verdict:
        return Verdict(ending=ending, at=at).commit(self.store, f"{self.state}verdict")

    def ended(self) -> Batch | None:
        end = End.find(self.store, f"{self.state}end")
        return end.batch if end else None

    def commit_end(self, batch: Batch) -> Batch:
        return End(batch=batch).commit(self.store, f"{self.state}end").batch

    def passed_over(self) -> PassedOver | None:
        return PassedOver.find(self.store, f"{self.work}passed-over")

    def pass_over(self, note: PassedOver) -> None:
        note.overwrite(self.store, f"{self.work}passed-over")

    def shard_key(self, attempt: str, shard: int) -> str:
        return f"{self.work}shards/{attempt}/{shard:06d}"

    def lines(self, manifest: Manifest, shard: int) -> list[Line]:
        return Shard.get(self.store, self.shard_key(manifest.attempt, shard)).lines

    def result_key(self, shard: int, *, succeeded: bool) -> str:
        return f"{self.work}results/{shard:06d}.{'output' if succeeded else 'errors'}"


class Result(BaseModel, frozen=True):
    line: int  # counted from 0 within its shard
    status: int | None  # None: it got no response, and `body` is the error
    body: dict[str, Any]

    @classmethod
    def unanswered(cls, line: int, code: str, message: str) -> Self:
        return cls(line=line, status=None, body={"code": code, "message": message})

    @property
    def succeeded(self) -> bool:
        return self.status == 200

    def row(self, batch_id: str, custom_id: str) -> bytes:
        """The same bytes for whoever writes them."""
        token = digest(batch_id, custom_id)[:32]
        response = {"status_code": self.status, "request_id": f"req_{token}", "body": self.body}
        return dump_line(
            {
                "id": f"batch_req_{token}",
                "custom_id": custom_id,
                "response": response if self.status else None,
                "error": None if self.status else self.body,
            }
        )
