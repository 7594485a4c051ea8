"""What became of a line, and its row in the output or error file."""

from typing import Any, Self

from pydantic import BaseModel

from batch.storage.ids import digest
from batch.tables.jsonl import dump_line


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
