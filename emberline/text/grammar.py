"""Structured outputs with llguidance: writes a grammar for a request's JSON schema, regex, choices or tool
calls, compiles it, and computes the token masks that hold the reply to it.
"""

import json
import re
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Self

from llguidance import LLMatcher, LLTokenizer, regex_to_lark

from emberline.protocol.base import Priority, invalid, unsupported
from emberline.protocol.chat import ChatRequest
from emberline.protocol.errors import InvalidRequest
from emberline.protocol.generation import Function, GenerationRequest, Structure
from emberline.text.grammar_child import fault_of, start_matcher
from emberline.text.grammar_sandbox import find_fault, on_deep_stack
from emberline.text.vocabulary import Vocabulary

# Flexible whitespace would let a model pad forever. But without it, llguidance expands all forced text in
# one step, which takes gigabytes for a long array of constants. So each separator allows an optional
# carriage return, which ends the run of forced text. `GrammarGuide.banned` keeps it from being sampled.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", \r?", "key_separator": ": \r?"}
_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}
# Matches a tool call up to the start of its arguments, in JSON or in Mistral's format.
_CALL_HEAD = re.compile(
    rb'"name":\s*"([\w.-]+)",\s*"(?:arguments|parameters)":\Z'
    rb"|\[TOOL_CALLS\]([\w.-]+)(?:\[CALL_ID\]\w+)?\[ARGS\]\Z"
)
_LONGEST_HEAD = 256
_SECONDS_PER_TOKEN = 0.1
_SECONDS_IN_HAND = 2.0


@dataclass
class CpuBudget:
    """Limits the CPU time for one request's masks, since all requests wait for them. Each token adds time."""

    seconds: float = _SECONDS_IN_HAND

    @contextmanager
    def spending(self, earned: float = 0) -> Iterator[None]:
        began = time.thread_time()
        yield
        self.seconds = min(_SECONDS_IN_HAND, self.seconds + earned - (time.thread_time() - began))


@dataclass
class GrammarGuide:
    """One sequence's state in a grammar. If `after` is set, the grammar starts after that token."""

    matcher: LLMatcher
    param: str
    after: int | None = None
    meanwhile: bytes | None = None  # the mask to use until then
    banned: int = 0  # a bitmask of tokens that are never allowed
    budget: CpuBudget = field(default_factory=CpuBudget)  # copies share it

    @property
    def is_complete(self) -> bool:
        return self.matcher.is_stopped()

    def copy(self) -> Self:
        return replace(self, matcher=self.matcher.deep_copy())

    def allowed(self) -> bytes | None:
        if self.budget.seconds < 0:
            return None  # `accept` will raise, whichever token is sampled
        if self.after is not None:
            return self.meanwhile
        with self.budget.spending(earned=_SECONDS_PER_TOKEN):
            mask = self.matcher.compute_bitmask()
        return (int.from_bytes(mask, "little") & ~self.banned).to_bytes(len(mask), "little")

    def accept(self, token: int) -> None:
        if self.budget.seconds < 0:
            limit = f"the limit of {_SECONDS_PER_TOKEN} s of CPU time for each token"
            raise unenforceable(self.param, f"following it takes more than {limit}")
        if self.after is not None:
            self.after = None if token == self.after else self.after
            return
        with self.budget.spending():
            if self.matcher.is_error() or not self.matcher.consume_token(token):
                raise unenforceable(self.param, fault_of(self.matcher))


class StrictCalls:
    """Constrains only the arguments of calls to `strict` functions. The rest of the reply is free."""

    def __init__(self, tokenizer: LLTokenizer, guides: dict[bytes, GrammarGuide]) -> None:
        self._tokenizer = tokenizer
        self._guides = guides  # by the function's name
        self._tail = b""
        self._inside: GrammarGuide | None = None

    def copy(self) -> Self:
        return type(self)(self._tokenizer, self._guides)

    def allowed(self) -> bytes | None:
        return self._inside.allowed() if self._inside else None

    def accept(self, token: int) -> None:
        if self._inside:
            self._inside.accept(token)
            self._inside = None if self._inside.is_complete else self._inside
            return
        self._tail = (self._tail + self._tokenizer.decode_bytes([token]))[-_LONGEST_HEAD:]
        if (head := _CALL_HEAD.search(self._tail)) and (guide := self._guides.get(head[1] or head[2])):
            self._inside, self._tail = guide.copy(), b""


