"""A phase's sampled stacks, merged into one tree for a flame graph."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from perfkit.analysis.samples import Sampled, grouped, total_s
from perfkit.core.locations import PLUMBING, USER, Frame

# Narrower than this share of its phase, a call could be neither read nor trusted.
_LEAST_SHARE = 0.005
_DEEPEST = 32


@dataclass
class Call:
    name: str
    owner: int
    share: float
    #: The heaviest first.
    callees: list[Call]


def call_graph(sampled: Sequence[Sampled]) -> list[Call]:
    """The outermost calls. Shares are of all these samples."""
    paths = [each._replace(stack=_with_callee(each.stack)) for each in sampled]
    calls = []
    for part, group in grouped(paths, lambda each: each.worker_part).items():
        inside = _calls(group, 0, total_s(paths), _DEEPEST)
        share = total_s(group) / total_s(paths)
        calls += (
            [Call(f"in a worker: {part}", PLUMBING, share, inside)] if part and inside else inside
        )
    return sorted(calls, key=lambda call: -call.share)


def _with_callee(stack: tuple[Frame, ...]) -> tuple[Frame, ...]:
    """A function in C has no frame of its own."""
    callee = stack[-1].callee
    return (*stack, Frame("", 0, callee, "", PLUMBING)) if callee else stack


def _calls(sampled: list[Sampled], depth: int, whole_s: float, room: int) -> list[Call]:
    deeper = (each for each in sampled if len(each.stack) > depth)
    calls = []
    for (name, owner), group in grouped(deeper, lambda each: _label(each.stack[depth])).items():
        if not room or (share := total_s(group) / whole_s) < _LEAST_SHARE:
            break
        frame = group[0].stack[depth]
        # Frames that only pass the call on would push the others out of sight.
        is_plumbing = owner == PLUMBING and not frame.name.startswith(("forward", "step"))
        if (is_plumbing or frame.is_decorator) and all(_has_frames_under(s, depth) for s in group):
            calls += _calls(group, depth + 1, whole_s, room)
        else:
            calls.append(Call(name, owner, share, _calls(group, depth + 1, whole_s, room - 1)))
    return sorted(calls, key=lambda call: -call.share)


def _label(frame: Frame) -> tuple[str, int]:
    """The user's code is split by line, and a library's by function."""
    if frame.owner == USER:
        return frame.where, USER
    return ".".join(filter(None, (frame.package, frame.function))), frame.owner


def _has_frames_under(sampled: Sampled, depth: int) -> bool:
    return any(frame.path for frame in sampled.stack[depth + 1 : depth + 2])
