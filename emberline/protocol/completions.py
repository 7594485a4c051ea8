"""The text completion request."""

from typing import Self

from pydantic import Field, model_validator

from emberline.protocol.base import Text
from emberline.protocol.generation import MAX_TOP_LOGPROBS, GenerationRequest
from emberline.protocol.request import MAX_INPUTS, Prompts, invalid


class CompletionRequest(GenerationRequest):
    path = "/v1/completions"
    smallest = {"prompt": "Hi", "max_tokens": 1}

    prompt: Prompts
    suffix: Text = ""
    max_tokens: int = Field(16, ge=0)
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)

    @model_validator(mode="after")
    def _check_prompts(self) -> Self:
        if len(self.prompt) * self.samples > MAX_INPUTS:
            raise invalid("n", f"prompts times choices must be at most {MAX_INPUTS}")
        if self.suffix and (self.echo or not all(isinstance(prompt, str) for prompt in self.prompt)):
            raise invalid("suffix", "it goes only with prompts that are text, and without 'echo'")
        return self

    @property
    def ranks(self) -> int | None:
        return self.logprobs
