"""From settings to the templates' parameters."""

import re
from collections.abc import Iterable

from emberline import aws
from emberline.protocol.errors import SetupError
from emberline.settings import Settings


def from_settings(settings: Settings, names: Iterable[str]) -> dict[str, str]:
    """A setting that was not given is passed empty, and so keeps its default."""
    given = settings.model_dump(include=settings.model_fields_set)
    return {name.title().replace("_", ""): _as_text(given.get(name, "")) for name in names}


def readable(partition: str, places: Iterable[str]) -> str:
    """The ARNs that a role needs to list and read these s3:// places."""
    arns = []
    for place in places:
        bucket, prefix = aws.split_s3_url(place)
        arns += [f"arn:{partition}:s3:::{bucket}", f"arn:{partition}:s3:::{bucket}/{prefix}*"]
    return ",".join(dict.fromkeys(arns))


def check_places(places: Iterable[str]) -> None:
    for place in places:
        if special := re.search(r"[*?$,]", place):
            raise SetupError(f"{place!r} cannot be granted to a role, where {special[0]!r} has a meaning.")


def _as_text(value: object) -> str:
    return ",".join(value) if isinstance(value, tuple) else str(value)
