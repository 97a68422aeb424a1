"""Whole stacks, from the tree in which the record keeps them."""

from __future__ import annotations

from collections.abc import Iterable

from perfkit.core.locations import Frame
from perfkit.runs.fields import CallNode

#: Outermost first.
Stack = tuple[Frame, ...]

# No stack of ours is nearly this deep, but a damaged record's might be.
_DEEPEST = 300


def add_nodes(stacks: dict[int | None, Stack], first: int, nodes: Iterable[CallNode]) -> None:
    """`stacks` is by node, and begins with an empty one for None."""
    for number, (caller, *frame) in enumerate(nodes, first):
        if caller in stacks and len(stacks[caller]) < _DEEPEST:  # A line may have been lost.
            stacks[number] = (*stacks[caller], Frame._make(frame))
