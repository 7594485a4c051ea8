"""Finds out what a chat template accepts, by rendering small conversations and reading the result.

Each rule is probed once, when a conversation first depends on it. A template passes a probe only if the text
of every turn comes out, and in order: many drop what they do not expect, and raise no error.
"""

import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any, Literal

from jinja2 import TemplateError

from emberline.text.rendering import render
from emberline.text.tool_text import can_write_calls
from emberline.text.turns import Turn, as_json, in_parts, without

TEMPLATE_ERRORS = (TemplateError, TypeError, ValueError, ArithmeticError, AttributeError, LookupError)

_MARK = re.compile(r"probe\d+")
_FUNCTION = {
    "name": "look_up_word",
    "description": "Looks up a word.",
    "parameters": {
        "type": "object",
        "properties": {"word": {"type": "string", "description": "The word."}},
        "required": ["word"],
    },
}


class TemplateRules:
    def __init__(self, template: str, special_tokens: Mapping[str, Any], *, has_tools: bool = False) -> None:
        """`has_tools`: whether the request offers tools, which changes the rules of some templates."""
        self.template = template
        self._special_tokens = special_tokens
        self._has_tools = has_tools

    # Content

    @cached_property
    def needs_parts(self) -> bool:
        """Some vision templates read only a list of parts, and drop a string."""
        turns = _turns("user")
        as_string = self._apply(turns)
        return not _shows(as_string, turns) and _shows(self._apply([in_parts(turns[0])]), turns)

    @cached_property
    def prints_effort(self) -> bool:
        """Whether `reasoning_effort` goes into the prompt as it is, whatever it is."""
        return "probe9" in self._render(_turns("user"), reasoning_effort="probe9")

    @cached_property
    def takes_image_in_system(self) -> bool:
        return self._shows_image("system user", at=0)

    # The order of turns

    @cached_property
    def takes_system(self) -> bool:
        return self._allows("system user")

    @cached_property
    def takes_two_systems(self) -> bool:
        return self._allows("system system user", unlike="system user user")

    @cached_property
    def takes_late_system(self) -> bool:
        return self._allows("user assistant system user")

    @cached_property
    def takes_no_user(self) -> bool:
        return self._allows("system")

    @cached_property
    def takes_assistant_first(self) -> bool:
        return self._allows("assistant user", unlike="user user")

    @cached_property
    def takes_call_first(self) -> bool:
        return self._allows("call tool user")

    @cached_property
    def takes_two_users(self) -> bool:
        return self._allows("user user")

    @cached_property
    def takes_two_assistants(self) -> bool:
        return self._allows("user assistant assistant user")

    @cached_property
    def takes_empty_assistant(self) -> bool:
        return self._allows("user empty user")

    @cached_property
    def takes_call_after_answer(self) -> bool:
        return self._allows("user assistant call tool assistant user")

    @cached_property
    def takes_user_after_result(self) -> bool:
        return self._allows("user call tool user" if self.shows_calls else "user assistant tool user")

    # Tools

    @cached_property
    def tools_place(self) -> Literal["variable", "system"] | None:
        """Where the template reads the tools from: the variable `tools`, or that key of a system message."""
        if not (self.shows_calls or can_write_calls(self.template)):
            return None  # nothing tells us how the model would call them
        system, user = _turns("system user")
        if self._lists(_FUNCTION):
            return "variable"
        if "look_up_word" in self._apply(self._typed([system | {"tools": as_json([_FUNCTION])}, user])):
            return "system"
        return "variable" if self._is_opaque and "tools" in self.template else None

    @cached_property
    def function_defaults(self) -> dict[str, Any]:
        """Values for the optional fields of a function that the template cannot do without."""
        blanks = {"description": "", "parameters": {"type": "object", "properties": {}}}
        return {name: blank for name, blank in blanks.items() if not self._lists(without(_FUNCTION, name))}

    @cached_property
    def shows_calls(self) -> bool:
        return self._keeps(_turns("user call")) or (self._is_opaque and "tool_calls" in self.template)

    @cached_property
    def takes_parallel_calls(self) -> bool:
        return self._allows("user calls tool tool")

    @cached_property
    def takes_text_with_call(self) -> bool:
        return self._allows("user text+call tool")

    @cached_property
    def takes_text_with_old_call(self) -> bool:
        """The same, once an answer has followed."""
        return self._allows("user text+call tool assistant user")

    @cached_property
    def takes_thought_with_text_and_call(self) -> bool:
        user, call, result = _turns("user text+call tool")
        return self._is_opaque or self._keeps([user, call | {"reasoning_content": "Hm."}, result])

    @cached_property
    def takes_string_arguments(self) -> bool:
        return self._takes_arguments("probe1")

    @cached_property
    def takes_list_arguments(self) -> bool:
        return self._takes_arguments(["probe1"])

    @cached_property
    def takes_result(self) -> bool:
        return self._allows("user call tool")

    @cached_property
    def takes_lone_result(self) -> bool:
        """Whether a result may follow a turn that has no `tool_calls`.

        A template that knows nothing of tools may print any role, but its model has never seen this one.
        """
        knows_tools = self.shows_calls or self.tools_place is not None
        return knows_tools and self._allows("user assistant tool assistant user")

    @cached_property
    def takes_image_in_result(self) -> bool:
        return self._shows_image("user call tool" if self.shows_calls else "user assistant tool", at=2)

    @cached_property
    def labels_results(self) -> bool:
        """Whether the prompt says which call a result answers. If not, only their order does."""
        *before, first, second = turns = _turns("user calls tool tool")
        crossed = [
            one | {"tool_call_id": other["tool_call_id"]} for one, other in [(first, second), (second, first)]
        ]
        return self._render(turns) != self._render([*before, *crossed])

    # Probing

    @cached_property
    def _is_opaque(self) -> bool:
        """A template that does not show even a plain chat tells nothing, and gets the turns as they are."""
        return not self._keeps(_turns("user assistant user"))

    def _allows(self, kinds: str, unlike: str | None = None) -> bool:
        """`unlike`: a conversation with other roles, which the template must not mistake this one for."""
        turns = _turns(kinds)
        prompt = self._render(turns)
        is_mistaken = unlike is not None and prompt == self._render(_turns(unlike))
        return (_shows(prompt, turns) and not is_mistaken) or self._is_opaque

    def _takes_arguments(self, arguments: object) -> bool:
        user, turn = _turns("user call")
        turn["tool_calls"][0]["function"]["arguments"] = arguments
        return self.shows_calls and (self._keeps([user, turn]) or self._is_opaque)

    def _shows_image(self, kinds: str, at: int) -> bool:
        """The image must change the prompt, and not because its part is printed as it is."""
        turns = _turns(kinds)
        turns[at] = in_parts(turns[at])
        plain = self._render(turns)
        turns[at]["content"].append({"type": "image", "detail": "probe9"})
        pictured = self._render(turns)
        return pictured not in ("", plain) and "probe9" not in pictured

    def _lists(self, function: dict[str, Any]) -> bool:
        return "look_up_word" in self._apply(self._typed(_turns("user")), tools=_as_tools(function))

    def _keeps(self, turns: list[Turn]) -> bool:
        return _shows(self._render(turns), turns)

    def _render(self, turns: list[Turn], **variables: Any) -> str:
        tools = _as_tools(_FUNCTION) if self._has_tools else None
        return self._apply(self._typed(turns), tools=tools, **variables)

    def _typed(self, turns: list[Turn]) -> list[Turn]:
        return list(map(in_parts, turns)) if self.needs_parts else turns

    def _apply(self, turns: list[Turn], **variables: Any) -> str:
        """The prompt, or nothing if the template refuses."""
        try:
            return render(self.template, turns, {**self._special_tokens, **variables})
        except TEMPLATE_ERRORS:
            return ""


