"""Attention over the paged KV pool, plugged into transformers' own models."""

from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

from emberline.model.layout import Layout


def paged_attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    kv_pool: torch.Tensor,
    layout: Layout,
    scaling: float,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """Takes `[1, heads, tokens, head size]` and gives `[1, tokens, heads, head size]`."""
    keys, values = kv_pool[module.layer_idx]  # type: ignore[index]
    # All are written before any is read: a chunk may attend to a prefix that its neighbour is computing.
    keys.index_copy_(0, layout.slots, key[0].transpose(0, 1))
    values.index_copy_(0, layout.slots, value[0].transpose(0, 1))
    queries = query[0].transpose(0, 1)
    output = queries.new_empty(queries.shape)
    for group in layout.groups(sliding_window):
        gathered = _gather(queries, group.rows), _gather(keys, group.slots), _gather(values, group.slots)
        output[group.rows] = _attend(*gathered, group.mask[:, None], scaling, softcap).transpose(1, 2)
    return output[None], None


def _gather(source: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    """`[chunks, heads, tokens, head size]`, from the rows of `source` that `index` names."""
    return source.index_select(0, index.flatten()).view(*index.shape, *source.shape[1:]).transpose(1, 2)


def _attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor,
    scaling: float,
    softcap: float | None,
) -> torch.Tensor:
    chunks, heads, width, size = query.shape
    kv_heads = key.shape[1]
    # Heads that share a KV head become more rows of one head, so that keys are not repeated.
    rows = query.reshape(chunks, kv_heads, -1, size)
    if width > 1:
        mask = mask.repeat(1, 1, heads // kv_heads, 1)
    if softcap is None:
        output = scaled_dot_product_attention(rows, key, value, attn_mask=mask, scale=scaling)
    else:
        scores = torch.tanh(rows @ key.transpose(2, 3) * (scaling / softcap)) * softcap + mask
        output = scores.softmax(dim=-1, dtype=torch.float32).to(value.dtype) @ value
    return output.reshape(query.shape)
