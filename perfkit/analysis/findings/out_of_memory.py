"""A run that ended for lack of memory: what held it, and what would fit."""

from __future__ import annotations

import math
from itertools import pairwise

from perfkit.analysis.findings.finding import Advice, Finding
from perfkit.analysis.summary_types import Evidence
from perfkit.analysis.words import listed, name_ranks, size
from perfkit.runs.attempts import was_killed
from perfkit.runs.out_of_memory_line import MemoryLimitLine, OutOfMemoryLine
from perfkit.runs.record import RankRecord, Run

# A batch is unusual from this many times the usual one's elements.
_LARGER_RATIO = 1.1
# A holder is named, and a leak is the cause, from these shares of the memory in use.
_NAMED_SHARE, _LEAK_SHARE = 0.02, 0.1
# By then the first steps have made the gradients and the optimizer's state.
_SETTLED_AFTER_STEPS = 2
_LEAST_RISES = 2
_TITLES = {
    "parameters": "parameters",
    "gradients": "gradients",
    "optimizer_state": "optimizer state",
    "activations": "activations and other tensors of this step",
    "leak": "a leak",
    "fragmentation": "fragmentation",
    "before_training": "data and libraries from before training",
}


def find(run: Run) -> list[Finding]:
    failed = {r.rank: (r, line) for r in run.ranks if (line := r.last(OutOfMemoryLine))}
    if failed:
        record, line = min(failed.values(), key=lambda pair: pair[1]["step"])
        return [_failed(record, line, _culprits(run, list(failed)))]
    near = {
        record.rank: limit
        for record in run.ranks
        if (limit := record.last(MemoryLimitLine)) and limit["is_near"] and was_killed(run, record)
    }
    return [_killed(next(iter(near.values())), _culprits(run, list(near)))] if near else []


def _culprits(run: Run, ranks: list[int]) -> list[int]:
    return ranks if len(ranks) < run.world_size else []


def _killed(line: MemoryLimitLine, ranks: list[int]) -> Finding:
    used, limit = line["used_bytes"], line["limit_bytes"]
    return Finding(
        cause="out_of_memory",
        ranks=ranks,
        message=f"{name_ranks(ranks) if ranks else 'the run'} was killed with host memory near its "
        f"limit: {size(used)} of {size(limit)} in step {line['step']:,}",
        aside="It most likely ran out of memory.",
        advice=Advice(
            "The kernel's log (`dmesg`) or the scheduler's confirms it. Ask for more memory, or "
            "use fewer loader workers, a smaller `prefetch_factor` or a smaller batch."
        ),
        evidence={"place": "host", "step": line["step"], "used_bytes": used, "limit_bytes": limit},
    )


def _failed(record: RankRecord, line: OutOfMemoryLine, ranks: list[int]) -> Finding:
    held, leak_a_step = _holders(line)
    asked, free = line["asked_bytes"], line["free_bytes"]
    phase = "" if line["phase"] == "other" else f"in {line['phase']} "
    message = f"{name_ranks(ranks) if ranks else 'the run'} ran out of {line['place']} memory "
    message += f"{phase}{'of' if phase else 'in'} step {line['step']:,}"
    if asked is not None:
        message += f", asking for {size(asked)}"
        message += f" with {size(free)} free" if free is not None else ""
    whole = sum(held.values())
    named = [
        f"{_TITLES[name]} {size(size_bytes)}"
        for name, size_bytes in sorted(held.items(), key=lambda item: -item[1])
        if size_bytes and size_bytes >= _NAMED_SHARE * whole
    ]
    evidence: Evidence = {
        "place": line["place"],
        "step": line["step"],
        "phase": line["phase"],
        "asked_bytes": asked,
        "free_bytes": free,
        "shape": _shape(line["shape"]),
        "usual_shape": _shape(line["usual_shape"]),
        **{f"{name}_bytes": size_bytes for name, size_bytes in held.items()},
    }
    return Finding(
        cause="out_of_memory",
        ranks=ranks,
        where=line["where"],
        message=message,
        aside=f"{_batch(line)}{f'Memory held: {listed(named)}.' if named else ''}".strip(),
        advice=_what_would_fit(record, line, held, leak_a_step),
        evidence=evidence,
    )


def _shape(shape: list[int] | None) -> str | None:
    return " x ".join(map(str, shape)) if shape else None


def _batch(line: OutOfMemoryLine) -> str:
    shape, usual = _shape(line["shape"]), _shape(line["usual_shape"])
    if not shape:
        return ""
    against = "" if not usual else ", as usual" if shape == usual else f", against a usual {usual}"
    return f"The batch was {shape}{against}. "


