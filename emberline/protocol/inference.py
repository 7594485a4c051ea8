"""`/inference` and `/inference_stream`, the API of simple transformers servers, translated to completions."""

from contextlib import aclosing
from typing import Any

from pydantic import Field, model_validator

from emberline.protocol.base import Chunks, Json, Reply, RequestModel, Text
from emberline.protocol.completions import CompletionRequest
from emberline.protocol.generation import TranslatedRequest


class Parameters(RequestModel):
    max_tokens: int = 200
    top_k: int = 30
    top_p: float = 0.85
    temperature: float = 0.35
    repetition_penalty: float = 1.2
    seed: int = 0

    @model_validator(mode="before")
    @classmethod
    def _zero_means_default(cls, data: Any) -> Any:
        return {name: value for name, value in data.items() if value != 0} if isinstance(data, dict) else data


class InferenceRequest(TranslatedRequest):
    path = "/inference"

    prompt: Text
    parameters: Parameters = Field(default_factory=Parameters)

    def translate(self) -> CompletionRequest:
        fields = {"model": self.model, "prompt": self.prompt, "stream": self.stream}
        return CompletionRequest.parse(fields | self.parameters.model_dump())

    def own_name(self, param: str) -> str:
        return f"parameters.{param}" if param in Parameters.model_fields else param

    def translate_back(self, reply: Reply, model: str) -> Reply:
        return _InferenceReply(self.prompt, reply)


class _InferenceReply(Reply):
    def __init__(self, prompt: str, completion: Reply) -> None:
        self._prompt = prompt
        self._completion = completion
        self.headers = completion.headers

    async def chunks(self) -> Chunks:
        async with aclosing(self._completion.chunks()) as chunks:
            async for chunk in chunks:
                data = [
                    {
                        "delta": {"content": choice["text"]},
                        "logprobs": None,
                        "index": choice["index"],
                        "finish_reason": choice["finish_reason"],
                    }
                    for choice in chunk["choices"]
                ]
                yield {"code": 200, "message": "success", "data": data}

    async def whole(self) -> Json:
        return {"result": self._prompt + (await self._completion.whole())["choices"][0]["text"]}
