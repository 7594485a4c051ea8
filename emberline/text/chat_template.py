"""A chat request as the token ids of a prompt, and what to expect of its reply."""

import inspect
import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

from jinja2 import TemplateError

from emberline.protocol.chat import ChatRequest
from emberline.protocol.errors import InvalidRequest
from emberline.protocol.request import invalid, unsupported
from emberline.text import turns
from emberline.text.reply_parser import Markup
from emberline.text.tool_formats import THINKING, as_tools, dialect_of
from emberline.text.vocabulary import Vocabulary

_TRANSCRIPT = (
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
_TRANSCRIPT_STOPS = ("\nUser:", "\nSystem:")
_TAIL_TOKENS = 32  # enough for all that a template writes at the start of a reply
_PROBE = "Can you read this?"
_RESERVED = {"messages", "conversations", "processor_kwargs", "return_offsets_mapping"}


class ChatFormat:
    """The operator's chat template, else the model's, else a plain transcript."""

    def __init__(self, vocabulary: Vocabulary, template: str | None = None) -> None:
        self._vocabulary = vocabulary
        tokenizer = vocabulary.tokenizer
        self.stops = () if template or tokenizer.chat_template else _TRANSCRIPT_STOPS
        if self.stops:
            template = "{{ bos_token }}" + _TRANSCRIPT if vocabulary.start else _TRANSCRIPT
        self._template = template or tokenizer.get_chat_template()
        self._tool_template = template or tokenizer.get_chat_template(tools=[])
        self._dialect = dialect_of(self._tool_template)
        self._thinks = any(each in self._template or each in vocabulary.added for each in THINKING)
        self._response_template = None if template else getattr(tokenizer, "response_template", None)
        self.calls_are_json = "[ARGS]" not in self._tool_template
        self._needs_parts = not self._reads_strings()
        self._reserved = _RESERVED | set(inspect.signature(tokenizer.apply_chat_template).parameters)

    def encode(self, request: ChatRequest) -> list[int]:
        with self._vocabulary.encoding, refusals():
            ids = self._vocabulary.tokenizer.apply_chat_template(
                **self.arguments(request), return_dict=False, tokenizer_kwargs={"verbose": False}
            )
        return cast(list[int], ids)

    def arguments(self, request: ChatRequest) -> dict[str, Any]:
        """For `apply_chat_template`, be it a tokenizer's or a processor's."""
        functions = request.callable
        template = self._tool_template if functions else self._template
        knows_tools = "tool_calls" in template
        conversation = list(
            map(turns.as_turn if knows_tools else turns.as_turn_without_tools, request.messages)
        )
        lists_tools = _lists_tools(template)
        if functions and not lists_tools:
            conversation = turns.with_tool_manual(conversation, functions)
        return self._variables(request) | {
            "conversation": list(map(turns.in_parts, conversation)) if self._needs_parts else conversation,
            "tools": as_tools(functions) if functions and lists_tools else None,
            "chat_template": template,
            "add_generation_prompt": not request.continues,
            "continue_final_message": request.continues,
            "tokenize": True,
            "sanitize_control_tokens": True,
        }

    def markup(self, request: ChatRequest, prompt: list[int]) -> Markup:
        is_free, last = not request.is_guided, prompt[-_TAIL_TOKENS:]
        tail = self._vocabulary.decode(last, last) if self._thinks or self._response_template else ""
        thinking_until = next((end for start, end in THINKING.items() if tail.rstrip().endswith(start)), None)
        speaks_its_own = not request.callable or _lists_tools(self._tool_template)
        return Markup(
            # A grammar can wait only for a single token.
            thinking_until=thinking_until if is_free or thinking_until in self._vocabulary.added else None,
            may_think=self._thinks and is_free and not request.continues,
            functions=request.callable,
            dialect=self._dialect if is_free else None,
            one_call=request.one_call,
            template=self._response_template
            if is_free and speaks_its_own and not request.continues
            else None,
            prompt_tail=tail,
        )

    def markers(self, markup: Markup) -> set[int]:
        """The special tokens that must survive decoding for the markup to be read."""
        added = self._vocabulary.added
        if markup.template:
            mentioned = json.dumps(markup.template, ensure_ascii=False).replace("\\", "")
            return {id for name, id in added.items() if name in mentioned}
        names = [*THINKING, *THINKING.values()] if markup.may_think or markup.thinking_until else []
        names += markup.dialect.markers if markup.dialect and markup.functions else []
        return {added[name] for name in names if name in added}

    def _variables(self, request: ChatRequest) -> dict[str, Any]:
        if taken := self._reserved & request.chat_template_kwargs.keys():
            raise invalid("chat_template_kwargs", f"{min(taken)!r} is no variable of the template")
        variables: dict[str, Any] = {}
        if request.is_guided:
            variables["enable_thinking"] = False  # the grammar leaves no room for it
        if effort := request.reasoning_effort:
            has_switch = "reasoning_effort" in self._template or "enable_thinking" in self._template
            if effort != "none" and not (self._thinks or has_switch):
                raise unsupported("reasoning_effort", "needs a model that thinks, which this is not")
            variables = {"enable_thinking": effort != "none", "reasoning_effort": effort} | variables
        return variables | request.chat_template_kwargs

    def _reads_strings(self) -> bool:
        """Some templates for images take only lists of parts, and silently drop a string."""
        conversation = [{"role": "user", "content": _PROBE}]
        try:
            rendered = self._vocabulary.tokenizer.apply_chat_template(
                conversation, chat_template=self._template, tokenize=False
            )
        except (TemplateError, TypeError, ValueError):
            return True  # requests will be told the reason
        return _PROBE in rendered


def _lists_tools(template: str) -> bool:
    return "tool_calls" in template and "tools" in template


@contextmanager
def refusals() -> Iterator[None]:
    try:
        yield
    except (TemplateError, TypeError, ValueError, ArithmeticError, AttributeError, LookupError) as error:
        reason = f"The model's chat template refused these messages: {error}"
        raise InvalidRequest(reason, param="messages", code="invalid_messages") from error
