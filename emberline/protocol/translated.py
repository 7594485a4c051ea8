"""Requests that are another request in disguise. They work with every backend, relays too."""

from abc import ABC, abstractmethod

from emberline.protocol.generation import GenerationRequest
from emberline.protocol.reply import Reply
from emberline.protocol.request import ModelRequest


class TranslatedRequest(ModelRequest, ABC):
    @abstractmethod
    def translate(self) -> GenerationRequest: ...

    @abstractmethod
    def translate_back(self, reply: Reply, model: str) -> Reply: ...

    @abstractmethod
    def own_name(self, param: str) -> str:
        """What this request calls a field of its translation."""
