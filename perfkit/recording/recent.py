"""How long the latest steps took."""

from __future__ import annotations

from perfkit.runs.block import Block

MOST_STEPS = 512


class RecentSteps:
    """Keeps the last blocks, and adds steps up only when asked. `latest` is for any thread."""

    def __init__(self) -> None:
        self._blocks: list[Block] = []

    def add(self, block: Block) -> None:
        blocks = [*self._blocks, block]
        while len(blocks) > 1 and block.first_step + block.n - blocks[1].first_step >= MOST_STEPS:
            del blocks[0]
        self._blocks = blocks

    def latest(self, most: int) -> list[tuple[int, float]]:
        steps: list[tuple[int, float]] = []
        for block in reversed(self._blocks):
            if (wanted := most - len(steps)) <= 0:
                break
            start, zeros = max(block.n - wanted, 0), [0] * block.n
            facts = [block.facts.get(name, zeros) for name in ("left_out", "validating_us")]
            rows = zip(*(column[start:] for column in (*facts, *block.us.values())), strict=True)
            steps[:0] = [
                (step, (sum(us) - validating_us) / 1e6)
                for step, (left_out, validating_us, *us) in enumerate(
                    rows, block.first_step + start
                )
                if not left_out
            ]
        return steps
