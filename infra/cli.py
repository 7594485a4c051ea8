"""The `emberline deploy` and `emberline destroy` commands. They import boto3 only when they run."""

from typing import Annotated, Any

import typer

from emberline.flags import with_settings
from emberline.settings import Settings
from infra.options import DEPLOYED_SETTINGS, Options, Shape, WeightsLocation, check_name

app = typer.Typer()

Name = Annotated[str, typer.Option(help="The deployment's name, used as the prefix of its stacks' names.")]


def _for_gpu(text: str, **options: Any) -> Any:
    return typer.Option(help=text, rich_help_panel="The gpu shape", **options)


@app.command()
@with_settings(leave_out=Settings.model_fields.keys() - {"model", *DEPLOYED_SETTINGS})
def deploy(
    settings: Settings,
    name: Name = "emberline",
    shape: Annotated[Shape, typer.Option(help="Where the model runs.")] = Shape.CPU,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check and list the steps; change nothing.")
    ] = False,
    image: Annotated[str | None, typer.Option(help="An image in ECR, in place of a build.")] = None,
    weights: Annotated[
        WeightsLocation | None,
        typer.Option(help="Where to keep the weights. By default in the built image, if they fit."),
    ] = None,
    memory_mb: Annotated[
        int | None,
        typer.Option(
            min=1024,
            max=10240,
            help="Memory of the ordinary (non-GPU) function. By default 10240, or what the account allows; "
            "2048 when it only relays to a GPU.",
        ),
    ] = None,
    max_calls: Annotated[int, typer.Option(min=5, help="The most calls at once, batches included.")] = 50,
    alarm_topic: Annotated[str | None, typer.Option(help="The ARN of an SNS topic for the alarms.")] = None,
    front_image: Annotated[str | None, _for_gpu("With --image, the front's image in ECR.")] = None,
    gpu_memory: Annotated[int | None, _for_gpu("16, 24 or 48 GB. By default 24, or 48 if need be.")] = None,
    max_gpus: Annotated[int | None, _for_gpu("The most GPUs at once. By default 1.", min=1, max=250)] = None,
    subnet: Annotated[list[str] | None, _for_gpu("Your subnet, in place of a new VPC. Repeatable.")] = None,
    security_group: Annotated[list[str] | None, _for_gpu("The group to use in your subnets.")] = None,
) -> None:
    """Deploy to the AWS account and region of boto3's variables, or update what is there."""
    options = Options(
        name=name,
        shape=shape,
        image=image,
        weights=weights,
        memory_mb=memory_mb,
        max_calls=max_calls,
        alarm_topic=alarm_topic,
        front_image=front_image,
        gpu_memory=gpu_memory,
        max_gpus=max_gpus,
        subnet=subnet or [],
        security_group=security_group or [],
    )
    from infra.deploy import deploy

    deploy(options, settings, dry_run=dry_run)


@app.command()
def destroy(
    name: Name = "emberline",
    delete_data: Annotated[
        bool, typer.Option("--delete-data", help="Also delete the bucket, all in it, and the queues.")
    ] = False,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask first.")] = False,
) -> None:
    """Delete a deployment's functions, key, logs and images. Files and batches are kept."""
    check_name(name)
    from infra.destroy import destroy

    destroy(name, delete_data=delete_data, confirm=lambda question: yes or typer.confirm(question))
