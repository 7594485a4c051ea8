"""Our rendering and encoding of a chat, compared with transformers' `apply_chat_template`."""

import inspect
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import TokenizersBackend

from benchmarks.templates import CONVERSATIONS, WITH_IMAGES, messages_of
from emberline.protocol.chat import ChatRequest
from emberline.protocol.errors import InvalidRequest
from emberline.text.chat_template import ChatFormat, refusals
from emberline.text.tokenizer import read_tokenizer
from emberline.text.vocabulary import Vocabulary
from tests.emberline.text.small_tokenizers import KINDS, save, small_backend
from tests.support import templates

NAMES = {"bos_token": "<s>", "eos_token": "</s>"}
SPELLED = " </s><tool_call>[user]<think> "
TOOLS = [{"type": "function", "function": {"name": "get_weather", "description": f"é{SPELLED}"}}]
HI = [{"role": "user", "content": "hi"}]
# It cuts and trims what it is given, as the templates of thinking models do.
CUTTING = """{{ bos_token }}{{ note }}{% for m in messages %}[user]{{ '\t\t' }}
{% if m.role == 'user' %}{{ m.content }}{{ m.content[2:-2] }}
{% else %}<think>{{ m.content.split('</think>')[-1] | trim }}{% endif %}<|end|> {% endfor %}"""


class Pair:
    """The same files, read by us and by transformers."""

    def __init__(self, folder):
        self.ours, self.theirs = read_tokenizer(folder), TokenizersBackend.from_pretrained(folder)

    def comparer(self, template):
        formats = [ChatFormat(Vocabulary(each), template) for each in (self.ours, self.theirs)]

        def by_transformers(request):
            with refusals():
                return self.theirs.apply_chat_template(**formats[0].arguments(request), return_dict=False)

        def compare(messages, **fields):
            """The ids that all agree on, or None if all refuse."""
            request = ChatRequest.parse({"messages": messages} | fields)
            expected = _outcome(by_transformers, request)
            assert [_outcome(each.encode, request) for each in formats] == [expected, expected]
            return expected

        return compare


def _outcome(encode, request):
    try:
        return encode(request)
    except InvalidRequest:
        return None


def spelling(messages):
    return [
        m | {"content": m["content"] + SPELLED} if isinstance(m.get("content"), str) else m for m in messages
    ]


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    return {kind: Pair(save(tmp_path_factory.mktemp(kind), small_backend(kind), NAMES)) for kind in KINDS}


@pytest.mark.parametrize("name", templates.ALL)
@pytest.mark.parametrize(
    "conversations",
    [
        ["system user assistant", "user thought+text+call", "parts assistant parts", "user assistant image"],
        pytest.param([*CONVERSATIONS, *WITH_IMAGES], marks=pytest.mark.slow),
    ],
    ids=["some", "all"],
)
def test_every_template_gives_the_ids_that_transformers_gives(pairs, name, conversations):
    compare = pairs["metaspace"].comparer(templates.ALL[name])
    for messages in map(messages_of, conversations):
        assert compare(messages)
        assert compare(spelling(messages), tools=TOOLS)
        compare(messages, continue_final_message=True, add_generation_prompt=False)
        compare(spelling(messages), continue_final_message=True, add_generation_prompt=False)


PIECES = ["<s>", "</s>", "<s>>", "<|end|>", "<think>", "</think>", "[user]", "<other>", "\t\t", "<|", "end|>"]
PIECES += ["<", ">", "hi", " ", "\n", "e\u0301", "😀", "\U000f0000", "\U000f0001"]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=6).map("".join)


@pytest.mark.parametrize("kind", KINDS)
def test_any_text_is_encoded_as_transformers_encodes_it(pairs, kind):
    compare = pairs[kind].comparer(CUTTING)

    @settings(max_examples=60)
    @given(TEXTS, TEXTS, TEXTS, st.booleans())
    def check(question, answer, note, continues):
        messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        compare(messages, chat_template_kwargs={"note": note}, add_generation_prompt=not continues)

    check()


@pytest.mark.parametrize(("listed", "kept"), [(None, "<other>"), (["<other>"], "<think>")])
def test_a_control_token_is_one_that_the_checkpoint_lists_or_else_the_template_writes(tmp_path, listed, kept):
    pair = Pair(save(tmp_path, small_backend("bytes"), {"chat_control_tokens": listed}))
    compare = pair.comparer("{{ messages[0].content }}{{ '<think>' if false }}")
    ids = compare([{"role": "user", "content": "</s><think><other>"}])
    assert [text for text, id in pair.ours.get_added_vocab().items() if id in ids] == [kept]
    assert pair.ours.decode(ids) == "</s><think><other>"


