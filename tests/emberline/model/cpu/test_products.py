"""The C products against torch, in every build that this CPU can run or emulate."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import linear

from emberline.model import cpu
from emberline.model.spec.quantisation import BITS, SPAN
from emberline.model.torch.native import native_product
from emberline.model.torch.quantised import Quantised
from tests.support.matrices import FP8_NANS, KINDS, random_matrix

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def rounds_to_bytes(products, kind):
    return kind != "fp8" and not products.__name__.endswith(("portable", "other"))


def rounds_to_bfloats(products):
    described = Path("/proc/cpuinfo").read_text() if products.__name__.endswith("vnni") else ""
    return "AuthenticAMD" in described and "avx512_bf16" in described


def in_bytes(rows, order):
    order = torch.arange(rows.shape[1]) if order is None else order.long()
    spans = rows[:, order].unflatten(1, (-1, SPAN))
    scales = spans.abs().amax(2, keepdim=True) / 127
    return rows.index_copy(1, order, ((spans * (1 / scales)).round() * scales).flatten(1))


def check(weight, bias, rows, exact, expected):
    output = native_product(rows, weight, bias, exact=exact)
    torch.testing.assert_close(output, expected, atol=1e-4, rtol=0)
    for part in (slice(-1, None), slice(1, 3)):
        assert torch.equal(native_product(rows[part], weight, bias, exact=exact), output[part])


@settings(max_examples=60)
@given(
    st.integers(0, 15),
    st.integers(1, 130),
    st.integers(1, 70) | st.sampled_from([32, 96]),
    st.sampled_from(DTYPES),
    st.booleans(),
    st.booleans(),
)
def test_a_product_equals_torchs_and_a_row_does_not_depend_on_its_company(
    products, rows, outputs, inputs, dtype, has_bias, exact
):
    torch.manual_seed(0)
    weight, x = torch.randn(outputs, inputs).to(dtype), torch.randn(rows, inputs)
    bias = torch.randn(outputs) if has_bias else None
    is_rounded = not exact and dtype == torch.bfloat16 and inputs % SPAN == 0 and rounds_to_bfloats(products)
    check(weight, bias, x, exact, linear(x.bfloat16().float() if is_rounded else x, weight.float(), bias))


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=20)
@given(
    st.integers(0, 13) | st.just(103),
    st.integers(1, 100),
    st.sampled_from([32, 96, 320]),
    st.sampled_from([32, 64, 128, 320]),
    st.sampled_from(DTYPES),
    st.tuples(st.booleans(), st.booleans(), st.booleans()),
)
def test_so_does_a_quantised_one(products, kind, exact, rows, outputs, inputs, group, dtype, extras):
    torch.manual_seed(0)
    has_bias, has_zeros, has_order = extras
    weight = random_matrix(kind, outputs, inputs, group, dtype, has_zeros and "int" in kind, has_order)
    x, bias = torch.randn(rows, inputs), torch.randn(outputs) if has_bias else None
    seen = in_bytes(x, weight.order) if not exact and rounds_to_bytes(products, kind) else x
    check(weight, bias, x, exact, linear(seen, weight.unpacked(), bias))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_number_is_read_exactly(products, dtype):
    weight = torch.arange(-(2**15), 2**15).short().view(dtype)[:, None]
    output = native_product(torch.ones(1, 1), weight)
    torch.testing.assert_close(output[0], weight[:, 0].float(), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_every_code_is_read_exactly_and_the_largest_sums_do_not_overflow(products, kind, exact):
    every = [code for code in range(2 ** BITS[kind]) if code not in FP8_NANS or kind != "fp8"]
    codes = torch.tensor(every, dtype=torch.uint8)[:, None].repeat(1, SPAN)
    weight = Quantised.pack(kind, codes, torch.ones(len(every), 1), SPAN)
    rows = 127 * torch.cat([torch.eye(SPAN), torch.ones(1, SPAN), -torch.ones(1, SPAN), torch.zeros(1, SPAN)])
    assert torch.equal(native_product(rows, weight, exact=exact), linear(rows, weight.unpacked()))


@pytest.mark.parametrize("broken", [torch.nan, torch.inf])
def test_rounding_hides_no_broken_input_and_spoils_no_other_row(products, broken):
    rows = torch.randn(3, 64)
    rows[1, 40] = broken
    output = native_product(rows, random_matrix("int8", 20, 64), exact=False)
    assert output.isfinite().sum(1).tolist() == [20, 0, 20]


@pytest.mark.parametrize(
    "change",
    [
        {"outputs": 33},
        {"outputs": 0},
        {"group": 0},
        {"group": 48},
        {"group": 64},
        {"kind": "int4"},
        {"kind": "fp8"},
        {"codes": torch.zeros(2, 15, 16, dtype=torch.int32)},
        {"scales": torch.zeros(2, 2, 16, dtype=torch.float64)},
        {"zeros": torch.zeros(1, 2, 16, dtype=torch.uint8)},
        {"order": torch.arange(1, 65, dtype=torch.int32)},
        {"order": torch.arange(32, dtype=torch.int32)},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_quantised_matrix_whose_parts_do_not_fit_is_refused(change):
    sound = random_matrix("int8", 20, 64, zeros=True)
    assert native_product(torch.ones(1, 64), sound).shape == (1, 20)
    weight = replace(sound, **change)
    with pytest.raises(ValueError, match=r"weight|codes|scales|zeros|order|group"):
        native_product(torch.ones(1, weight.inputs), weight)


def test_a_kind_that_the_kernels_do_not_know_is_refused():
    weight, output = (5, 16, SPAN, None, None, None, None), np.zeros((1, 16), np.float32)
    with pytest.raises(ValueError, match="no known kind"):
        cpu.kernels().multiply(1, True, (weight, None), np.zeros((1, SPAN), np.float32), output)
