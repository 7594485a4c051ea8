"""What a call must pass before the engine or the tokenizer spends anything on it."""

from collections.abc import Iterator
from contextlib import aclosing, contextmanager
from weakref import WeakKeyDictionary

from emberline.protocol.base import BackendRequest, Chunks, Json, Priority, Prompt, Reply, too_long
from emberline.protocol.chat import ChatRequest
from emberline.protocol.completions import CompletionRequest
from emberline.protocol.embeddings import EmbeddingRequest
from emberline.protocol.errors import Overloaded, TooLarge

CHARACTERS_PER_TOKEN = 32  # text averages four
_ALWAYS_TOKENIZED = 100_000  # characters: that is quick, and an exact count makes the better error
MAX_TEXT_CHARACTERS = 4_000_000  # of all prompts in a request

Places = WeakKeyDictionary[Reply, int]


class WaitingLine:
    """Counts the sequences of live calls from the moment that they are accepted, read yet or not."""

    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._places: Places = WeakKeyDictionary()  # weak, so that a reply that is never read gives them up
        self._arriving = 0

    def check_room(self, priority: Priority, others: int = 0) -> None:
        if priority is Priority.LIVE and sum(self._places.values()) + others >= self._slots:
            raise Overloaded(
                "Too many requests are waiting for the model. Try again shortly.", code="overloaded"
            )

    @contextmanager
    def arriving(self, priority: Priority) -> Iterator[None]:
        """Bounds the calls that wait for the model to load, or for the tokenizer."""
        self.check_room(priority, self._arriving)
        self._arriving += priority is Priority.LIVE
        try:
            yield
        finally:
            self._arriving -= priority is Priority.LIVE

    def seat(self, request: BackendRequest, priority: Priority, reply: Reply) -> Reply:
        if priority is not Priority.LIVE:
            return reply
        seated = _Seated(reply, self._places)
        self._places[seated] = max(1, len(_prompts(request))) * getattr(request, "samples", 1)
        return seated


class _Seated(Reply):
    def __init__(self, reply: Reply, places: Places) -> None:
        self.headers = reply.headers
        self._reply, self._places = reply, places

    async def chunks(self) -> Chunks:
        try:
            async with aclosing(self._reply.chunks()) as chunks:
                async for chunk in chunks:
                    yield chunk
        finally:
            del self._places[self]

    async def whole(self) -> Json:
        try:
            return await self._reply.whole()
        finally:
            del self._places[self]


def check_text_size(request: BackendRequest, context_length: int) -> None:
    """Tokenizing a huge text takes many times its size in memory, while all other calls wait their turn."""
    param, sizes = _text_sizes(request)
    longest = max(_ALWAYS_TOKENIZED, CHARACTERS_PER_TOKEN * context_length)
    if (size := max(sizes, default=0)) > longest:
        raise too_long(param, f"{size:,} characters", context_length)
    if sum(sizes) > (most := max(longest, MAX_TEXT_CHARACTERS)):
        message = f"'{param}' holds more than {most:,} characters in all. Split it, or use a batch."
        raise TooLarge(message, param=param, code="request_too_large")


def _text_sizes(request: BackendRequest) -> tuple[str, list[int]]:
    if isinstance(request, ChatRequest):
        parts = (*request.messages, *request.callable)
        images = sum(len(url) for message in request.messages for url in message.image_urls)
        return "messages", [sum(len(part.model_dump_json(exclude_unset=True)) for part in parts) - images]
    suffix = len(getattr(request, "suffix", ""))
    sizes = [len(prompt) + suffix for prompt in _prompts(request)]
    return "input" if isinstance(request, EmbeddingRequest) else "prompt", sizes


def _prompts(request: BackendRequest) -> list[Prompt]:
    if isinstance(request, CompletionRequest):
        return request.prompt
    return request.input if isinstance(request, EmbeddingRequest) else []
