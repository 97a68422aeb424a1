"""Where a rank stands in each of its process groups. Read only once it is stuck, or has failed."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from operator import itemgetter

import torch.distributed as dist

from perfkit.core import locations
from perfkit.devices.flight_recorder import Entry
from perfkit.monitors.collectives.probe import issued_in
from perfkit.runs.groups_line import Call, GroupState, first_unfinished

# Ranks that disagree block within a few calls of each other.
_CALLS_EACH_SIDE = 8
_P2P_FUNCTIONS = ("send", "recv", "send_object_list", "recv_object_list", "batch_isend_irecv")


def read_groups(entries: Sequence[Entry], training_since_ns: int) -> list[GroupState]:
    """Those with an unfinished call come in the order of those calls.

    `entries` are Flight Recorder's. Without them, the states have counts alone.
    """
    if not (dist.is_available() and dist.is_initialized()):
        return []
    by_group = defaultdict(list)
    for entry in entries:
        by_group[entry.group, entry.library].append(entry)
    world = dist.distributed_c10d._world
    names = dict(world.pg_names)
    # A recorder that has its own names for the groups is of no more use than one that is off.
    recorded = {library for name, library in by_group if name in names.values()}
    states: list[tuple[int, GroupState]] = []
    for group, name in names.items():
        ranks = sorted(world.pg_group_ranks.get(group, ()))
        if len(ranks) < 2:
            continue
        libraries = _libraries(world.pg_backend_config[group])
        for library in libraries:
            own = by_group[name, library]
            calls = calls_of(own, training_since_ns)
            issued = issued_in(group) if library == libraries[0] else None
            p2p = [entry for entry in own if entry.is_p2p]
            # gloo counts sends and receives, and does not record them.
            counts_more = library == "gloo" and calls and (issued or 0) > calls[-1]["number"]
            state = GroupState(
                name=name,
                library=library,
                ranks=None if len(ranks) == dist.get_world_size() else ranks,
                issued=issued,
                calls=_telling(calls) if library in recorded else None,
                has_p2p=bool(p2p or counts_more),
                is_in_p2p=bool(p2p) and not p2p[-1].is_finished,
            )
            number = call["number"] if (call := first_unfinished(state)) else None
            made_ns = (each.created_ns for each in own if each.number == number and not each.is_p2p)
            states.append((next(made_ns, 0), state))
    return [state for _, state in sorted(states, key=itemgetter(0))]


def _libraries(config: str) -> list[str]:
    """Of `cpu:gloo,cuda:nccl`, the accelerator's comes first: the group's count is its count."""
    names = {part.rpartition(":")[2] for part in config.split(",")}
    return sorted(names, key=lambda name: (name == "gloo", name))


def calls_of(entries: Sequence[Entry], training_since_ns: int) -> list[Call]:
    """One group's collectives, in order."""
    # Coalesced calls share a number, and only the last of their entries ever finishes.
    by_number = {entry.number: entry for entry in entries if not entry.is_p2p}
    # A stream runs its calls in order. gloo's threads do not.
    in_order = (n for n, each in by_number.items() if each.is_finished and each.library != "gloo")
    finished_up_to = max(in_order, default=-1)
    pairs: Counter[object] = Counter()
    calls, before = [], None
    for number, entry in sorted(by_number.items()):
        what = entry.operation, entry.elements, entry.dtype
        call = Call(
            number=number,
            operation=entry.operation,
            elements=entry.elements,
            dtype=entry.dtype,
            is_finished=entry.is_finished or number < finished_up_to,
            precedents=pairs[before, what],
        )
        calls.append(call)
        pairs[before, what] += entry.created_ns >= training_since_ns
        before = what
    return calls


def _telling(calls: list[Call]) -> list[Call]:
    first = next((i for i, call in enumerate(calls) if not call["is_finished"]), len(calls))
    end = first + _CALLS_EACH_SIDE
    return calls[max(first - _CALLS_EACH_SIDE, 0) : end] + calls[end:][-1:]


def blocked_in(stack: Sequence[locations.Position]) -> str | None:
    """`p2p` or `backward`, if the stack shows it. Flight Recorder does not."""
    for code, _, _ in stack:
        path = locations.short_path(code.co_filename)
        if path == "torch/distributed/distributed_c10d.py" and code.co_name in _P2P_FUNCTIONS:
            return "p2p"
        if path.startswith("torch/distributed/pipelining/") and "p2p" in code.co_name:
            return "p2p"
        if path.startswith("torch/autograd/") and code.co_name == "backward":
            return "backward"
    return None
