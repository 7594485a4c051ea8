"""Imports packages quickly, and words the absence of one, which is usual in the small install."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from emberline.protocol.errors import SetupError

# How many new objects start a collection. A step of 256 sequences would start several at Python's 700.
_WHILE_IMPORTING, _WHILE_SERVING = 200_000, 3_000
_ADVICE = {
    "pyarrow": "For Parquet, run `pip install pyarrow`.",
    "boto3": "For AWS, run `pip install boto3`.",
    "botocore": "For AWS, run `pip install boto3`.",
}
_FULL_INSTALL = "Install Emberline with all its dependencies, or send batches to a server with --url."


@contextmanager
def importing() -> Iterator[None]:
    """Imports make many objects and little garbage, so collections pass over them, now and later."""
    gc.set_threshold(_WHILE_IMPORTING)
    try:
        yield
    finally:
        gc.freeze()
        gc.set_threshold(_WHILE_SERVING)


def require(name: str) -> None:
    """For a package that only a child process imports, or that is not needed until after a long run."""
    if not find_spec(name):
        raise missing_package(ModuleNotFoundError(f"No module named {name!r}", name=name))


def missing_package(error: ModuleNotFoundError) -> SetupError:
    return SetupError(f"{error}. {_ADVICE.get(str(error.name).partition('.')[0], _FULL_INSTALL)}")
