"""Extracts the answer from each result of a batch, and writes the output file that the user asked for."""

import json
from collections.abc import Iterable, Iterator
from itertools import chain, count
from pathlib import Path
from typing import Any, NamedTuple

from batch.client.client import Client
from batch.client.staging import Staged
from batch.storage.store import stream_of
from batch.tables.jsonl import parse_object
from batch.tables.rows import Row
from batch.tables.writers import write_table
from emberline.protocol.batches import Batch
from emberline.protocol.errors import ApiError

Json = dict[str, Any]

_RESULT_FIELDS = ["id", "custom_id", "response", "error"]


class Answer(NamedTuple):
    response: str | None = None
    finish_reason: str | None = None
    error: str | None = None

    def cells(self, fields: list[str]) -> list[Any]:
        """The answer's three cells, then `fields` from its response (None unless it is a JSON object)."""
        parsed = parse_object(self.response, line=1) if fields and self.response else None
        return [*self, *(parsed.fields.get(name) if isinstance(parsed, Row) else None for name in fields)]


def answer_of(result: Json) -> Answer:
    body = result["response"]["body"] if result["response"] else result
    try:
        return _read(body)
    except (LookupError, TypeError, AttributeError):  # release 0.1.0 stored upstream replies unchecked
        return Answer(error=f"The reply holds no answer: {json.dumps(body)[:200]}")


def _read(body: Json) -> Answer:
    if body.get("error"):
        return Answer(error=str(body["error"]["message"]))
    if "choices" in body:
        reason = body["choices"][0].get("finish_reason")
        return Answer(_cell([_said(choice) for choice in body["choices"]]), _cell([reason]))
    if "result" in body:
        return Answer(_cell([body["result"]]))
    if "output" in body:
        reason = (body.get("incomplete_details") or {}).get("reason") or body["status"]
        return Answer(_cell([_output(body["output"])]), _cell([reason]))
    return Answer(_cell([item["embedding"] for item in body["data"]]))


def _said(choice: Json) -> Any:
    if message := choice.get("message"):
        return message.get("tool_calls") or message.get("function_call") or message["content"]
    return choice["text"]


def _output(items: list[Json]) -> Any:
    calls = [item for item in items if item["type"] == "function_call"]
    parts = (part for item in items if item["type"] == "message" for part in item["content"])
    return calls or "".join(part.get("text", "") for part in parts)


def _cell(values: list[Any]) -> str | None:
    """Returns a single string or None unchanged. Several values, or any other type, become JSON."""
    value = values if len(values) > 1 else values[0]
    return value if isinstance(value, str | None) else json.dumps(value, ensure_ascii=False)


def finished_rows(client: Client, batch: Batch) -> Iterator[Json]:
    if not batch.has_ended:
        return _parse(client.results(batch.id))
    # Download the result files, since the results may be too large for any other route.
    return chain(*_result_files(client, batch))


def write_results(path: Path, results: Iterable[Json], fields: list[str]) -> int:
    """Like the other writers, returns the number of error cells. JSONL holds raw results, so it has none."""
    if path.suffix.lower() == ".jsonl":
        write_table(path, _RESULT_FIELDS, results)
        return 0
    pairs = (({"custom_id": each["custom_id"]}, each) for each in results)
    return _write_answers(path, ["custom_id"], pairs, fields)


def write_beside_input(path: Path, staged: Staged, client: Client, batch: Batch, fields: list[str]) -> int:
    pairs = _in_input_order(staged, *_result_files(client, batch))
    if staged.is_openai:
        return write_results(path, (result for _, result in pairs), fields)
    return _write_answers(path, list(staged.columns), pairs, fields)


def _write_answers(path: Path, own: list[str], pairs: Iterable[tuple[Json, Json]], fields: list[str]) -> int:
    """Writes each row's `own` columns, then its answer, then the `fields` of the answer's JSON."""
    added: list[str] = []
    for name in [*Answer._fields, *fields]:
        added.append(_unused_name(name, own + added))
    errors = 0

    def rows() -> Iterator[Json]:
        nonlocal errors
        for row, result in pairs:
            answer = answer_of(result)
            errors += answer.error is not None
            yield row | dict(zip(added, answer.cells(fields), strict=True))

    write_table(path, own + added, rows())
    return errors


def _result_files(client: Client, batch: Batch) -> list[Iterator[Json]]:
    files = batch.output_file_id, batch.error_file_id
    return [_parse(client.download(file_id) if file_id else []) for file_id in files]


def _parse(chunks: Iterable[bytes]) -> Iterator[Json]:
    """Parses JSONL. Skips blank lines, because on Lambda a response with no rows may hold a newline."""
    return (json.loads(line) for line in stream_of(chunks) if not line.isspace())


def _in_input_order(
    staged: Staged, output: Iterator[Json], errors: Iterator[Json]
) -> Iterator[tuple[Json, Json]]:
    success = next(output, None)
    for custom_id, fields in staged.rows():
        if success and success["custom_id"] == custom_id:
            yield fields, success
            success = next(output, None)
        elif (failure := next(errors, None)) and failure["custom_id"] == custom_id:
            yield fields, failure
        else:
            raise ApiError(f"The batch's files have no row for {custom_id!r}.")


def _unused_name(name: str, columns: Iterable[str]) -> str:
    """Returns `response_2` for `response`, say, if the user's table already has a column of that name."""
    taken = {column.casefold() for column in columns}
    candidates = chain([name], (f"{name}_{number}" for number in count(2)))
    return next(candidate for candidate in candidates if candidate.casefold() not in taken)
