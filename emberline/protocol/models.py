"""The served model's names, its fingerprint, and the reply types of `/v1/models`."""

from typing import Literal

from pydantic import BaseModel

from emberline.protocol.errors import NotFound


class ModelNames(BaseModel, frozen=True):
    id: str
    aliases: tuple[str, ...] = ()

    @property
    def listed(self) -> list[str]:
        return list(dict.fromkeys([self.id, *(alias for alias in self.aliases if alias != "*")]))

    def resolve(self, asked: str | None) -> str:
        """The model name for the reply: the one requested, or else `id`. Raises if it is not served."""
        if not asked:
            return self.id
        if "*" in self.aliases or asked in self.listed or asked == self.id.rpartition("/")[2]:
            return asked
        raise NotFound(
            f"The model {asked!r} is not served here. Served: {', '.join(self.listed)}.",
            param="model",
            code="model_not_found",
        )


class Fingerprint(BaseModel, frozen=True):
    """A short hash of each thing that affects the model's answers. Parts that are unknown are omitted."""

    version: Literal[1] = 1
    parts: dict[str, str]

    def __or__(self, other: "Fingerprint") -> "Fingerprint":
        return Fingerprint(parts=self.parts | other.parts)

    def changes_since(self, earlier: "Fingerprint") -> list[str]:
        return [name for name, value in self.parts.items() if earlier.parts.get(name, value) != value]


class ModelCard(BaseModel):
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "emberline"


class ModelList(BaseModel):
    object: Literal["list"] = "list"
    data: list[ModelCard]
