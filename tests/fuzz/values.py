"""JSON that is nearly right, which reaches further into a parser than noise does."""

import copy
import json

from hypothesis import strategies as st

ODD = [-1, 3.0, "3", 1e300, 10**30, "", "\ud83d", "../x", "\x00", "s3://", "inbox/", [], {}, [[]], None, True]
leaves = st.sampled_from(ODD) | st.integers() | st.floats() | st.text(max_size=8)
anything = st.recursive(
    leaves,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=3),
)
deep = st.sampled_from([60, 70, 210, 600]).map(lambda depth: json.loads("[" * depth + "]" * depth))


def _places(value):
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key])


@st.composite
def altered(draw, sound):
    """`sound` as JSON text, with a few of its values replaced or dropped, and now and then cut short."""
    root = [copy.deepcopy(sound)]
    places = list(_places(root))
    for _ in range(draw(st.integers(0, 3))):
        holder, key = draw(st.sampled_from(places))
        if isinstance(holder, dict) and draw(st.booleans()):
            holder.pop(key, None)
        else:
            holder[key] = draw(st.one_of(leaves, leaves, anything, deep))
    text = json.dumps(root[0])
    return text[: draw(st.integers(0, len(text)))] if draw(st.integers(0, 19)) == 19 else text
