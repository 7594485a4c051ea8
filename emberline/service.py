"""The one request path, shared by HTTP calls, Lambda events and batch lines."""

from emberline.backends import Backend
from emberline.backends.builtin import BuiltinBackend
from emberline.protocol.chat import ChatRequest
from emberline.protocol.chat_reply import ChatReply
from emberline.protocol.events import Priority
from emberline.protocol.models import ModelNames
from emberline.settings import Settings

ENDPOINTS = {"/v1/chat/completions": ChatRequest}


class Service:
    def __init__(self, settings: Settings, backend: Backend | None = None) -> None:
        self.names = settings.names
        self.backend = backend or BuiltinBackend(settings)

    async def prepare(
        self, request: ChatRequest, priority: Priority = Priority.LIVE, names: ModelNames | None = None
    ) -> ChatReply:
        """Raise every 4xx now, before a header is sent. The reply then only has to be read.

        A batch line brings the `names` under which its batch was accepted.
        """
        model = (names or self.names).resolve(request.model)
        return ChatReply(request, model, await self.backend.prepare(request, priority))
