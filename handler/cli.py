"""The `emberline` command. Its `batch`, `deploy` and `destroy` subcommands come from batch/ and infra/."""

import shlex
import sys
from typing import Annotated, NoReturn

import typer

from batch.client.cli import app as batch_commands
from batch.client.commands import FAULT, REFUSED
from batch.storage import Storage, check_storage
from batch.worker.worker import work_until_signalled
from emberline import logs
from emberline.flags import with_settings
from emberline.model.bake import bake as bake_model
from emberline.model.spec.prefetch import prefetch
from emberline.packages import missing_package
from emberline.protocol.errors import EmberlineError, InvalidRequest, SetupError
from emberline.service import Service
from emberline.settings import SERVER_ONLY, Settings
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
    prefetch(settings)
    from handler.http.server import serve  # FastAPI is slow to import

    logs.configure(settings)
    serve(settings, with_worker=worker)


@app.command()
@with_settings(leave_out=SERVER_ONLY | {"api_key"})
def worker(settings: Settings) -> None:
    """Run batches from the queue."""
    prefetch(settings)
    logs.configure(settings)
    work_until_signalled(check_storage(Storage.open(settings)), Service(settings))


@app.command()
@with_settings()
def doctor(
    settings: Settings,
    load: Annotated[bool, typer.Option(help="Run the model, or only read its configuration.")] = True,
) -> None:
    """Check the key, port, store, queue, device, memory and model, and say how to fix what fails."""
    from handler.doctor import examine

    raise typer.Exit(0 if examine(settings, load=load) else FAULT)


@app.command("lambda")
def lambda_runtime() -> None:
    """Run as a Lambda runtime that streams replies. It reads its settings from EMBERLINE_* variables."""
    from handler.aws_lambda.runtime import run_runtime

    run_runtime()


@app.command()
@with_settings(leave_out=Settings.model_fields.keys() - {"model", "quantize"})
def bake(
    settings: Settings, out: Annotated[str, typer.Option(help="A folder, or s3://bucket/prefix.")]
) -> None:
    """Save a model's files, so that starting needs no hub. A gated model needs HF_TOKEN."""
    bake_model(settings, out)
    place, name = shlex.quote(out), shlex.quote(settings.names.id)
    print(f"To serve it: EMBERLINE_MODEL={place} EMBERLINE_MODEL_NAME={name}")


def main() -> None:
    try:
        app()
    except ModuleNotFoundError as error:
        _fail(missing_package(error))
    except (EmberlineError, OSError) as error:
        _fail(error)


def _fail(error: Exception) -> NoReturn:
    print(f"emberline: {error}", file=sys.stderr)
    sys.exit(REFUSED if isinstance(error, SetupError | InvalidRequest) else FAULT)
