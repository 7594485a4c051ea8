"""One request's way through the built-in engine: messages to sequences, tokens to deltas."""

import asyncio
import secrets
from contextlib import suppress

from emberline.engine.loaded import LoadedModel
from emberline.engine.loop import Engine, Token
from emberline.engine.sequence import Sampling, Sequence
from emberline.protocol.chat import ChatRequest
from emberline.protocol.chat_reply import ChatReply
from emberline.protocol.errors import ApiError, InvalidRequest, Overloaded
from emberline.protocol.events import Events, Priority, Usage
from emberline.protocol.reply import Reply
from emberline.settings import Settings
from emberline.text.choice import ChoiceText
from emberline.text.prompt import ChatFormat


class Generator:
    def __init__(self, engine: Engine, model: LoadedModel, settings: Settings) -> None:
        self.engine = engine
        self._model = model
        self._settings = settings
        self._format = ChatFormat(model.tokenizer)
        self._live: set[Sequence] = set()

    async def prepare(self, request: ChatRequest, priority: Priority) -> Reply:
        prompt = await asyncio.to_thread(self._format.encode, request.messages)
        sampling = self._sampling(request, len(prompt))
        if (
            priority is Priority.LIVE
            and len(self._live) >= self._settings.max_running + self._settings.max_waiting
        ):
            raise Overloaded(
                "Too many requests are waiting for the model. Try again shortly.", code="overloaded"
            )
        sequences = [Sequence(prompt, sampling, choice, priority) for choice in range(request.n)]
        stops = [*request.stop, *self._format.stops]
        texts = {
            choice: ChoiceText(choice, self._format.decode, prompt, stops) for choice in range(request.n)
        }
        return ChatReply(request, self._events(sequences, texts))

    async def _events(self, sequences: list[Sequence], unfinished: dict[int, ChoiceText]) -> Events:
        tokens = self._submit(sequences)
        written = 0
        try:
            while unfinished:
                token = await tokens.get()
                if isinstance(token, ApiError):
                    raise token
                if token.choice not in unfinished:
                    continue  # the engine was a step ahead of a stop string
                written += 1
                delta = unfinished[token.choice].push(token.id, token.finish_reason)
                if delta.finish_reason:
                    del unfinished[token.choice]
                    self._withdraw(sequences[token.choice])
                yield delta
        finally:
            for choice in unfinished:
                self._withdraw(sequences[choice])
        yield Usage(sequences[0].prompt_length, written, sequences[0].cached_tokens or 0)

    def _submit(self, sequences: list[Sequence]) -> asyncio.Queue[Token | ApiError]:
        loop = asyncio.get_running_loop()
        tokens: asyncio.Queue[Token | ApiError] = asyncio.Queue()

        def deliver(token: Token | ApiError) -> None:
            with suppress(RuntimeError):  # the caller's loop has closed
                loop.call_soon_threadsafe(tokens.put_nowait, token)

        self._live.update(sequence for sequence in sequences if sequence.priority is Priority.LIVE)
        self.engine.submit(sequences, deliver)
        return tokens

    def _withdraw(self, sequence: Sequence) -> None:
        self._live.discard(sequence)
        self.engine.cancel(sequence)

    def _sampling(self, request: ChatRequest, prompt_length: int) -> Sampling:
        model = self._model
        room = model.context_length - prompt_length
        if not prompt_length:
            raise InvalidRequest("These messages make an empty prompt.", param="messages")
        if room < 1:
            raise InvalidRequest(
                f"This model's maximum context length is {model.context_length} tokens. However, your "
                f"messages resulted in {prompt_length} tokens, which leaves no room for a reply.",
                param="messages",
                code="context_length_exceeded",
            )
        if (highest := max(request.logit_bias, default=0)) >= model.vocabulary_size:
            raise InvalidRequest(
                f"'logit_bias' names token {highest}, but the model's end at {model.vocabulary_size - 1}.",
                param="logit_bias",
                code="invalid_value",
            )
        return Sampling(
            max_tokens=min(room, request.token_limit or room),
            temperature=_first_given(request.temperature, model.temperature),
            top_p=_first_given(request.top_p, model.top_p),
            frequency_penalty=request.frequency_penalty,
            presence_penalty=request.presence_penalty,
            logit_bias=request.logit_bias,
            seed=secrets.randbits(64) if request.seed is None else request.seed,
            end_tokens=model.end_tokens,
        )


def _first_given(*values: float | None) -> float:
    """OpenAI's default for both temperature and top_p is 1."""
    return next((value for value in values if value is not None), 1)
