"""What lies between a Llama layer's products. Each is one launch, and computes in float32."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["rows"])
def add_and_norm(
    hidden,
    change,
    weight,
    output,
    rows,
    epsilon,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
):
    """Adds `change` to `hidden` in place, and gives the sum's RMS norm."""
    row, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, PADDED_WIDTH)[None, :]
    at, real = row * WIDTH + column, (row < rows) & (column < WIDTH)
    summed = tl.load(hidden + at, real, 0.0).to(tl.float32) + tl.load(change + at, real, 0.0).to(tl.float32)
    tl.store(hidden + at, summed.to(hidden.dtype.element_ty), real)
    normed = summed * tl.rsqrt(tl.sum(summed * summed, 1) / WIDTH + epsilon)[:, None]
    normed *= tl.load(weight + column, column < WIDTH, 0.0).to(tl.float32)
    tl.store(output + at, normed.to(output.dtype.element_ty), real)


@triton.jit(do_not_specialize=["rows"])
def rotate(
    projected, output, cos, sin, query_norm, key_norm, rows, epsilon,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PADDED_SIZE: tl.constexpr,
    AT_ONCE: tl.constexpr,
):  # fmt: skip
    """From rows of queries, keys and values, gives the first two after their norms, if any, and RoPE."""
    index = tl.program_id(0) * AT_ONCE + tl.arange(0, AT_ONCE)[:, None]
    column = tl.arange(0, PADDED_SIZE)[None, :]
    row, head, partner = index // (HEADS + KV_HEADS), index % (HEADS + KV_HEADS), (column + SIZE // 2) % SIZE
    real, source = (row < rows) & (column < SIZE), projected + (row * (HEADS + 2 * KV_HEADS) + head) * SIZE
    own = tl.load(source + column, real, 0.0).to(tl.float32)
    other = tl.load(source + partner, real, 0.0).to(tl.float32)
    if query_norm is not None:
        factor = tl.rsqrt(tl.sum(own * own, 1) / SIZE + epsilon)[:, None]
        own *= factor * _either(head < HEADS, query_norm + column, key_norm + column, column < SIZE)
        other *= factor * _either(head < HEADS, query_norm + partner, key_norm + partner, column < SIZE)
    turned = own * tl.load(cos + row * SIZE + column, real, 0.0).to(tl.float32)
    turned += other * tl.load(sin + row * SIZE + column, real, 0.0).to(tl.float32)
    tl.store(output + index * SIZE + column, turned.to(output.dtype.element_ty), real)


@triton.jit
def _either(is_first, first, second, real):
    return tl.where(is_first, tl.load(first, real, 0.0), tl.load(second, real, 0.0)).to(tl.float32)


@triton.jit(do_not_specialize=["rows"])
def gate(gates_and_ups, output, rows, WIDTH: tl.constexpr, NUMBERS: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * NUMBERS + tl.arange(0, NUMBERS)
    row = at // WIDTH
    source, real = gates_and_ups + row * WIDTH + at, row < rows
    gates, ups = tl.load(source, real, 0.0).to(tl.float32), tl.load(source + WIDTH, real, 0.0).to(tl.float32)
    tl.store(output + at, (gates * tl.sigmoid(gates) * ups).to(output.dtype.element_ty), real)
