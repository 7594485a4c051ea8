import torch

from emberline.engine.sequence import Chunk, Sampling, Sequence
from emberline.model.packed.step import Step


def compare_delta_rules(tuned, plain, key_heads, widths):
    """Three steps in pools full of NaN: from nothing, in place, and with one chunk from another's state."""
    torch.manual_seed(0)
    device, (heads, key_size, value_size) = plain.matrices.device, plain.matrices.shape[2:]
    sequences = [Sequence([0] * 3 * width, Sampling(1)) for width in widths]
    for slot, sequence in enumerate(sequences):
        sequence.state = slot
    for pool in (tuned, plain):
        pool.matrices[:, : len(widths) + 1] = torch.nan
    for turn in range(3):
        if turn == 2:
            sequences[0].saved_state, sequences[0].state = 0, len(widths)
        step = Step(
            [
                Chunk(each, turn * width, (turn + 1) * width)
                for each, width in zip(sequences, widths, strict=True)
            ]
        )
        rows = len(step.tokens)
        query, key = torch.nn.functional.normalize(torch.randn(2, rows, key_heads, key_size), dim=-1)
        inputs = (
            query,
            key,
            torch.randn(rows, heads, value_size),
            -torch.rand(rows, heads) / 9,
            torch.rand(rows, heads),
        )
        outputs = [
            pool.delta_rule(pool.begin(step), 1, *(each.to(device) for each in inputs))
            for pool in (tuned, plain)
        ]
        torch.testing.assert_close(*outputs, atol=1e-4, rtol=0)
    torch.testing.assert_close(tuned.matrices[1, :-1], plain.matrices[1, :-1], atol=1e-4, rtol=0)
