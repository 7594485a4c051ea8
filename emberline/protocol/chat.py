"""The chat completion request."""

from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, field_validator, model_validator

from emberline.protocol.base import RequestModel, Text
from emberline.protocol.errors import InvalidRequest
from emberline.protocol.messages import Message

# Fields that would change the answer and are not honoured, with the values that ask for nothing.
UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "logprobs": (False, "false"),
    "top_logprobs": (0,),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "audio": (),
    "moderation": (),
    "reasoning_effort": ("none",),
    "verbosity": ("medium",),
    "web_search_options": (),
    "top_k": (0, -1),
    "min_p": (0,),
    "typical_p": (1,),
    "repetition_penalty": (1,),
    "no_repeat_ngram_size": (0,),
    "best_of": (1,),
    "ignore_eos": (False, "false"),
    "echo": (False, "false"),
    "add_generation_prompt": (True, "true"),
    "continue_final_message": (False, "false"),
    "chat_template": (),
    "chat_template_kwargs": ({},),
}


class StreamOptions(RequestModel):
    include_usage: bool = False


class ChatRequest(RequestModel):
    path: ClassVar[str] = "/v1/chat/completions"

    model: Text | None = None
    messages: list[Message] = Field(min_length=1)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1, le=128)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    stop: list[Text] = []
    seed: int | None = None
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    presence_penalty: float = Field(0, ge=-2, le=2)
    logit_bias: dict[Annotated[int, Field(ge=0)], Annotated[float, Field(ge=-100, le=100)]] = {}

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, data: Any) -> Any:
        if isinstance(data, dict):
            for name, harmless in UNSUPPORTED.items():
                if data.get(name) not in (None, *harmless):
                    raise InvalidRequest(
                        f"'{name}' is not supported by this server.", param=name, code="unsupported_parameter"
                    )
        return data

    @field_validator("stop", mode="before", json_schema_input_type=str | list[str])
    @classmethod
    def _one_or_many(cls, stop: object) -> object:
        return [stop] if isinstance(stop, str) else stop

    @property
    def token_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    @classmethod
    def harmless(cls) -> Self:
        return cls.parse({"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1})
