"""The `emberline` command."""

import logging
import shlex
import sys
from typing import Annotated

import typer

from batch.commands.actions import FAULT, REFUSED
from batch.commands.cli import app as batch_commands
from batch.worker.polling import work_until_signalled
from emberline import checkpoints
from emberline.flags import load_settings, with_settings
from emberline.protocol.errors import EmberlineError, InvalidRequest, SetupError
from emberline.settings import Settings
from infra.cli import app as infra_commands

app = typer.Typer(
    help="The OpenAI API and Batch API for an open model.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.add_typer(batch_commands, name="batch")
app.add_typer(infra_commands)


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
@with_settings(leave_out={"host", "port", "api_key", "api_key_secret", "allow_anonymous"})
def worker(settings: Settings) -> None:
    """Run batches from the queue."""
    _log_to_stderr()
    work_until_signalled(settings)


@app.command("lambda")
def lambda_runtime() -> None:
    """Serve Lambda's calls, with real streaming. The EMBERLINE_* variables hold its settings."""
    from handler.function import Function
    from handler.runtime.loop import run_runtime

    _log_to_stderr()
    run_runtime(lambda: Function.open(load_settings()))


@app.command()
@with_settings(leave_out=Settings.model_fields.keys() - {"model"})
def bake(
    settings: Settings, out: Annotated[str, typer.Option(help="A folder, or s3://bucket/prefix.")]
) -> None:
    """Save a model's files, so that starting needs no hub. A gated model needs HF_TOKEN."""
    checkpoints.bake(settings, out)
    place, name = shlex.quote(out), shlex.quote(settings.names.id)
    print(f"To serve it: EMBERLINE_MODEL={place} EMBERLINE_MODEL_NAME={name}")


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