def lists_tools(template: str) -> bool:
    """As `ChatFormat.lists_tools`, but with no tokenizer."""
    return TemplateRules(template, {"bos_token": "", "eos_token": ""}, has_tools=True).tools_place is not None


def _turns(kinds: str) -> list[Turn]:
    """A conversation whose texts and arguments are numbered marks. A kind is a role or one of those below."""
    marks = (f"probe{n}" for n in range(9))
    ids = (f"abcdefgh{n}" for n in range(9))
    answered = (f"abcdefgh{n}" for n in range(9))

    def call(name: str = "look_up_word") -> Turn:
        function = {"name": name, "arguments": {"word": next(marks)}}
        return {"type": "function", "function": function, "id": next(ids)}

    def turn(kind: str) -> Turn:
        match kind:
            case "empty":
                return {"role": "assistant", "content": ""}
            case "call":
                return turn("empty") | {"tool_calls": [call()]}
            case "calls":
                return turn("empty") | {"tool_calls": [call(), call("spell_word")]}
            case "text+call":
                return turn("assistant") | {"tool_calls": [call()]}
            case "tool":
                return {"role": "tool", "content": next(marks), "tool_call_id": next(answered)}
        return {"role": kind, "content": next(marks)}

    return list(map(turn, kinds.split()))


def _shows(prompt: str, turns: list[Turn]) -> bool:
    return list(dict.fromkeys(_MARK.findall(prompt))) == _MARK.findall(as_json(turns))


def _as_tools(function: dict[str, Any]) -> list[dict[str, Any]]:
    return [{"type": "function", "function": function}]
