"""What each command does. Each returns its exit code."""

import asyncio
import sys
import time
import uuid
from contextlib import AbstractContextManager, suppress
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

from batch import ids
from batch.commands import output
from batch.commands.client import Client, DirectClient
from batch.commands.local import LocalClient
from batch.commands.remote import RemoteClient
from batch.commands.resuming import exclusive, resume_or_start, start
from batch.commands.staging import Staged, stage
from batch.commands.watching import summary, watch
from batch.depot import Depot
from batch.formats.jsonl import dump_line
from batch.formats.prompts import Recipe
from batch.formats.writing import check_writable
from emberline.protocol.batches import Batch
from emberline.protocol.errors import SetupError
from emberline.protocol.models import ModelNames
from emberline.settings import Settings

SUCCESS, FAULT, REFUSED, SOME_FAILED, INTERRUPTED = 0, 1, 2, 3, 130

_SHAPING_REPLIES = {
    "model",
    "upstream_url",
    "upstream_model",
    "max_output_tokens",
    "default_temperature",
    "default_top_p",
}


def run(settings: Settings, url: str | None, file: Path, recipe: Recipe, out: Path) -> int:
    _check_output(out, file)
    home = _home(settings)
    with _stage(settings, url, file, recipe) as staged, TemporaryDirectory() as scratch:
        client = _connect(settings, url) if url else LocalClient(settings, Path(scratch))
        identity = ids.digest(
            staged.checksum(),
            url or settings.model_dump_json(include=_SHAPING_REPLIES, exclude_defaults=True),
        )
        with exclusive(home, identity):
            batch = _see_through(client, resume_or_start(client, staged, home, identity))
        if batch.has_ended and not batch.errors:
            output.write_beside_input(out, staged, client, batch, recipe.reply_fields)
            _tell(f"Wrote {out}")
            if batch.request_counts.failed:
                _tell(f"To run the failed lines again: emberline batch retry {batch.id} --out FILE")
    return _exit_code(batch) if batch.has_ended else _interrupted()


def submit(settings: Settings, url: str | None, file: Path, recipe: Recipe) -> int:
    client = _connect(settings, url)
    with _stage(settings, url, file, recipe) as staged:
        return _hand_in(settings, url, start(client, staged, client.upload(staged)))


def status(settings: Settings, url: str | None, batch_id: str, *, as_json: bool) -> int:
    batch = _connect(settings, url).get(batch_id)
    print(batch.model_dump_json() if as_json else summary(batch))
    return SUCCESS


def listing(settings: Settings, url: str | None, limit: int) -> int:
    for batch in islice(_connect(settings, url).listing(), limit):
        print(summary(batch))
    return SUCCESS


def results(settings: Settings, url: str | None, batch_id: str, out: Path | None, fields: list[str]) -> int:
    if out:
        _check_output(out)
    client = _connect(settings, url)
    batch = client.get(batch_id)
    _tell(summary(batch))
    return _hand_over(client, batch, out, fields)


def cancel(settings: Settings, url: str | None, batch_id: str) -> int:
    print(summary(_connect(settings, url).cancel(batch_id)))
    return SUCCESS


def retry(settings: Settings, url: str | None, batch_id: str, out: Path | None, fields: list[str]) -> int:
    if out is None:
        return _hand_in(settings, url, _connect(settings, url).retry(batch_id, uuid.uuid4().hex))
    _check_output(out)
    identity = ids.digest("retry", batch_id, url)
    with exclusive(_home(settings), identity), TemporaryDirectory() as scratch:
        client = _connect(settings, url) if url else LocalClient(settings, Path(scratch))
        batch = _see_through(client, client.retry(batch_id, identity))
        return _hand_over(client, batch, out, fields) if batch.has_ended else _interrupted()


def _home(settings: Settings) -> Path:
    """Where this machine keeps track of its runs."""
    return Path(".emberline" if settings.store.startswith("s3://") else settings.store).expanduser()


def _connect(settings: Settings, url: str | None) -> Client:
    key = next(iter(settings.api_keys), None)
    return RemoteClient(url, key) if url else DirectClient(Depot.open(settings))


def _stage(settings: Settings, url: str | None, file: Path, recipe: Recipe) -> AbstractContextManager[Staged]:
    if url is None:
        return stage(file, recipe, settings.names)
    # Only the server knows its names. A model that the user chose goes along, to be checked there.
    chosen = settings.names.id if "model" in settings.model_fields_set else None
    return stage(file, recipe, ModelNames(id="", aliases=("*",)), chosen)


def _hand_in(settings: Settings, url: str | None, batch: Batch) -> int:
    print(batch.id)
    if url is None:
        _tell(f"Queued in {settings.store}, for an `emberline serve` or `emberline worker` of {batch.model}.")
    return SUCCESS


def _see_through(client: Client, batch: Batch) -> Batch:
    """Returns a batch that has not ended only after Ctrl-C."""
    if batch.has_ended:
        _tell(f"This batch was run before.\n{summary(batch)}")
        return batch
    _tell(f"Running {batch.id}")
    began = time.monotonic()
    with suppress(KeyboardInterrupt):
        work = client.work_through(batch) if isinstance(client, LocalClient) else watch(client, batch)
        asyncio.run(work)
    batch = client.get(batch.id)
    _tell(f"{summary(batch)}, in {time.monotonic() - began:.0f} s")
    return batch


def _hand_over(client: Client, batch: Batch, out: Path | None, fields: list[str]) -> int:
    if batch.errors:
        return REFUSED
    rows = output.finished_rows(client, batch)
    if out:
        output.write_results(out, rows, fields)
    else:
        sys.stdout.buffer.writelines(map(dump_line, rows))
    return _exit_code(batch)


def _check_output(out: Path, source: Path | None = None) -> None:
    try:
        check_writable(out)
    except ValueError as error:
        raise SetupError(str(error)) from None
    if source and out.exists() and out.samefile(source):
        raise SetupError("--out names the input file, which it would replace.")


def _exit_code(batch: Batch) -> int:
    return REFUSED if batch.errors else SOME_FAILED if batch.request_counts.failed else SUCCESS


def _interrupted() -> int:
    _tell("Interrupted. The same command resumes it.")
    return INTERRUPTED


def _tell(text: str) -> None:
    print(text, file=sys.stderr)
