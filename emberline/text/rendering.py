"""Renders a chat template in Jinja's sandbox, with what templates written for transformers expect."""

import json
from collections.abc import Callable, Mapping
from datetime import datetime
from functools import lru_cache
from typing import Any, NamedTuple, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from emberline.text.turns import Turn

# Put after a message that is to be continued. The space shows whether the template trims that message.
_CUT = "THE_REPLY_GOES_ON_FROM_HERE "


def render(template: str, turns: list[Turn], variables: Mapping[str, Any], *, continues: bool = False) -> str:
    """The prompt for a new reply or, with `continues`, up to the end of the last turn's text.

    Pass only JSON values: a template is a stranger's code, and may call the methods of what it is given.
    """
    turns = list(map(_with_thinking, turns))
    if continues:
        if "content" not in template:
            raise ValueError("it does not read a message's content, so none can be continued")
        turns[-1], text = _with_cut(turns[-1])
    given = {"tools": None, "documents": None, **variables}
    prompt = _compile(template).template.render(given, messages=turns, add_generation_prompt=not continues)
    return _up_to_cut(prompt, text) if continues else prompt


def literal_text(template: str) -> str:
    """The template's own text and string constants, with a NUL between each two."""
    return _compile(template).literals


def _with_thinking(turn: Turn) -> Turn:
    """gpt-oss's template reads a thought under another name."""
    return {"thinking": turn["reasoning_content"]} | turn if "reasoning_content" in turn else turn


def _with_cut(turn: Turn) -> tuple[Turn, str]:
    """The turn with the cut after its last text, and that text."""
    if isinstance(content := turn.get("content"), str):
        return turn | {"content": content + _CUT}, content
    parts = list(content or ())
    for at, part in reversed(list(enumerate(parts))):
        if "text" in part:
            parts[at] = part | {"text": part["text"] + _CUT}
            return turn | {"content": parts}, part["text"]
    raise ValueError("the last message has no text to continue")


def _up_to_cut(prompt: str, text: str) -> str:
    before, cut, after = prompt.rpartition(_CUT.strip())
    if not cut or text.strip() not in prompt:
        raise ValueError("it drops or changes the last message, so that message cannot be continued")
    return before if after.startswith(" ") else before.rstrip()


class _Compiled(NamedTuple):
    template: Template
    literals: str


@lru_cache
def _compile(template: str) -> _Compiled:
    tree = _ENVIRONMENT.parse(template)
    # Read before compiling, which folds constants.
    literals = [node.data for node in tree.find_all(nodes.TemplateData)]
    literals += [node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str)]
    return _Compiled(_ENVIRONMENT.from_string(tree), "\0".join(literals))


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only prints its body."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> nodes.Node:
        line = parser.stream.expect("name:generation").lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_print"), [], [], body, lineno=line)

    def _print(self, caller: Callable[[], str]) -> str:
        return caller()


class _Namespace(Namespace):
    """Python looks up hooks such as `__html__` on an object, so a template must not be able to set them."""

    def __init__(self, /, *pairs: Any, **values: Any) -> None:
        super().__init__()
        for name, value in dict(*pairs, **values).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a name in a namespace cannot start with an underscore, as {name!r} does")
        super().__setitem__(name, value)


class _Dict:
    """Makes dictionaries without handing a template the class, whose unbound methods could change one."""

    fromkeys = staticmethod(dict.fromkeys)

    def __call__(self, /, *pairs: Any, **values: Any) -> dict[Any, Any]:
        return dict(*pairs, **values)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts keys and escapes HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _now(format: str) -> str:
    return datetime.now().strftime(format)


_ENVIRONMENT = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
)
_ENVIRONMENT.filters["tojson"] = _to_json
_ENVIRONMENT.globals.update(raise_exception=_refuse, strftime_now=_now, dict=_Dict(), namespace=_Namespace)
