"""boto3 clients, and their failures as ours."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from emberline.protocol.errors import Unavailable


def client(service: Any, **options: Any) -> Any:
    config = Config(retries={"mode": "standard", "max_attempts": 4}, max_pool_connections=32, **options)
    with aws_call(service):
        return boto3.Session().client(service, config=config)  # the default session is not thread-safe


@contextmanager
def aws_call(target: str) -> Iterator[None]:
    try:
        yield
    except (BotoCoreError, ClientError) as error:
        raise Unavailable(f"{target} cannot be used: {error}", code="storage_unavailable") from error


def error_code(error: ClientError) -> str:
    return error.response.get("Error", {}).get("Code", "")
