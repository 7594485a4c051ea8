"""Turns chat and completion requests into prompts. It is slow at times, so it runs off the event loop."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from emberline.engine.loaded import LoadedModel
from emberline.protocol.chat import ChatRequest
from emberline.protocol.completions import CompletionRequest
from emberline.protocol.generation import GenerationRequest
from emberline.protocol.request import unsupported
from emberline.settings import Settings
from emberline.text.markup import Markup
from emberline.text.prompt import ChatFormat, refusals
from emberline.text.turns import role_of
from emberline.text.vocabulary import Vocabulary

if TYPE_CHECKING:
    from emberline.text.grammar import Grammars, Guide, StrictCalls


@dataclass
class Prompt:
    tokens: list[int]
    stops: list[str]
    echo: str | None = None  # text that each choice starts with; None: the tokens', or nothing
    images: Mapping[str, Any] | None = None
    guide: "Guide | StrictCalls | None" = None
    markup: Markup = field(default_factory=Markup)
    markers: set[int] = field(default_factory=set)


class Prompter:
    def __init__(self, model: LoadedModel, settings: Settings) -> None:
        self.vocabulary = Vocabulary(model.tokenizer)
        self._model = model
        self._role = settings.response_role
        self._format = ChatFormat(self.vocabulary, settings.chat_template)
        self._built: Grammars | None = None
        self._building = threading.Lock()

    def role(self, request: ChatRequest) -> str:
        return role_of(request.messages[-1]) if request.continues else self._role

    def for_chat(self, request: ChatRequest) -> list[Prompt]:
        tokens, images = self._encode(request)
        markup, last = self._format.markup(request, tokens), request.messages[-1]
        guide = self._chat_guide(request, markup)
        stops = [] if request.is_guided else [*request.stop, *self._format.stops]
        echo = last.text if request.echo and role_of(last) == self.role(request) else ""
        return [Prompt(tokens, stops, echo, images, guide, markup, self._format.markers(markup))]

    def for_completion(self, request: CompletionRequest) -> list[Prompt]:
        guide = self._guide(request) if request.structure else None
        prompts = []
        for prompt in request.prompt:
            if not isinstance(prompt, str):
                tokens, text = prompt, None
            elif request.suffix:
                tokens, text = self.vocabulary.encode_gap(prompt, request.suffix), prompt
            else:
                tokens, text = self.vocabulary.encode_prompt(prompt), prompt
            prompts.append(Prompt(tokens, request.stop, text if request.echo else "", guide=guide))
        return prompts

    def _encode(self, request: ChatRequest) -> tuple[list[int], Mapping[str, Any] | None]:
        urls = [url for message in request.messages for url in message.image_urls]
        if not urls:
            return self._format.encode(request), None
        if self._model.read_images is None:
            raise unsupported("messages", "holds an image, and this model reads only text")
        with refusals():
            return self._model.read_images(self._format.arguments(request), urls)

    def _chat_guide(self, request: ChatRequest, markup: Markup) -> "Guide | StrictCalls | None":
        if request.is_guided:
            return self._guide(request, self.vocabulary.added.get(markup.thinking_until or ""))
        if strict := [function for function in request.callable if function.strict]:
            return self._grammars("tools").compile_strict(strict, in_json=self._format.calls_are_json)
        return None

    def _guide(self, request: GenerationRequest, after: int | None = None) -> "Guide":
        from emberline.text.grammar import write_grammar

        param = "structured_outputs" if request.structured_outputs else "response_format"
        if not isinstance(request, ChatRequest):
            lark = write_grammar(request.structure, [], one_call=True)
        elif request.must_call:
            lark, param = write_grammar(None, request.callable, one_call=request.one_call), "tools"
        else:
            lark = write_grammar(request.structure, request.callable, one_call=request.one_call)
        return self._grammars(param).compile(lark, param, after)

    def _grammars(self, param: str) -> "Grammars":
        from emberline.text.grammar import Grammars

        with self._building:
            model = self._model
            self._built = self._built or Grammars(
                self.vocabulary, model.vocabulary_size, model.end_tokens, param
            )
            return self._built
