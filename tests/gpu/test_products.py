"""The Triton product of a quantised matrix against plain torch's in float32."""

from dataclasses import replace

import pytest
import torch

from emberline.model.spec.quantisation import BITS, PANEL
from emberline.model.torch import quantised
from emberline.model.torch.gpu import graphs
from emberline.model.torch.hardware import free_bytes
from emberline.model.torch.quantised import Quantised
from tests.support.matrices import FP8_NANS, KINDS, random_matrix

pytestmark = pytest.mark.gpu

TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}  # of the largest output
T4, L4 = (7, 5), (8, 9)
# Each tile on tensor cores, the tile of one row, and unpacking for cuBLAS.
WAYS = [(L4, 3), (L4, 35), (L4, 130), (T4, 2), (T4, 9)]
VARIETIES = {
    "int8": {"kind": "int8", "group": 64},
    "int8 with zeros": {"kind": "int8", "group": 160, "zeros": True, "scales": torch.float32},
    "int4": {"kind": "int4"},
    "int4 reordered": {"kind": "int4", "group": 96, "zeros": True, "order": True},
    "fp8": {"kind": "fp8", "group": 128, "scales": torch.float32},
    "fp4": {"kind": "fp4", "scales": torch.bfloat16},
}


@pytest.fixture
def products(device):
    from emberline.model.torch.gpu import products

    torch.manual_seed(0)
    return products


@pytest.fixture
def pretend(device, monkeypatch):
    from emberline.model.torch.gpu.kv_pool import Card

    def pretend(capability, processors=1):
        if device.type == "cuda":
            capability = min(capability, torch.cuda.get_device_capability(device))
        monkeypatch.setattr(Card, "of", lambda device: Card(capability, processors))

    return pretend


def compare(products, input, weight, bias=None):
    output = products.product(input, weight, bias)
    expected = quantised.product(input.float(), weight, None if bias is None else bias.float())
    assert output.dtype == input.dtype
    assert output.is_contiguous()
    error = TOLERANCES[input.dtype] * float(expected.abs().max())
    torch.testing.assert_close(output.float(), expected, rtol=0, atol=error)
    return output


@pytest.mark.parametrize(("card", "rows"), WAYS)
@pytest.mark.parametrize("variety", VARIETIES)
def test_each_variety_with_a_padded_panel_and_a_short_group(products, pretend, device, variety, card, rows):
    pretend(card)
    weight = random_matrix(outputs=71, inputs=160, **VARIETIES[variety]).to(device)
    compare(products, torch.randn(rows, 160).to(device).half(), weight, torch.randn(71).to(device).half())


@pytest.mark.parametrize("rows", [1, 20])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", KINDS)
def test_other_dtypes(products, device, request, kind, dtype, rows):
    if dtype == torch.bfloat16 and request.getfixturevalue("gpu_dtype") != dtype:
        pytest.skip("this card has no bfloat16")
    compare(products, torch.randn(rows, 96).to(device, dtype), random_matrix(kind, 144, 96).to(device))


@pytest.mark.parametrize("card", [L4, T4])
@pytest.mark.parametrize("kind", KINDS)
def test_every_code_is_exact_at_every_place_in_a_word(products, pretend, device, kind, card):
    pretend(card)
    codes = (torch.arange(2 ** BITS[kind])[:, None] + torch.arange(32)).remainder(2 ** BITS[kind]).byte()
    weight = Quantised.pack(kind, codes, torch.ones(len(codes), 1), 32).to(device)
    expected = weight.unpacked()
    if kind == "fp8":  # no checkpoint holds these, so the kernels spend nothing on them
        expected[codes == FP8_NANS[0]], expected[codes == FP8_NANS[1]] = 480, -480
    assert torch.equal(products.product(torch.eye(32).to(device).half(), weight).T.float(), expected)


@pytest.mark.parametrize(("card", "rows", "inputs"), [(L4, 2, 800), (L4, 33, 1056), (T4, 2, 800)])
def test_a_narrow_matrix_is_split_and_sums_alike_each_time(products, pretend, device, card, rows, inputs):
    pretend(card, processors=58)
    tiles = products._TENSOR_CORE_TILES if card == L4 else products._ROW_TILES
    weight = random_matrix("int4", 20, inputs, group=96, zeros=True).to(device)
    tile = next(each for each in tiles if rows <= each.most_rows)
    assert products._splits(rows, weight, tile, products.Card.of(device)) > 1
    input, bias = torch.randn(rows, inputs).to(device).half(), torch.randn(20).to(device).half()
    assert torch.equal(compare(products, input, weight, bias), products.product(input, weight, bias))


