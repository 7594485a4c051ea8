"""The sizes that the engine works within: of its pools, of a step, and of a batch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    blocks: int  # for the layers that keep every token
    step_tokens: int
    max_running: int
    block_tokens: int = 16
    batch_share: float = 0.1  # the share of computed tokens that batch lines get, however busy the server is
    # With more unused cached blocks than this, a pool evicts one before it uses new memory. None: no limit.
    spare_blocks: int | None = None
    window: int = 0  # how many tokens the window layers keep, or 0 if there are none
    window_blocks: int = 0  # enough for the window and the widest chunk, or as many as `blocks`
    states: int = 0  # slots for recurrent layers: 0 if there are none, or else at least 2
    # How many rows take as long to compute as the weights take to read. 0: no drafts.
    free_rows: int = 0
    overlaps: bool = False  # whether a step runs on a device, and so leaves the host free

    @property
    def tokens(self) -> int:
        return self.blocks * self.block_tokens
