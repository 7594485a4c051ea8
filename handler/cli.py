"""The `emberline` command."""

import logging
import sys
from typing import Annotated

import typer

from batch.commands.actions import FAULT, REFUSED
from batch.commands.cli import app as batch_commands
from batch.worker.polling import work_until_signalled
from emberline.flags import with_settings
from emberline.protocol.errors import EmberlineError, InvalidRequest, SetupError
from emberline.settings import Settings

app = typer.Typer(
    help="The OpenAI API and Batch API for an open model.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.add_typer(batch_commands, name="batch")


@app.command()
@with_settings()
def serve(
    settings: Settings,
    worker: Annotated[bool, typer.Option(help="Run batches in this process too.")] = True,
) -> None:
    """Serve the API."""
    from handler.server import serve  # FastAPI is slow to import

    _log_to_stderr()
    serve(settings, with_worker=worker)


@app.command()
@with_settings(leave_out={"host", "port", "api_key", "allow_anonymous"})
def worker(settings: Settings) -> None:
    """Run batches from the queue."""
    _log_to_stderr()
    work_until_signalled(settings)


def main() -> None:
    try:
        app()
    except (EmberlineError, OSError) as error:
        print(f"emberline: {error}", file=sys.stderr)
        sys.exit(REFUSED if isinstance(error, SetupError | InvalidRequest) else FAULT)


def _log_to_stderr() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    for package in ("emberline", "batch", "handler"):
        logging.getLogger(package).setLevel(logging.INFO)