def _holders(line: OutOfMemoryLine) -> tuple[dict[str, float], float]:
    """Bytes by holder, and the leak's bytes a step."""
    held: dict[str, float] = {
        "parameters": line["parameter_bytes"],
        "gradients": line["gradient_bytes"],
        "optimizer_state": line["optimizer_bytes"],
    }
    in_use, readings = line["in_use_bytes"], line["between_steps"]
    if in_use is None:
        return held, 0.0
    if readings:
        # A resumed run starts with its optimizer's state.
        from_the_start = held["parameters"] + held["optimizer_state"] * bool(readings[0][0])
        held["before_training"] = max(readings[0][1] - from_the_start, 0)
    a_step, since = _leak(readings)
    held["leak"] = min(a_step * (line["step"] - since), max(in_use - sum(held.values()), 0))
    held["activations"] = max(in_use - sum(held.values()), 0)
    held["fragmentation"] = line["unused_bytes"] or 0
    return held, a_step


def _leak(readings: list[tuple[int, int]]) -> tuple[float, int]:
    """Bytes a step, and the step that it began in. Memory must have risen between all readings."""
    settled = [each for each in readings if each[0] >= readings[0][0] + _SETTLED_AFTER_STEPS]
    rates = [(b[1] - a[1]) / max(b[0] - a[0], 1) for a, b in pairwise(settled)]
    steady = 0
    while steady < len(rates) and rates[-1 - steady] >= max(rates[-1] / 3, 1):
        steady += 1
    if steady < _LEAST_RISES:
        return 0.0, 0
    (first_step, first), (last_step, last) = settled[-1 - steady], settled[-1]
    since = readings[0][0] if steady == len(rates) else first_step
    return (last - first) / max(last_step - first_step, 1), since


def _what_would_fit(
    record: RankRecord, line: OutOfMemoryLine, held: dict[str, float], leak_a_step: float
) -> Advice:
    shape, usual, asked = line["shape"], line["usual_shape"], line["asked_bytes"]
    leak = held.get("leak", 0)
    if leak >= _LEAK_SHARE * (line["in_use_bytes"] or math.inf) and leak >= (asked or 0) / 2:
        return Advice(
            f"Memory grew by {size(leak_a_step)} a step, and without that the step fits. Look for "
            "tensors that are kept, such as losses or outputs stored without `.detach()`."
        )
    if shape and usual and math.prod(shape) >= _LARGER_RATIO * math.prod(usual):
        return Advice(
            f"Batches of {_shape(usual)} fit. Truncate or drop the largest samples, or form "
            "batches by their total size."
        )
    if asked and held.get("fragmentation", 0) >= asked:
        variable = "NPU" if record.header["environment"].get("device", "")[:3] == "npu" else "CUDA"
        return Advice(
            "It would fit in what the allocator holds in pieces. Set "
            f"`PYTORCH_{variable}_ALLOC_CONF=expandable_segments:True`."
        )
    if line["phase"] == "optimizer":
        return Advice(
            f"The optimizer's work on {size(held['parameters'])} of parameters does not fit, "
            "whatever the batch. Shard it (ZeRO, FSDP), use an 8-bit optimizer or `foreach=False`, "
            "or train fewer parameters."
        )
    return _smaller_batch(record, line, held)


def _smaller_batch(record: RankRecord, line: OutOfMemoryLine, held: dict[str, float]) -> Advice:
    """It takes all that the step had made, and what it asked for, to grow with the batch."""
    shape, asked, free = line["shape"], line["asked_bytes"], line["free_bytes"]
    if asked is None or free is None or "activations" not in held:
        return Advice("Try half the batch, with twice the gradient accumulation.")
    room, needed = held["activations"] + free, held["activations"] + asked
    short = f"It was {size(asked - free)} short. " if asked > free else ""
    has_fitted = (
        shape is not None and shape == line["usual_shape"] and line["phase"] != "validation"
    )
    if not shape or line["phase"] in ("data", "checkpoint") or (has_fitted and asked > 2 * room):
        earlier = "Earlier steps fitted with such a batch. " * has_fitted
        return Advice(f"{short}{earlier}Only {size(free)} was free for what this line makes.")
    if (most := min(int(shape[0] * room / needed), shape[0] - 1)) < 1:
        return Advice(
            f"{short}Not even one sample fits. Use shorter or smaller samples, activation "
            "checkpointing or bf16, or shard the model."
        )
    # The step had not reached its peak, so the advice leaves room.
    advised = max(most // 2, 1) if line["phase"] != "backward" else most
    advised = 1 << advised.bit_length() - 1
    text = f"{short}A batch of more than {most} cannot get past this line. Try {advised}"
    if line["phase"] == "validation":
        return Advice(f"{text} in validation, and keep no outputs on the {line['place']}.")
    setting = record.header.get("setting_names", {}).get("batch_size") or "batch_size"
    return Advice(
        f"{text}, with gradient accumulation to make up for it.",
        {"setting": setting, "value": advised},
        {"largest_batch": most},
    )
