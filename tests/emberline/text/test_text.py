import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import LlamaTokenizer

from emberline.protocol.chat import ChatRequest
from emberline.protocol.errors import InvalidRequest
from emberline.text.chat_template import ChatFormat
from emberline.text.output import ChoiceText, Detokenizer
from emberline.text.scanner import StopFilter
from emberline.text.vocabulary import Vocabulary
from tests.support.scripted import smol_tokenizer

CALL = {"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
TOOL_TURNS = [
    {"role": "user", "content": "Weather?"},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "call_1", "content": "Sleet"},
]


def sentencepiece(template=None):
    """Llama 2's kind: it adds a BOS, marks spaces on words, and falls back to bytes."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "▁Good", "▁day"]
    tokenizer = LlamaTokenizer(
        vocab={piece: n for n, piece in enumerate(pieces)}, merges=[], add_bos_token=True
    )
    tokenizer.chat_template = template
    return tokenizer


def encode(tokenizer, messages, **fields):
    return ChatFormat(Vocabulary(tokenizer)).encode(ChatRequest.parse({"messages": messages} | fields))


def spell(tokenizer, prompt, tokens):
    text = ChoiceText(0, Detokenizer(Vocabulary(tokenizer), prompt), [])
    return [
        text.push(token, "length" if n == len(tokens) else None).text for n, token in enumerate(tokens, 1)
    ]


def test_a_sentencepiece_word_keeps_its_space():
    tokenizer = sentencepiece()
    good, day = tokenizer.convert_tokens_to_ids(["▁Good", "▁day"])
    assert spell(tokenizer, [1, good], [day, 1, day]) == [" day", "", " day"]


def test_a_broken_byte_does_not_repeat_the_character_before_it():
    tokenizer = sentencepiece()
    tokens = [byte + 3 for byte in "€".encode() + b"\xf0"]
    assert spell(tokenizer, [1], tokens) == ["", "", "€", "\ufffd"]


@given(st.text(max_size=30), st.text(min_size=1, max_size=30))
def test_deltas_join_to_the_text_that_was_encoded(prompt, reply):
    tokenizer = smol_tokenizer()
    tokens = tokenizer.encode(reply)
    expected = tokenizer.decode(tokens, skip_special_tokens=True)
    assert "".join(spell(tokenizer, tokenizer.encode(prompt), tokens)) == expected


@given(st.lists(st.text("abc", max_size=3)), st.lists(st.text("abc", min_size=1, max_size=4), max_size=3))
def test_the_cut_does_not_depend_on_how_the_text_is_split(pieces, stops):
    text, stop_filter, passed = "".join(pieces), StopFilter(stops), ""
    for piece in pieces:
        passed += "" if stop_filter.stopped else stop_filter.push(piece)
    ends = (end for end in range(len(text) + 1) if text[:end].endswith(tuple(stops)))
    if (end := next(ends, None)) is not None:
        text = text[: end - max(len(stop) for stop in stops if text[:end].endswith(stop))]
    assert passed + stop_filter.flush() == text


@pytest.mark.parametrize(
    "template", [None, "{{ bos_token }}{% for m in messages %}{{ m.content }}{% endfor %}"]
)
def test_there_is_one_bos(template):
    ids = encode(sentencepiece(template), [{"role": "user", "content": "hi"}])
    assert (ids[0], ids.count(1)) == (1, 1)


def test_a_model_without_a_template_gets_a_transcript():
    tokenizer = sentencepiece()
    ids = encode(tokenizer, [{"role": "system", "content": "Be kind."}, {"role": "user", "content": "Hi"}])
    assert tokenizer.decode(ids[1:]).strip() == "System: Be kind.\nUser: Hi\nAssistant:"
    assert "\nUser:" in ChatFormat(Vocabulary(tokenizer)).stops


def test_a_template_that_knows_tools_gets_them_as_objects():
    tokenizer = sentencepiece(
        "{% for m in messages %}[{{ m.role }}]{{ m.content }}"
        "{% for c in m.tool_calls %}{{ c.function.name }}:{{ c.function.arguments.values() | join }}"
        "{% endfor %}{% endfor %}"
    )
    assert (
        tokenizer.decode(encode(tokenizer, TOOL_TURNS)) == "[user]Weather?[assistant]weather:Oslo[tool]Sleet"
    )


def test_a_template_that_knows_no_tools_still_gets_the_call_and_its_result():
    prompt = smol_tokenizer().decode(encode(smol_tokenizer(), TOOL_TURNS))
    assert '{"name": "weather", "arguments": {"city": "Oslo"}}' in prompt
    assert "Sleet" in prompt


def test_a_templates_refusal_is_the_callers_fault():
    with pytest.raises(InvalidRequest, match="roles must alternate"):
        encode(sentencepiece("{{ raise_exception('roles must alternate') }}"), TOOL_TURNS)


@pytest.mark.parametrize("text", ["hi", "<s>hi", ""])
def test_a_completion_has_one_bos_too(text):
    ids = Vocabulary(sentencepiece()).encode_prompt(text)
    assert (ids[0], ids.count(1)) == (1, 1)


@pytest.mark.parametrize("tokenizer", [sentencepiece, smol_tokenizer])
def test_the_bytes_of_tokens_join_to_their_text(tokenizer):
    vocabulary = Vocabulary(tokenizer())
    spelled = [vocabulary.spell(id) for id in vocabulary.encode("a 😀\né", plain=True)]
    assert b"".join(utf8 for _, utf8 in spelled).lstrip() == "a 😀\né".encode()


def test_a_suffix_goes_between_the_fill_in_the_middle_tokens():
    tokenizer = sentencepiece()
    tokenizer.add_tokens(["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"], special_tokens=True)
    text = tokenizer.decode(Vocabulary(tokenizer).encode_gap("a", "b")).replace(" ", "")
    assert text == "<s><|fim_prefix|>a<|fim_suffix|>b<|fim_middle|>"


def test_a_template_that_reads_only_parts_gets_parts():
    tokenizer = sentencepiece(
        "{% for m in messages %}{% for p in m.content %}{{ p.text }}{% endfor %}{% endfor %}"
    )
    assert tokenizer.decode(encode(tokenizer, TOOL_TURNS[:1])) == "Weather?"


def test_an_image_in_a_tools_result_reaches_a_template_that_knows_no_tools():
    image = {"type": "image_url", "image_url": {"url": "data:,", "detail": "low"}}
    request = ChatRequest.parse({"messages": [*TOOL_TURNS[:2], TOOL_TURNS[2] | {"content": [image]}]})
    *_, result = ChatFormat(Vocabulary(smol_tokenizer())).arguments(request)["conversation"]
    assert result["content"] == [
        {"type": "text", "text": "Tool result: "},
        {"type": "image", "detail": "low"},
    ]


@pytest.mark.parametrize(("effort", "switch"), [("none", "False"), ("low", "True")])
def test_reasoning_effort_sets_a_templates_switch(effort, switch):
    tokenizer = sentencepiece("{{ messages[0].content }}{{ enable_thinking }}")
    assert tokenizer.decode(encode(tokenizer, TOOL_TURNS[:1], reasoning_effort=effort)) == f"Weather?{switch}"
