"""Lone surrogates, NUL, NaN and deep nesting, in files and in tokens."""

import gzip
import json
import math

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batch.tables.jsonl import dump_line
from batch.tables.rows import MAX_DEPTH, Fault, Row
from emberline.text.output import ChoiceText, Detokenizer
from emberline.text.vocabulary import Vocabulary
from tests.batch.tables.samples import as_parquet, as_xlsx, read, read_with
from tests.emberline.text.test_text import sentencepiece
from tests.support.scripted import smol_tokenizer

ODD = [
    "\0",
    "\ud800",
    "\udfff",
    "\ufeff",
    "\ufffd",
    "\u2028",
    "\r",
    "\n",
    "\t",
    '"',
    "\\",
    ",",
    "NaN",
    "a",
    "é",
]
texts = st.lists(st.sampled_from(ODD), max_size=6).map("".join)
values = st.recursive(
    texts | st.floats() | st.sampled_from([None, math.nan, -math.inf, 10**400]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=5,
)
depths = st.sampled_from([0, 0, 0, MAX_DEPTH - 1, MAX_DEPTH, 900, 50_000])
LAYOUTS = {"a.jsonl": '{{"p":{}}}\n', "array.json": '[{{"p":{}}}]', "indented.json": '{{\n "p": {}\n}}'}


def refuse(constant):
    raise ValueError(constant)


def assert_sound(items):
    """Never silence, and nothing that could not be written down again as strict JSON in UTF-8."""
    assert items
    for item in items:
        if isinstance(item, Row):
            json.dumps(item.fields, ensure_ascii=False, allow_nan=False).encode()
            assert json.loads(dump_line(item.fields), parse_constant=refuse) == item.fields
        else:
            assert isinstance(item, Fault)
            assert item.message.encode()


@settings(max_examples=200)
@given(st.sampled_from(list(LAYOUTS)), values, depths, st.booleans())
def test_odd_json_is_read_exactly_or_refused(name, value, depth, as_ascii):
    text = "[" * depth + json.dumps(value, ensure_ascii=as_ascii) + "]" * depth
    data = LAYOUTS[name].format(text).encode(errors="surrogatepass")
    assert_sound(items := read(data, name, wanted=["p"]))
    assert_sound(unused := read(data, name))
    if depth >= MAX_DEPTH:
        assert isinstance(items[0], Fault)
    elif as_ascii and isinstance(items[0], Row):
        assert items[0].fields == {"p": json.loads(text)}
    if as_ascii and isinstance(unused[0], Row) and unused[0].fields != {"p": json.loads(text)}:
        assert read_with(data, name)[1]  # a key that nothing uses may be mended, but never in silence


@settings(max_examples=200)
@given(
    st.sampled_from(["a.csv", "a.tsv", "a.txt", "a.jsonl"]),
    st.lists(texts, max_size=5).map("\n".join),
    st.sampled_from(["utf-8", "utf-16", "utf-16-be", "utf-32"]),
    st.sampled_from([bytes, gzip.compress]),
)
def test_odd_text_never_raises(name, text, encoding, pack):
    assert_sound(read(pack(f"prompt\n{text}".encode(encoding, "surrogatepass")), name))


@settings(max_examples=30)
@given(texts, st.floats(), st.sampled_from([0, 1, 30]))
def test_odd_parquet_never_raises(text, number, depth):
    for _ in range(depth):
        number = [number]
    raw = pa.array([text.encode(errors="surrogatepass")])
    assert_sound(read(as_parquet(pa.table({"text": raw.view(pa.string()), "number": [number]})), "a.parquet"))


@pytest.mark.parametrize("cell", ["\0", "_xD800_", "_x0000_", math.nan, math.inf])
def test_odd_cells_never_raise(cell):
    assert_sound(read(as_xlsx([["prompt"], [cell]], nan_inf_to_errors=True), "a.xlsx"))


def spell(vocabulary, tokens):
    text = ChoiceText(0, Detokenizer(vocabulary, [1]), [])
    return "".join(
        text.push(token, "length" if n == len(tokens) else None).text for n, token in enumerate(tokens, 1)
    )


@pytest.fixture(scope="module")
def vocabularies():
    return Vocabulary(smol_tokenizer()), Vocabulary(sentencepiece())


@settings(max_examples=200)
@given(st.lists(st.integers(0, 261) | st.integers(0, 49151), min_size=1, max_size=60))
def test_any_tokens_make_text_that_can_be_sent(vocabularies, tokens):
    byte_level, pieces = vocabularies
    assert spell(byte_level, tokens[:31]) == byte_level.decode(tokens[:31])
    for vocabulary, ids in [(byte_level, tokens), (pieces, [token % 262 for token in tokens])]:
        spelled = [spell(vocabulary, ids), *(vocabulary.spell(token)[0] for token in ids)]
        assert "".join(spelled).encode().decode() == "".join(spelled)


@given(texts)
def test_the_bytes_of_a_lone_surrogate_spoil_nothing_after_them(vocabularies, text):
    _, pieces = vocabularies
    tokens = [byte + 3 for byte in text.encode(errors="surrogatepass")]
    spelled = spell(pieces, [*tokens, pieces.tokenizer.convert_tokens_to_ids("▁day")])
    assert spelled.endswith("day")
    if "\ufffd" not in text.encode(errors="surrogatepass").decode(errors="replace"):
        assert spelled.removesuffix("day").removesuffix(" ") == text