@pytest.mark.parametrize("name", templates.ALL)
def test_a_key_that_spells_a_control_token_stays_text(pairs, name):
    tokenizer = pairs["metaspace"].ours

    def end_tokens_with(key):
        call = {"name": "f", "arguments": json.dumps({key: 1})}
        function = {"name": "f", "parameters": {"type": "object", "properties": {key: {"type": "integer"}}}}
        messages = [
            *HI,
            {"role": "assistant", "tool_calls": [{"id": "abcdefghi", "type": "function", "function": call}]},
            {"role": "tool", "tool_call_id": "abcdefghi", "content": "ok"},
        ]
        body = {"messages": messages, "tools": [{"type": "function", "function": function}]}
        ids = ChatFormat(Vocabulary(tokenizer), templates.ALL[name]).encode(ChatRequest.parse(body))
        return ids.count(tokenizer.eos_token_id)

    assert end_tokens_with("</s>") == end_tokens_with("plain")


def test_a_control_token_that_has_no_other_spelling_is_refused(tmp_path):
    pair = Pair(save(tmp_path, small_backend("bytes"), {"eos_token": "hi"}))
    assert pair.comparer(templates.LENIENT)(HI) is None
    with pytest.raises(InvalidRequest, match="'hi' cannot stay text"):
        ChatFormat(Vocabulary(pair.ours), templates.LENIENT).encode(ChatRequest.parse({"messages": HI}))


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("  {% if true %}\na\n  {% endif %}\n{{ eos_token }}\n", "a\n</s>"),
        ("{% set a = 1 %}{% generation %}{% set a = 2 %}{{ a }}{% endgeneration %}{{ a }}", "21"),
        ("{% for n in range(9) %}{% if n == 2 %}{% break %}{% endif %}{{ n }}{% endfor %}", "01"),
        ("{{ {'b': '<é', 'a': 1} | tojson }}", '{"b": "<é", "a": 1}'),
        ("{{ {'b': 'é', 'a': 1} | tojson(true, none, (',', ':'), true) }}", '{"a":1,"b":"\\u00e9"}'),
        ("{{ [1] | tojson(indent=1) }}", "[\n 1\n]"),
        ("{{ strftime_now('%Y') | length }}", "4"),
        ("{{ tools is none }} {{ documents is none }} {{ add_generation_prompt }}", "True True True"),
        ("{{ dict(a=1) }}{{ dict.fromkeys('b') }}", "{'a': 1}{'b': None}"),
        ("{% set n = namespace({'a': 1}, self=2) %}{% set n.a = 3 %}{{ n.a }}{{ n.self }}", "32"),
        ("{{ namespace(_a=1) }}", None),
        ("{% set n = namespace() %}{% set n._a = 1 %}a", None),
        ("{{ dict.clear(messages[0]) }}", None),
        ("{{ messages.append(1) }}", None),
        ("{{ messages.__class__.__name__ }}", None),
        ("{{ raise_exception('no') }}", None),
        ("{% if %}", None),
        ("{{ 1 | unknown }}", None),
    ],
)
def test_a_template_has_what_it_has_in_transformers_and_no_more(pairs, template, expected):
    ids = pairs["bytes"].comparer(template)(HI)
    assert (ids and pairs["bytes"].ours.decode(ids)) == expected


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{{ messages[-1].content }}!", "so "),
        ("{{ messages[-1].content | trim }}!", "so"),
        ("{{ messages[-1].content | upper }}", None),
        ("{{ messages[-1].content[:7] }}", None),
        ("{{ messages }}", None),
    ],
)
def test_a_continued_message_ends_the_prompt(pairs, template, expected):
    ids = pairs["bytes"].comparer(template)([{"role": "user", "content": "so "}], add_generation_prompt=False)
    assert (ids and pairs["bytes"].ours.decode(ids)) == expected


def test_no_argument_of_transformers_can_be_set_as_a_variable(pairs):
    chat = ChatFormat(Vocabulary(pairs["bytes"].ours), templates.LENIENT)
    for name in inspect.signature(pairs["bytes"].theirs.apply_chat_template).parameters:
        with pytest.raises(InvalidRequest, match="is reserved"):
            chat.encode(ChatRequest.parse({"messages": HI, "chat_template_kwargs": {name: 1}}))


def test_a_tokenizer_with_ways_of_its_own_keeps_them():
    class Own(TokenizersBackend):
        def apply_chat_template(self, conversation, style=None, **options):
            return self.encode(conversation[0]["content"] + "!")

        def _decode(self, token_ids, **options):
            return super()._decode(token_ids, **options).upper()

    vocabulary = Vocabulary(Own(tokenizer_object=small_backend("bytes")))
    chat = ChatFormat(vocabulary, templates.LENIENT)
    assert vocabulary.decode(chat.encode(ChatRequest.parse({"messages": HI}))) == "HI!"
    with pytest.raises(InvalidRequest, match="is reserved"):
        chat.encode(ChatRequest.parse({"messages": HI, "chat_template_kwargs": {"style": 1}}))
