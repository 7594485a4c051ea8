"""The pool in plain torch, for any device. It copies out the keys that it attends to."""

from functools import partial

import torch
from torch.nn.functional import scaled_dot_product_attention

from emberline.engine.scheduler import Limits
from emberline.model.pools import Attend, KvShape, Rules
from emberline.model.torch.kv_pool import Layout
from emberline.model.torch.step import Step


class PlainPool:
    def __init__(self, shape: KvShape, limits: Limits, device: torch.device, dtype: torch.dtype) -> None:
        self._block_tokens = limits.block_tokens
        size = (shape.layers, 2, limits.tokens, shape.heads, shape.head_size)
        self._pool = torch.empty(size, device=device, dtype=dtype)
        if device.type == "cuda":  # cuDNN builds a plan for each new shape, and each step has one
            torch.backends.cuda.enable_cudnn_sdp(False)

    def begin(self, step: Step) -> Attend:
        return partial(self._attend, Layout(step, self._block_tokens, self._pool.device, self._pool.dtype))

    def _attend(
        self,
        layout: Layout,
        layer: int,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        rules: Rules,
    ) -> torch.Tensor:
        keys, values = self._pool[layer]
        keys.index_copy_(0, layout.slots, key)
        values.index_copy_(0, layout.slots, value)
        output = query.new_empty(query.shape)
        for group in layout.groups(rules.window):
            gathered = _gather(query, group.rows), _gather(keys, group.slots), _gather(values, group.slots)
            output[group.rows] = _attend(
                *gathered, group.mask[:, None], rules.scale, rules.softcap
            ).transpose(1, 2)
        return output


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
