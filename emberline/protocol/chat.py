"""The chat completion request."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from emberline.protocol.base import Text
from emberline.protocol.generation import MAX_TOP_LOGPROBS, GenerationRequest
from emberline.protocol.messages import Message
from emberline.protocol.request import invalid
from emberline.protocol.structure import MAX_TOOLS, Function, JsonObject, NamedFunction, NamedTool, Tool

MAX_MESSAGES = 4096

_InOrder = Field(union_mode="left_to_right")


class ChatRequest(GenerationRequest):
    path = "/v1/chat/completions"
    smallest = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
    unsupported = GenerationRequest.unsupported | {
        "modalities": (["text"],),
        "audio": (),
        "moderation": (),
        "verbosity": ("medium",),
        "web_search_options": (),
        "chat_template": (),
        "documents": ([],),
    }

    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    tools: list[Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Annotated[Literal["none", "auto", "required"] | NamedTool, _InOrder] = "auto"
    parallel_tool_calls: bool = True
    functions: list[Function] = Field([], max_length=MAX_TOOLS)
    function_call: Annotated[Literal["none", "auto"] | NamedFunction, _InOrder] = "auto"
    reasoning_effort: Text | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: JsonObject = {}

    @model_validator(mode="after")
    def _check_tools_and_logprobs(self) -> Self:
        names = [function.name for function in self.offered]
        if self.tools and self.functions:
            raise invalid("functions", "give either 'tools' or 'functions'")
        if len(set(names)) < len(names):
            raise invalid("functions" if self.functions else "tools", "two of them have the same name")
        if self.tool_choice == "required" and not names:
            raise invalid("tool_choice", "there are no 'tools' to call")
        if self.named and self.named not in names:
            param = "tool_choice" if isinstance(self.tool_choice, NamedTool) else "function_call"
            raise invalid(param, f"no function on offer is named {self.named!r}")
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "it needs 'logprobs' to be true")
        return self

    @property
    def token_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    @property
    def ranks(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    @property
    def continues(self) -> bool:
        """Whether the reply goes on with the last message, under its role."""
        return self.continue_final_message or not self.add_generation_prompt

    @property
    def offered(self) -> list[Function]:
        return [tool.function for tool in self.tools] or self.functions

    @property
    def named(self) -> str | None:
        if isinstance(self.tool_choice, NamedTool):
            return self.tool_choice.function.name
        return self.function_call.name if isinstance(self.function_call, NamedFunction) else None

    @property
    def callable(self) -> list[Function]:
        if "none" in (self.tool_choice, self.function_call):
            return []
        return [function for function in self.offered if self.named in (None, function.name)]

    @property
    def must_call(self) -> bool:
        return bool(self.callable) and (self.tool_choice == "required" or self.named is not None)

    @property
    def one_call(self) -> bool:
        return bool(self.functions or self.named) or not self.parallel_tool_calls

    @property
    def is_guided(self) -> bool:
        return self.must_call or super().is_guided
