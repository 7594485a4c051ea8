"""Holds a reply to a schema, a regex, a list of answers or a tool call, with llguidance."""

import json
import re
from collections.abc import Collection
from typing import Any, Self

from llguidance import LLMatcher, LLTokenizer, regex_to_lark

from emberline.protocol.errors import ApiError
from emberline.protocol.request import invalid, unsupported
from emberline.protocol.structure import Function, Structure
from emberline.text.vocabulary import Vocabulary

# Free white space would let a model pad for ever.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}
# All of a call before its arguments, in JSON or as Mistral writes it.
_CALL_HEAD = re.compile(
    rb'"name":\s*"([\w.-]+)",\s*"(?:arguments|parameters)":\Z'
    rb"|\[TOOL_CALLS\]([\w.-]+)(?:\[CALL_ID\]\w+)?\[ARGS\]\Z"
)
_LONGEST_HEAD = 256


class Guide:
    """One sequence's way through a grammar. With `after`, the grammar begins behind that token."""

    def __init__(self, matcher: LLMatcher, after: int | None = None, meanwhile: bytes | None = None) -> None:
        self._matcher = matcher
        self._after = after
        self._meanwhile = meanwhile

    @property
    def is_complete(self) -> bool:
        return self._matcher.is_stopped()

    def copy(self) -> Self:
        return type(self)(self._matcher.deep_copy(), self._after, self._meanwhile)

    def allowed(self) -> bytes | None:
        return self._matcher.compute_bitmask() if self._after is None else self._meanwhile

    def accept(self, token: int) -> None:
        if self._after is not None:
            self._after = None if token == self._after else self._after
        elif self._matcher.is_error() or not self._matcher.consume_token(token):
            reason = _first_line(self._matcher.get_error())
            raise ApiError(f"The reply cannot be held to its structure: {reason}")


class StrictCalls:
    """Leaves a reply free, but for the arguments of each call to a strict function."""

    def __init__(self, tokenizer: LLTokenizer, guides: dict[bytes, Guide]) -> None:
        self._tokenizer = tokenizer
        self._guides = guides  # by the function's name
        self._tail = b""
        self._inside: Guide | None = None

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
    """Takes about a second to build. llguidance lets go of the GIL while it compiles."""

    def __init__(self, vocabulary: Vocabulary, size: int, end_tokens: Collection[int], param: str) -> None:
        backend = getattr(vocabulary.tokenizer, "backend_tokenizer", None)
        if backend is None or not end_tokens:
            raise unsupported(param, "needs a model with a tokenizer.json and an end token")
        with vocabulary.encoding:
            definition = backend.to_str()
        size = max(size, len(vocabulary.tokenizer))
        self._tokenizer = LLTokenizer(definition, n_vocab=size, eos_token=sorted(end_tokens))
        # A reply that ended in its thought would finish with no structure at all.
        endless = (1 << size) - 1 - sum(1 << token for token in end_tokens)
        self._endless = endless.to_bytes((size + 31) // 32 * 4, "little")

    def compile(self, lark: str, param: str, after: int | None = None) -> Guide:
        matcher = LLMatcher(self._tokenizer, LLMatcher.grammar_from_lark(lark), log_level=0)
        matcher.compute_bitmask()  # some faults show only on first use
        if matcher.is_error():
            raise invalid(param, f"it cannot be enforced: {_first_line(matcher.get_error())}")
        return Guide(matcher, after, self._endless)

    def compile_strict(self, functions: list[Function], *, in_json: bool) -> StrictCalls:
        """Where the whole call is `in_json`, its last brace goes along, as one token often holds both."""
        guides = {}
        for function in functions:
            lark = f'start: " "? {_arguments(function)}' + (' "}"' if in_json else "")
            guides[function.name.encode()] = self.compile(lark, "tools")
        return StrictCalls(self._tokenizer, guides)


def write_grammar(structure: Structure | None, functions: list[Function], *, one_call: bool) -> str:
    """In llguidance's Lark: a reply in that structure, or calls to those functions, a line each."""
    starts = [_answer(structure)] if structure else []
    if not functions:
        return f"start: {starts[0]}"
    starts.append("call" if one_call else r'call ("\n" call)*')
    return f"start: {' | '.join(starts)}\ncall: {' | '.join(map(_call, functions))}"


def _answer(structure: Structure) -> str:
    if structure.choice is not None:
        return " | ".join(map(_literal, structure.choice))
    if structure.regex is not None:
        return _regex(structure.regex)
    return _schema(structure.json_ or {})


def _call(function: Function) -> str:
    """In JSON's own pieces. As one literal, its head would shut out every answer that begins like it."""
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


def _first_line(error: str) -> str:
    return error.strip().partition("\n")[0][:300].rstrip(".")
