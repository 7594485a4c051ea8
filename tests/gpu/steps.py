from emberline.engine.sequence import Chunk, Sampling, Sequence
from emberline.model.packed.step import Step


def step_of(spans, tables):
    """Each span is a chunk that ends its sequence."""
    chunks = []
    for (start, end), table in zip(spans, tables, strict=True):
        sequence = Sequence([3 + (table[0] + at * 7) % 200 for at in range(end)], Sampling(1))
        sequence.blocks = sequence.window_blocks = table[: -(-end // 16)]
        sequence.state = 0
        chunks.append(Chunk(sequence, start, end))
    return Step(chunks)


def scattered_tables(lengths, rng):
    counts = [-(-length // 16) for length in lengths]
    blocks = rng.sample(range(sum(counts)), sum(counts))
    return [[blocks.pop() for _ in range(count)] for count in counts]
