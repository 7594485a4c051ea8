"""The guide that holds a request's reply to its structure or its tools."""

import threading

from emberline.engine.loaded import LoadedModel
from emberline.protocol.chat import ChatRequest
from emberline.protocol.deltas import Priority
from emberline.protocol.generation import GenerationRequest
from emberline.text.grammar import Grammars, Guide, StrictCalls, unenforceable, write_arguments, write_grammar
from emberline.text.grammar_sandbox import find_fault, on_deep_stack
from emberline.text.vocabulary import Vocabulary


class Guides:
    def __init__(self, vocabulary: Vocabulary, model: LoadedModel, *, calls_are_json: bool) -> None:
        self._vocabulary = vocabulary
        self._model = model
        self._calls_are_json = calls_are_json
        self._built: Grammars | None = None
        self._building = threading.Lock()

    async def for_chat(
        self, request: ChatRequest, priority: Priority, after: int | None
    ) -> Guide | StrictCalls | None:
        if request.is_guided:
            return await self.for_reply(request, priority, after)
        strict = [function for function in request.callable if function.strict]
        if not strict:
            return None
        larks = {each.name: write_arguments(each, in_json=self._calls_are_json) for each in strict}
        await _pass_trial(list(larks.values()), "tools", priority)
        return await on_deep_stack(lambda: self._grammars("tools").compile_strict(larks))

    async def for_reply(
        self, request: GenerationRequest, priority: Priority, after: int | None = None
    ) -> Guide:
        param = "structured_outputs" if request.structured_outputs else "response_format"
        if not isinstance(request, ChatRequest):
            lark = write_grammar(request.structure, [], one_call=True)
        elif request.must_call:
            lark, param = write_grammar(None, request.callable, one_call=request.one_call), "tools"
        else:
            lark = write_grammar(request.structure, request.callable, one_call=request.one_call)
        is_json = not request.structure or request.structure.json_ is not None
        await _pass_trial([lark], param, priority)
        return await on_deep_stack(lambda: self._grammars(param).compile(lark, param, after, is_json))

    def _grammars(self, param: str) -> Grammars:
        with self._building:
            model = self._model
            self._built = self._built or Grammars(
                self._vocabulary, model.vocabulary_size, model.end_tokens, param
            )
            return self._built


async def _pass_trial(larks: list[str], param: str, priority: Priority) -> None:
    if fault := await find_fault(larks, priority):
        raise unenforceable(param, fault)