def test_a_matrix_is_unpacked_in_pieces(products, device, monkeypatch):
    monkeypatch.setattr(products, "_UNPACKED_AT_ONCE", 2 * PANEL * 64)
    weight = random_matrix("int4", 71, 64, zeros=True, order=True).to(device)
    compare(products, torch.randn(9, 64).to(device), weight, torch.randn(71).to(device))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_inputs_of_any_shape_and_stride(products, device, dtype):
    weight, numbers = random_matrix("int8", 20, 32).to(device), torch.randn(2, 3, 64).to(device, dtype)
    for input in (numbers[..., 32:], numbers[..., ::2], numbers[0, 0, 1:33]):
        compare(products, input, weight)
    assert products.product(numbers[:, :0, :32], weight).shape == (2, 0, 20)
    with pytest.raises(ValueError, match=r"\[2, 3, 64\] inputs do not fit a matrix of \[20, 32\]"):
        products.product(numbers, weight)


def test_a_row_of_nan_stays_in_its_row(products, device):
    input = torch.randn(3, 96).to(device).half()
    input[1] = torch.nan
    output = products.product(input, random_matrix("int4", 16, 96).to(device))
    assert output.isnan().any(1).tolist() == [False, True, False]


@pytest.mark.parametrize(("card", "rows"), [(L4, 3), (T4, 2)])
def test_a_row_has_the_same_bits_beside_any_others(products, pretend, device, card, rows):
    """In a step of the same size: the tile and the splits, and so the order of a sum, depend on that."""
    pretend(card, processors=58)
    weight = random_matrix("int4", 16, 512).to(device)
    one, other = torch.randn(2, rows, 512).to(device).half()
    other[-1] = one[0]
    assert torch.equal(products.product(one, weight)[0], products.product(other, weight)[-1])


def test_a_plain_matrix_goes_to_torch(products, device):
    input, weight, bias = (torch.randn(shape).to(device) for shape in ((2, 5), (3, 5), 3))
    assert torch.equal(products.product(input, weight, bias), torch.nn.functional.linear(input, weight, bias))


@pytest.mark.parametrize(("card", "rows"), [(L4, 2), (T4, 9)])
def test_a_graph_records_it(products, pretend, device, card, rows):
    pretend(card, processors=58)
    weight = random_matrix("int4", 32, 512, zeros=True, order=True).to(device)
    input = torch.zeros(rows, 512).to(device).half()
    products.product(input[:1], weight)
    replay = graphs.recorder(device)(lambda: products.product(input, weight))
    input.normal_()
    assert torch.equal(replay(), compare(products, input, weight))


@pytest.mark.parametrize("rows", [1, 16, 64, 1000])
@pytest.mark.parametrize("variety", VARIETIES)
def test_a_matrix_of_real_size(products, gpu_dtype, device, variety, rows):
    weight = random_matrix(outputs=4096, inputs=12288, **VARIETIES[variety]).to(device)
    compare(products, torch.randn(rows, 12288).to(device, gpu_dtype), weight)


@pytest.mark.parametrize(
    ("rows", "outputs", "inputs"),
    [(1, 2**21 + 128, 4096), (2**24 + 1, 16, 128), (2**24 + 1, 128, 32)],
    ids=["codes", "input", "output"],
)
def test_offsets_past_32_bits(products, gpu_dtype, device, rows, outputs, inputs):
    if free_bytes(device) < 10 * 2**30:
        pytest.skip("it needs 10 GB")
    last = random_matrix("int8", PANEL, inputs, group=inputs).to(device)
    copies = (outputs // PANEL, 1, 1)
    weight = replace(
        last, outputs=outputs, codes=last.codes.repeat(copies), scales=last.scales.repeat(copies)
    )
    input = torch.empty(rows, inputs, device=device, dtype=gpu_dtype).normal_()
    expected = quantised.product(input[-1].float(), last)
    error = TOLERANCES[gpu_dtype] * float(expected.abs().max())
    output = products.product(input, weight)[-1, -PANEL:]
    torch.testing.assert_close(output.float(), expected, rtol=0, atol=error)
