"""The routes that the model answers, and the ones that describe it."""

import time

from fastapi import APIRouter, Request, Response

from emberline.model.spec.fingerprint import fingerprint_of
from emberline.protocol.chat import ChatRequest
from emberline.protocol.completions import CompletionRequest
from emberline.protocol.embeddings import EmbeddingRequest
from emberline.protocol.errors import Unavailable
from emberline.protocol.inference import InferenceRequest
from emberline.protocol.models import Fingerprint, ModelCard, ModelList, ModelNames
from emberline.protocol.responses import ResponsesRequest
from emberline.service import Service
from handler.http.sse import CHUNKS, EVENTS, LINES
from handler.replies import respond


def inference_routes(service: Service) -> APIRouter:
    router = APIRouter()
    started = int(time.time())
    any_name = ModelNames(id=service.names.id, aliases=("*",))

    @router.post(ChatRequest.path)
    async def chat(body: ChatRequest, request: Request) -> Response:
        return await respond(request, service.prepare(body), body.stream and CHUNKS)

    @router.post(CompletionRequest.path)
    async def complete(body: CompletionRequest, request: Request) -> Response:
        return await respond(request, service.prepare(body), body.stream and CHUNKS)

    @router.post(ResponsesRequest.path)
    async def create_response(body: ResponsesRequest, request: Request) -> Response:
        return await respond(request, service.prepare(body), body.stream and EVENTS)

    @router.post(EmbeddingRequest.path)
    async def embed(body: EmbeddingRequest, request: Request) -> Response:
        return await respond(request, service.prepare(body), False)

    @router.post("/chat/completions")
    async def plain_chat(body: ChatRequest, request: Request) -> Response:
        return await respond(request, service.prepare(body, names=any_name), body.stream and CHUNKS)

    @router.post(InferenceRequest.path)
    async def infer(body: InferenceRequest, request: Request) -> Response:
        whole = body.model_copy(update={"stream": False})
        return await respond(request, service.prepare(whole, names=any_name), False)

    @router.post("/inference_stream")
    async def infer_in_lines(body: InferenceRequest, request: Request) -> Response:
        streamed = body.model_copy(update={"stream": True})
        return await respond(request, service.prepare(streamed, names=any_name), LINES)

    @router.get("/v1/models")
    async def list_models() -> ModelList:
        return ModelList(data=[ModelCard(id=name, created=started) for name in service.names.listed])

    @router.get("/v1/models/{name:path}")
    async def get_model(name: str) -> ModelCard:
        return ModelCard(id=service.names.resolve(name), created=started)

    @router.get("/v1/fingerprint")
    def fingerprint() -> Fingerprint:  # not async: it may read files, or call the hub or the upstream
        taken = service.fingerprinter.take(is_loaded=service.backend.is_ready)
        return fingerprint_of(model_name=service.names.id) | taken

    @router.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @router.get("/ready")
    async def ready() -> dict[str, str]:
        if not service.backend.is_ready:
            raise Unavailable("The model is not loaded yet.", code="model_loading")
        return {"status": "ready"}

    return router
