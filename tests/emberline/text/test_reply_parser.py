"""Thinking and tool calls, however the text is cut into tokens."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from emberline.protocol.deltas import Delta
from emberline.protocol.generation import Function
from emberline.text.reply_parser import ReplyFormat, ReplyParser, ResponseTemplateParser
from emberline.text.tool_formats import HERMES, LLAMA, MISTRAL

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
FUNCTIONS = [Function(name="weather", parameters=PARAMETERS), Function(name="time")]
OSLO, TIME = ("weather", {"city": "Oslo"}), ("time", {})
IN_JSON = '{"name": "weather", "arguments": {"city": "Oslo"}}'
IN_HERMES = f"<tool_call>\n{IN_JSON}\n</tool_call>"
IN_TAGS = (
    "<function=weather>\n<parameter=city>\n007\n</parameter>\n<parameter=days>\n3\n</parameter>\n</function>"
)
IN_GEMMA = '<|tool_call>call:weather{city:<|"|>Oslo<|"|>}<tool_call|>'
GEMMA = {
    "start_anchor": "<|turn>model",
    "fields": {
        "thinking": {"open": "<|channel>", "close": "<channel|>"},
        "tool_calls": {
            "open_pattern": r"<\|tool_call>call:(?P<name>\w+)",
            "close": "<tool_call|>",
            "repeats": True,
            "content": "json",
            "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {},
    },
}


def read(pieces, reply_format, finish_reason="stop"):
    reader, deltas = (ResponseTemplateParser if reply_format.template else ReplyParser)(reply_format), []
    for delta in [*(Delta(0, piece) for piece in pieces), Delta(0, "", finish_reason)]:
        if not (deltas and deltas[-1].finish_reason):
            deltas.append(reader.read(delta))
    whole = Delta.join(deltas)
    assert (whole.finish_reason == "tool_calls") == (bool(whole.calls) and finish_reason == "stop")
    return whole.reasoning, whole.text, [(call.name, json.loads(call.arguments)) for call in whole.calls]


@pytest.mark.parametrize(
    ("tool_format", "text", "expected"),
    [
        (HERMES, " plain < text \n", ("", " plain < text \n", [])),
        (HERMES, "<think>\nHm.\n</think>\n\nYes", ("Hm.", "Yes", [])),
        (HERMES, "<think>\nHm, <tool_call>", ("Hm, <tool_call>", "", [])),
        (HERMES, "Write <think> here", ("", "Write <think> here", [])),
        (HERMES, f"<think>Hm</think>Let me look.\n{IN_HERMES}\n", ("Hm", "Let me look.", [OSLO])),
        (HERMES, f'{IN_HERMES}\n<tool_call>{{"name": "time"}}', ("", "", [OSLO, TIME])),
        (
            HERMES,
            f"<tool_call>\n{IN_TAGS}\n</tool_call>",
            ("", "", [("weather", {"city": "007", "days": 3})]),
        ),
        (HERMES, '<tool_call>{"name": "weather", </tool_call> x', None),
        (HERMES, '<tool_call>{"name": "unknown"}</tool_call>', None),
        (HERMES, '<tool_call>{"name": "time", "arguments": {"a": NaN}}</tool_call>', None),
        (HERMES, IN_JSON, None),
        (LLAMA, '{"name": "weather", "parameters": {"city": "Oslo"}}', ("", "", [OSLO])),
        (LLAMA, f'<|python_tag|>{IN_JSON}; {{"name": "time", "parameters": {{}}}}', ("", "", [OSLO, TIME])),
        (LLAMA, '{"name": "Ada", "age": 36}', None),
        (MISTRAL, f'[TOOL_CALLS] [{IN_JSON}, {{"name": "time", "arguments": {{}}}}]', ("", "", [OSLO, TIME])),
        (
            MISTRAL,
            'Hi[TOOL_CALLS]weather[ARGS]{"city": "Oslo"}[TOOL_CALLS]time[ARGS]{}',
            ("", "Hi", [OSLO, TIME]),
        ),
        (MISTRAL, "[THINK]Hm[/THINK]Yes", ("Hm", "Yes", [])),
        (None, '{"note": "<tool_call>"}', None),
        (None, '{"name": "time"}', None),
        (None, f"{IN_JSON}\n{IN_JSON}", ("", "", [OSLO, OSLO])),
    ],
)
def test_a_reply_is_sorted_the_same_whole_and_by_the_letter(tool_format, text, expected):
    reply_format = ReplyFormat(may_think=True, functions=FUNCTIONS, tool_format=tool_format)
    assert read([text], reply_format) == read(text, reply_format) == (expected or ("", text, []))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("plain < text", None),
        ("<|channel>\nHm<channel|>\nYes", ("Hm", "Yes", [])),
        (f"Wait.{IN_GEMMA}<|tool_call>call:time{{}}<tool_call|>", ("", "Wait.", [OSLO, TIME])),
        ("Wait.<|tool_call>call:unknown{}<tool_call|> x", None),
        (IN_GEMMA[:30], None),
    ],
)
def test_a_response_template_sorts_a_reply_and_loses_none_of_it(text, expected):
    reply_format = ReplyFormat(functions=FUNCTIONS, template=GEMMA)
    assert read([text], reply_format) == read(text, reply_format) == (expected or ("", text, []))


def test_a_prompt_may_have_opened_the_thought():
    assert read("Hm</think> Yes", ReplyFormat(thinking_until="</think>")) == ("Hm", "Yes", [])


def test_without_parallel_calls_the_first_ends_the_reply():
    assert read(IN_HERMES * 2, ReplyFormat(functions=FUNCTIONS, one_call=True)) == ("", "", [OSLO])
    assert read(IN_GEMMA * 2, ReplyFormat(functions=FUNCTIONS, one_call=True, template=GEMMA)) == (
        "",
        "",
        [OSLO],
    )


def test_a_call_that_is_cut_short_is_text():
    assert read(IN_HERMES[:30], ReplyFormat(functions=FUNCTIONS), "length") == ("", IN_HERMES[:30], [])


@pytest.mark.parametrize(
    ("tool_format", "opener", "call", "between"),
    [
        (None, "", IN_JSON, "\n"),
        (HERMES, "", IN_HERMES, "\n"),
        (HERMES, "<tool_call>", IN_JSON, "\n"),
        (HERMES, "<tool_call>", "<function=weather><parameter=city>Oslo</parameter></function>", "\n"),
        (LLAMA, "", IN_JSON, "; "),
        (LLAMA, "<|python_tag|>", IN_JSON, "; "),
        (MISTRAL, "[TOOL_CALLS][", IN_JSON, ", "),
        (MISTRAL, "[TOOL_CALLS]", 'weather[ARGS]{"city": "Oslo"}', "[TOOL_CALLS]"),
        (GEMMA, "", IN_GEMMA, ""),
    ],
)
def test_a_cut_call_leaves_the_whole_ones_before_it(tool_format, opener, call, between):
    reply_format = ReplyFormat(
        functions=FUNCTIONS, **{"template" if tool_format is GEMMA else "tool_format": tool_format}
    )
    for length in range(call.index("Oslo") + len("Oslo")):
        text = opener + between.join([call, call, cut := call[:length]])
        assert (
            read([text], reply_format, "length")
            == read(text, reply_format, "length")
            == ("", cut, [OSLO, OSLO])
        )


def test_in_a_reply_that_was_not_cut_a_call_among_other_text_is_text():
    text = f"{IN_JSON} is how I would ask."
    assert read(text, ReplyFormat(functions=FUNCTIONS, tool_format=LLAMA)) == ("", text, [])


def test_without_tools_their_markers_are_text():
    assert read(IN_HERMES, ReplyFormat()) == ("", IN_HERMES, [])


@given(
    st.lists(
        st.sampled_from(["<think>", "</think>", "<tool_call>", "</tool_call>", IN_JSON, " ", "\n", "a", "<"])
    ),
    st.sampled_from([HERMES, LLAMA, None]),
)
def test_the_result_does_not_depend_on_the_cuts(pieces, tool_format):
    reply_format, text = (
        ReplyFormat(may_think=True, functions=FUNCTIONS, tool_format=tool_format),
        "".join(pieces),
    )
    assert read(pieces, reply_format) == read(text, reply_format) == read([text], reply_format)
