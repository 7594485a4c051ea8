"""What every reader gives: a row, or the reason why part of a file could not be read."""

from dataclasses import dataclass
from typing import Any, Self

MAX_LINE_BYTES = 4 * 1024 * 1024
MAX_DEPTH = 64


@dataclass(frozen=True, slots=True)
class Row:
    """One record. `line` is where it starts, counted from 1 as an editor or a spreadsheet counts."""

    line: int
    fields: dict[str, Any]


@dataclass(frozen=True, slots=True)
class Fault:
    """Why a line was refused, or the whole file when `line` is None."""

    code: str
    message: str
    line: int | None = None
    param: str | None = None


class Unreadable(Exception):
    """Carries a fault past which nothing more can be read. It never leaves this package."""

    def __init__(self, code: str, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.fault = Fault(code, message, line)

    @classmethod
    def because(cls, fault: Fault) -> Self:
        return cls(fault.code, fault.message, fault.line)


def line_too_long(line: int) -> Fault:
    return Fault("line_too_long", f"Line {line} is over the limit of {MAX_LINE_BYTES >> 20} MiB.", line)
