"""A batch's results as the file that the user asked for."""

import json
from collections.abc import Iterable, Iterator
from itertools import chain, count
from pathlib import Path

from batch.client.client import Client
from batch.client.staging import Staged
from batch.commands.answers import Answer, Json, answer_of
from batch.storage.store import stream_of
from batch.tables.writers import write_table
from emberline.protocol.batches import Batch
from emberline.protocol.errors import ApiError

_RESULT_FIELDS = ["id", "custom_id", "response", "error"]


def finished_rows(client: Client, batch: Batch) -> Iterator[Json]:
    if not batch.has_ended:
        return _parse(client.results(batch.id))
    return chain(*_result_files(client, batch))  # as files, which may be too large for any other route


def write_results(path: Path, results: Iterable[Json], fields: list[str]) -> int:
    """Returns the number of error cells, as the other writers do. JSONL has none."""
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
    """Each row's `own` columns, then its answer, then these `fields` of the JSON in it."""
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
    """Under Lambda, a reply with no rows may hold a newline."""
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
    """The user's own column of that name is kept."""
    taken = {column.casefold() for column in columns}
    candidates = chain([name], (f"{name}_{number}" for number in count(2)))
    return next(candidate for candidate in candidates if candidate.casefold() not in taken)
