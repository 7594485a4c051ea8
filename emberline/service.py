"""The one request path, shared by HTTP calls, Lambda events and batch lines."""

from emberline.backends import Backend
from emberline.backends.builtin import BuiltinBackend
from emberline.backends.fallback import FallbackBackend
from emberline.protocol.chat import ChatRequest
from emberline.protocol.events import Priority
from emberline.protocol.models import ModelNames
from emberline.protocol.reply import Reply
from emberline.settings import Settings

ENDPOINTS = {ChatRequest.path: ChatRequest}


class Service:
    def __init__(self, settings: Settings, backend: Backend | None = None) -> None:
        self.names = settings.names
        self.backend = backend or _choose_backend(settings)
        self._settings = settings

    async def prepare(
        self, request: ChatRequest, priority: Priority = Priority.LIVE, names: ModelNames | None = None
    ) -> Reply:
        """Raise every 4xx now, before a header is sent. The reply then only has to be read.

        A batch line brings the `names` under which its batch was accepted.
        """
        model = (names or self.names).resolve(request.model)
        request = request.model_copy(update={"model": model, **self._server_defaults(request)})
        return await self.backend.prepare(request, priority)

    def _server_defaults(self, request: ChatRequest) -> dict[str, float]:
        settings = self._settings
        defaults = {"temperature": settings.default_temperature, "top_p": settings.default_top_p}
        update = {
            name: value
            for name, value in defaults.items()
            if value is not None and getattr(request, name) is None
        }
        if cap := settings.max_output_tokens:
            field = "max_completion_tokens" if request.max_completion_tokens else "max_tokens"
            update[field] = min(cap, request.token_limit or cap)
        return update


def _choose_backend(settings: Settings) -> Backend:
    """The relays are imported only when used, since their HTTP and AWS clients slow down a start."""
    if settings.upstream_url:
        from emberline.backends.relay import upstream_backend

        return upstream_backend(settings, settings.upstream_url)
    if not settings.gpu_function:
        return BuiltinBackend(settings)
    from emberline.backends.function import function_backend

    patient = function_backend(settings, settings.gpu_function)
    if not settings.cpu_fallback:
        return patient
    hasty = function_backend(settings.model_copy(update={"wake_seconds": 0}), settings.gpu_function)
    return FallbackBackend(hasty, BuiltinBackend(settings, spare=True), patient)
