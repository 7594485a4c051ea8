"""The arguments of `emberline batch`."""

from pathlib import Path
from typing import Annotated

import typer

from batch import ids
from batch.commands import actions
from batch.formats.prompts import Recipe
from emberline.flags import with_settings
from emberline.settings import Settings

app = typer.Typer(help="Run and manage batches.", no_args_is_help=True)

_running = with_settings(leave_out={"host", "port", "api_key_secret", "allow_anonymous"})
_reaching = {"store", "queue_url", "work_queue_url", "api_key", "model", "model_name", "model_aliases"}
_managing = with_settings(leave_out=Settings.model_fields.keys() - _reaching)


def _batch_id(text: str) -> str:
    if not ids.is_id(ids.BATCH, text):
        raise typer.BadParameter(f"{text!r} is no batch id. `emberline batch list` shows them.")
    return text


File = Annotated[
    Path, typer.Argument(exists=True, dir_okay=False, help="JSONL, JSON, CSV, TSV, xlsx, Parquet or text.")
]
BatchId = Annotated[str, typer.Argument(callback=_batch_id)]
Url = Annotated[
    str | None, typer.Option(envvar="EMBERLINE_URL", help="A server to use, in place of the store.")
]
Out = Annotated[Path | None, typer.Option(help="A .jsonl, .csv, .tsv or .parquet file for the results.")]
Template = Annotated[str | None, typer.Option(help="The prompt, with {column} for each cell to put in.")]
System = Annotated[str | None, typer.Option(help="A system message for each row.")]
MaxTokens = Annotated[int | None, typer.Option(min=1, help="The most tokens in a reply.")]
Temperature = Annotated[float | None, typer.Option(min=0, max=2)]


@app.command()
@_running
def run(
    settings: Settings,
    file: File,
    out: Annotated[Path, typer.Option(help="A .jsonl, .csv, .tsv or .parquet file for the results.")],
    template: Template = None,
    system: System = None,
    max_tokens: MaxTokens = None,
    temperature: Temperature = None,
    url: Url = None,
) -> None:
    """Run a file and write its rows with their replies. After an interruption, the same command resumes."""
    recipe = Recipe(template=template, system=system, max_tokens=max_tokens, temperature=temperature)
    raise typer.Exit(actions.run(settings, url, file, recipe, out))


@app.command()
@_managing
def submit(
    settings: Settings,
    file: File,
    template: Template = None,
    system: System = None,
    max_tokens: MaxTokens = None,
    temperature: Temperature = None,
    url: Url = None,
) -> None:
    """Start a batch and print its id."""
    recipe = Recipe(template=template, system=system, max_tokens=max_tokens, temperature=temperature)
    raise typer.Exit(actions.submit(settings, url, file, recipe))


@app.command()
@_managing
def status(
    settings: Settings,
    batch_id: BatchId,
    as_json: Annotated[bool, typer.Option("--json", help="Print the API's batch object.")] = False,
    url: Url = None,
) -> None:
    """Show how far a batch is."""
    raise typer.Exit(actions.status(settings, url, batch_id, as_json=as_json))


@app.command("list")
@_managing
def listing(settings: Settings, limit: Annotated[int, typer.Option(min=1)] = 20, url: Url = None) -> None:
    """Show the newest batches."""
    raise typer.Exit(actions.listing(settings, url, limit))


@app.command()
@_managing
def results(settings: Settings, batch_id: BatchId, out: Out = None, url: Url = None) -> None:
    """Print or save the lines that have finished, even while the batch runs."""
    raise typer.Exit(actions.results(settings, url, batch_id, out))


@app.command()
@_managing
def cancel(settings: Settings, batch_id: BatchId, url: Url = None) -> None:
    """Stop a batch, and keep the lines that have finished."""
    raise typer.Exit(actions.cancel(settings, url, batch_id))


@app.command()
@_running
def retry(settings: Settings, batch_id: BatchId, out: Out = None, url: Url = None) -> None:
    """Start a batch of only the failed lines. With --out, also see it through."""
    raise typer.Exit(actions.retry(settings, url, batch_id, out))
