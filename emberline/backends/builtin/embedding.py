"""Embeddings on the built-in engine: each input is a sequence that ends after its prefill."""

import asyncio
import math

from emberline.backends.builtin.engine_client import EngineClient
from emberline.engine.runner import Embedding, LoadedModel
from emberline.engine.sequence import Sampling, Sequence
from emberline.protocol.base import BackendRequest, Chunks, Json, Priority, Prompt, Reply, invalid
from emberline.protocol.embeddings import EmbeddingRequest
from emberline.protocol.errors import InvalidRequest
from emberline.text.vocabulary import Vocabulary


class Embedder:
    def __init__(self, engine: EngineClient, model: LoadedModel, embedding: Embedding) -> None:
        self._engine = engine
        self._embedding = embedding
        self._vocabulary = Vocabulary(model.tokenizer)

    async def prepare(self, request: BackendRequest, priority: Priority) -> Reply:
        if not isinstance(request, EmbeddingRequest):
            message = f"This is an embedding model: it serves {EmbeddingRequest.path} and nothing else."
            raise InvalidRequest(message, param="model", code="unsupported_route")
        if (request.dimensions or 0) > self._embedding.size:
            raise invalid("dimensions", f"this model has {self._embedding.size}, so ask for no more")
        inputs = await asyncio.to_thread(lambda: list(map(self._encode, request.input)))
        for tokens in inputs:
            self._engine.check_prompt(tokens, "input", needs_reply=False)
        sequences = [Sequence(tokens, Sampling(max_tokens=1), priority=priority) for tokens in inputs]
        return _Vectors(request, self._engine, sequences, self._embedding)

    def _encode(self, prompt: Prompt) -> list[int]:
        return self._vocabulary.encode(self._embedding.prefix + prompt) if isinstance(prompt, str) else prompt


class _Vectors(Reply):
    def __init__(
        self, request: EmbeddingRequest, engine: EngineClient, sequences: list[Sequence], embedding: Embedding
    ) -> None:
        self._request = request
        self._engine = engine
        self._sequences = sequences
        self._is_normalized = embedding.is_normalized

    async def chunks(self) -> Chunks:
        yield await self.whole()

    async def whole(self) -> Json:
        with self._engine.running(self._sequences) as run:
            while run.unfinished:
                run.end((await run.next()).sequence)
        vectors = [self._shorten(sequence.embedding) for sequence in self._sequences]
        return self._request.body(vectors, sum(sequence.prompt_length for sequence in self._sequences))

    def _shorten(self, vector: list[float]) -> list[float]:
        vector = vector[: self._request.dimensions]
        length = math.hypot(*vector) if self._is_normalized else 0
        return [number / length for number in vector] if length else vector
