import io
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batch.tables.jsonl import dump_line, read_jsonl
from batch.tables.rows import MAX_DEPTH, MAX_LINE_BYTES, Row


def read(data):
    return list(read_jsonl(io.BytesIO(data)))


def nested(depth):
    return b'{"a":' + b"[" * (depth - 1) + b"]" * (depth - 1) + b"}"


def line_of(size):
    return b'{"a":"' + b"x" * (size - 8) + b'"}'


def test_a_bom_crlf_blank_lines_and_no_last_newline_change_nothing():
    assert read(b'\xef\xbb\xbf{"a":1}\r\n\r\n  \n{"a":2}') == [Row(1, {"a": 1}), Row(4, {"a": 2})]


def test_only_a_line_feed_ends_a_line():
    assert read('{"a":\r"x\u2028y\x85z"}\n'.encode()) == [Row(1, {"a": "x\u2028y\x85z"})]


@pytest.mark.parametrize(
    ("bad", "code"),
    [
        (b'{"a":', "invalid_json_line"),
        (b'{"a":1}{"a":2}', "invalid_json_line"),
        (b"7", "invalid_json_line"),
        (b"[]", "invalid_json_line"),
        (b'{"a":"caf\xe9"}', "invalid_json_line"),
        (b'{"a":NaN}', "invalid_json_line"),
        (b'{"a":-Infinity}', "invalid_json_line"),
        (b'{"a":1e999}', "invalid_json_line"),
        (rb'{"a":"\ud83d"}', "invalid_json_line"),
        (rb'{"\uDC00":1}', "invalid_json_line"),
        pytest.param(b'{"a":' + b"9" * 5000 + b"}", "invalid_json_line", id="endless number"),
        pytest.param(nested(MAX_DEPTH + 1), "nested_too_deep", id="a level too deep"),
        pytest.param(nested(100_000), "nested_too_deep", id="deeper than the stack"),
        pytest.param(line_of(MAX_LINE_BYTES + 1), "line_too_long", id="a byte too long"),
    ],
)
def test_a_bad_line_is_named_and_reading_goes_on(bad, code):
    first, fault, last = read(b"{}\n" + bad + b"\n{}\n")
    assert (first, fault.code, fault.line, last) == (Row(1, {}), code, 2, Row(3, {}))


@pytest.mark.parametrize(
    "good",
    [nested(MAX_DEPTH), line_of(MAX_LINE_BYTES), rb'{"a":"\ud83d\ude00 \\ud83d' + b"[" * 99 + b'"}'],
    ids=["deepest", "longest", "lookalikes"],
)
def test_a_line_at_the_limits_is_read(good):
    assert [type(item) for item in read(b"\xef\xbb\xbf" + good + b"\r\n")] == [Row]


def test_a_line_that_is_too_long_is_never_held_whole():
    stream = io.BytesIO(b"x" * (10 * MAX_LINE_BYTES) + b"\n{}")
    tracemalloc.start()
    fault, row = read_jsonl(stream)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (fault.code, row) == ("line_too_long", Row(2, {}))
    assert peak < 5 * MAX_LINE_BYTES


def test_a_dumped_line_is_compact_and_escapes_unicode_line_breaks():
    assert dump_line({"a": ["é\u2028\u2029\x85", 1]}) == '{"a":["é\\u2028\\u2029\\u0085",1]}\n'.encode()


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.dictionaries(st.text(), st.text() | st.integers() | st.lists(st.text())))
def test_what_is_dumped_reads_back(value):
    assert read(dump_line(value)) == [Row(1, value)]