class Grammars:
    """Compiles grammars for one tokenizer. Takes about a second to build. Compiling releases the GIL."""

    def __init__(self, vocabulary: Vocabulary, size: int, end_tokens: Collection[int], param: str) -> None:
        backend = getattr(vocabulary.tokenizer, "backend_tokenizer", None)
        if backend is None or not end_tokens:
            raise unsupported(param, "needs a model with a tokenizer.json and an end token")
        with vocabulary.encoding:
            definition = backend.to_str()
        size = max(size, len(vocabulary.tokenizer))
        self._tokenizer = LLTokenizer(definition, n_vocab=size, eos_token=sorted(end_tokens))
        # Ban end tokens during reasoning: a reply that ended there would have no structured output.
        endless = (1 << size) - 1 - sum(1 << token for token in end_tokens)
        self._endless = endless.to_bytes((size + 31) // 32 * 4, "little")
        self._returns = sum(1 << id for id in range(size) if b"\r" in self._tokenizer.decode_bytes([id]))

    def compile(self, lark: str, param: str, after: int | None = None, is_json: bool = True) -> GrammarGuide:
        """Compile in this process. The grammar must first have passed `find_fault` in the sandbox."""
        matcher = start_matcher(self._tokenizer, lark)
        if matcher.is_error():
            raise unenforceable(param, fault_of(matcher))
        return GrammarGuide(matcher, param, after, self._endless, banned=self._returns if is_json else 0)

    def compile_strict(self, larks: dict[str, str]) -> StrictCalls:
        guides = {name.encode(): self.compile(lark, "tools") for name, lark in larks.items()}
        return StrictCalls(self._tokenizer, guides)


def unenforceable(param: str, fault: str) -> InvalidRequest:
    return invalid(param, f"it cannot be enforced: {fault}")


def write_arguments(function: Function, *, in_json: bool) -> str:
    """The arguments' grammar. With `in_json` it adds the call's closing brace: "}}" is often one token."""
    return f'start: " "? {_arguments(function)}' + (' "}"' if in_json else "")


def write_grammar(structure: Structure | None, functions: list[Function], *, one_call: bool) -> str:
    """A grammar in llguidance's Lark syntax for a reply in `structure`, or for tool calls, one per line."""
    answer = _answer(structure) if structure else None
    if not functions:
        return f"start: {answer}"
    calls = "call" if one_call else r'call ("\n" call)*'
    start = f"{calls} | {answer}" if answer else calls
    return f"call: {' | '.join(map(_call, functions))}\nstart: {start}"


def _answer(structure: Structure) -> str:
    """The answer's expression. It comes last in the grammar, so definitions may follow it."""
    if structure.choice is not None:  # as one terminal, many choices cost the parser no more than one
        return f"CHOICE\nCHOICE: {' | '.join(map(_literal, structure.choice))}"
    if structure.regex is not None:
        return _regex(structure.regex)
    return _schema(structure.json_ or {})


def _call(function: Function) -> str:
    """One call, split into JSON tokens. A single literal would rule out answers that start the same way."""
    head = " ".join(map(_literal, ["{", '"name"', ": ", f'"{function.name}"', ", ", '"arguments"', ": "]))
    return f'{head} {_arguments(function)} "}}"'


def _arguments(function: Function) -> str:
    return _schema({"type": "object"} | (function.parameters or _NO_ARGUMENTS))


def _schema(schema: dict[str, Any]) -> str:
    return f"%json {json.dumps(schema | {'x-guidance': _JSON_STYLE})}"


def _regex(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, '')}/" if pattern else '""'


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


class Guides:
    """Builds the guide that holds a request's reply to its structured output or its tools."""

    def __init__(
        self, vocabulary: Vocabulary, size: int, end_tokens: Collection[int], *, calls_are_json: bool
    ) -> None:
        self._vocabulary = vocabulary
        self._size, self._end_tokens = size, end_tokens
        self._calls_are_json = calls_are_json
        self._built: Grammars | None = None
        self._building = threading.Lock()

    async def for_chat(
        self, request: ChatRequest, priority: Priority, after: int | None
    ) -> GrammarGuide | StrictCalls | None:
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
    ) -> GrammarGuide:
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
            self._built = self._built or Grammars(self._vocabulary, self._size, self._end_tokens, param)
            return self._built


async def _pass_trial(larks: list[str], param: str, priority: Priority) -> None:
    if fault := await find_fault(larks, priority):
        raise unenforceable(param, fault)
