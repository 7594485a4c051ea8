"""The routes that the model answers, and the ones that describe it."""

import time

from fastapi import APIRouter, Request, Response

from emberline.protocol.chat import ChatRequest
from emberline.protocol.errors import Unavailable
from emberline.protocol.models import ModelCard, ModelList
from emberline.service import Service
from handler.replies import respond


def inference_routes(service: Service) -> APIRouter:
    router = APIRouter()
    started = int(time.time())

    @router.post("/v1/chat/completions")
    async def chat(body: ChatRequest, request: Request) -> Response:
        return await respond(request, service.prepare(body), stream=body.stream)

    @router.get("/v1/models")
    async def list_models() -> ModelList:
        return ModelList(data=[ModelCard(id=name, created=started) for name in service.names.listed])

    @router.get("/v1/models/{name:path}")
    async def get_model(name: str) -> ModelCard:
        return ModelCard(id=service.names.resolve(name), created=started)

    @router.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @router.get("/ready")
    async def ready() -> dict[str, str]:
        if not service.backend.is_ready:
            raise Unavailable("The model is not loaded yet.", code="model_loading")
        return {"status": "ready"}

    return router
