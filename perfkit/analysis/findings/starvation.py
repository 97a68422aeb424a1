"""A device that the host does not keep busy, and a batch that is too small for it."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from perfkit.analysis import device, hot_lines, model, setup, sync_replay
from perfkit.analysis.findings import lines, trainer_words
from perfkit.analysis.findings.finding import Advice, Finding
from perfkit.analysis.findings.limits import COMPUTE
from perfkit.analysis.findings.replay import Replay
from perfkit.analysis.words import duration, listed, size
from perfkit.runs.record import RankRecord, Values

_LAUNCHING = (*COMPUTE, "optimizer")
# A device that keeps up is behind by its last kernel or two when a pass ends.
_LAST_KERNELS_US, _LAST_KERNELS_SHARE = 500, 0.02
# The lag is worked out from two clocks that drift, so a steady one fades. It is exact at first.
_EXACT_FOR_US, _LEAST_EXACT_STEPS = 10e6, 3
_LEAST_COMPUTE_SHARE = 0.5
# A host that waits for the device this much is not what holds it up.
_MOST_WAITING_SHARE = 0.1
# The search for syncs sees only a part of the device's work.
_BUSY_UTILISATION, _SEEN_BUSY_SHARE, _LEAST_GAIN = 0.8, 0.6, 0.15
# From Microsoft's study of 400 jobs with low GPU use (ICSE 2024).
_LOW_SHARE = 0.5
# The advised batch leaves room for fragments and longer inputs. Far beyond the present one, the
# estimate is no guide.
_FILLED_SHARE, _MOST_TIMES = 0.8, 16
# A launch takes some 10 µs. A pass that takes far longer for each operator is doing other work.
_LAUNCH_US = 1_000
_MOST_LINES, _LEAST_LINE_SHARE = 3, 0.15


class Room(NamedTuple):
    total_bytes: float
    peak_bytes: float
    #: What is held between steps, and so does not grow with the batch.
    held_bytes: float


def room(record: RankRecord) -> Room | None:
    total_bytes, memory = record.header["environment"].get("device_memory_bytes"), record.memory
    if not (total_bytes and "device_peak" in memory and "device_allocated" in memory):
        return None
    if "device_used" in memory and "device_reserved" in memory:  # Less what others hold.
        others = memory["device_used"].values.max() - memory["device_reserved"].values.max()
        total_bytes = max(total_bytes - max(int(others), 0), 1)
    held_bytes = float(np.median(memory["device_allocated"].values))
    return Room(total_bytes, float(memory["device_peak"].values.max()), held_bytes)


def launch_bound(replay: Replay) -> list[Finding]:
    times = replay.times
    if not (device.has_lag(times) and set(COMPUTE) <= set(replay.work_us)):
        return []
    busy = device.utilisation(times, of_kernel_time=True)
    if not _is_known_to_rest(replay, busy) or not _never_gets_ahead(replay):
        return []
    phases = [phase for phase in _LAUNCHING if phase in replay.work_us]
    spent_us = replay.mean(replay.sum(phases))
    if not replay.matters(spent_us, _LEAST_COMPUTE_SHARE):
        return []
    operators = model.operators(times)["operators_per_step"]
    passes_us = float(replay.mean(replay.sum(list(COMPUTE))).mean())
    named = _heaviest_lines(replay)
    counted = f", for {operators:,} operators" if operators else ""
    finding = Finding(
        cause="host_bound",
        ranks=[],
        where=named[0] if named else None,
        message=(
            "the host cannot keep the device's queue filled: the device keeps up with it through "
            f"forward and backward, which take {duration(passes_us / 1e6)} a step{counted}"
        ),
        aside=f"Much of that time is also at {listed(named[1:])}." * (len(named) > 1),
        advice=_for_launches(replay, bool(operators and passes_us / operators > _LAUNCH_US)),
        evidence={"share": replay.share(spent_us), "operators": operators, "utilisation": busy},
        weight_s=float(spent_us.sum(dtype=np.float64)) / 1e6 / 2,
    )
    if busy is None:
        unknown = "The gain is not known, since the lag does not tell how long the kernels take."
        return [replace(finding, aside=f"{finding.aside} {unknown}".strip())]
    idle = max(1 - busy / replay.share(spent_us), 0)
    removed = {phase: replay.work_us[phase] * np.float32(idle) for phase in phases}
    gains_us = replay.gains_us(replay.sum(phases) * np.float32(idle))
    if not replay.matters(gains_us, _LEAST_GAIN):
        return []
    return [replay.priced(gains_us, replace(finding, explains=removed))]


def _is_known_to_rest(replay: Replay, utilisation: float | None) -> bool:
    """A busy device that the host keeps waiting for shows no lag either."""
    if (line := sync_replay.confirmed(replay.times.run.ranks[0])) is None:
        return utilisation is not None and utilisation < _BUSY_UTILISATION
    waited_us = 1e6 * sum(row["wait_s"] for row in line["rows"])
    if waited_us > _MOST_WAITING_SHARE * np.median(replay.steady(replay.times.step_us)):
        return False
    return line["busy_share"] < _SEEN_BUSY_SHARE and (utilisation or 0) < _BUSY_UTILISATION


def _never_gets_ahead(replay: Replay) -> bool:
    times = replay.times
    step_us = replay.mean(replay.steady(times.step_us))
    early = max(int(np.searchsorted(np.cumsum(step_us), _EXACT_FOR_US)), _LEAST_EXACT_STEPS)
    batches = max(float(np.median(replay.steady(times.fact("batches")))), 1)
    for phase in COMPUTE:
        fed_us: Values = replay.steady(device.fed_us(times, phase)).max(0)
        whole_us = float(np.median(replay.steady(times.phase_us[phase])))
        most_us = max(batches * _LAST_KERNELS_US, _LAST_KERNELS_SHARE * whole_us)
        if max(np.median(fed_us), np.median(fed_us[:early])) > min(most_us, whole_us / 4):
            return False
    return True


def _heaviest_lines(replay: Replay) -> list[str]:
    sampled = lines.unexplained(replay, "forward")
    groups = list(hot_lines.by_line(sampled).items())[:_MOST_LINES]
    whole_s = sum(each.seconds for each in sampled)
    return [w for w, g in groups if sum(each.seconds for each in g) >= _LEAST_LINE_SHARE * whole_s]


def _for_launches(replay: Replay, is_other_work: bool) -> Advice:
    if is_other_work:
        return Advice(
            "That is far longer than launching them takes, so look at that line for work on the "
            "host, and move it to the loader or onto the device."
        )
    record = replay.times.run.ranks[0]
    is_cuda = record.header["environment"].get("device", "").startswith("cuda")
    text = "Launch fewer operators with `torch.compile`"
    text += ', whose `mode="reduce-overhead"` uses CUDA graphs.' if is_cuda else "."
    if setup.recorded(record).get("compiled"):
        text = "The model is compiled already: look for graph breaks with TORCH_LOGS=graph_breaks."
        text += ' With fixed shapes, `mode="reduce-overhead"` uses CUDA graphs.' * is_cuda
    larger = _larger_batch(replay)
    if larger is None or _is_under_used(replay):  # Then `small_batch` says it.
        return Advice(text)
    return replace(larger, text=f"{text} Or give each more to do. {larger.text}")


def _larger_batch(replay: Replay) -> Advice | None:
    run = replay.times.run
    rooms = [each for each in map(room, run.ranks) if each]
    used = setup.describe(run)
    if not (rooms and used and (now := used["batch_size"])):
        return None
    total, peak, held = max(rooms, key=lambda each: each.peak_bytes / each.total_bytes)
    times = (_FILLED_SHARE * total - held) / max(peak - held, 1)
    if times < 2:
        return None
    factor = min(2 ** int(math.log2(times)), _MOST_TIMES)
    accumulation = run.header["environment"].get("accumulation") or 1
    if (same := math.gcd(factor, accumulation)) > 1:
        factor, effect = same, f"Accumulate over {accumulation // same}, and updates stay the same."
    else:
        effect = "That changes the optimisation, so the learning rate may need tuning again."
    batch, name = round(now * factor), trainer_words.name(replay, "batch_size")
    return Advice(
        f"Peak memory is {size(peak)} of {size(total)}, so `{name}={batch}` should fit. {effect}",
        trainer_words.action(replay, "batch_size", batch),
        {"batch_size": now, "memory_share": peak / total},
    )


def _is_under_used(replay: Replay) -> bool:
    """In the model's own phases. A device that waits for data gains nothing from a larger batch."""
    busy = device.utilisation(replay.times)
    rooms = [each for each in map(room, replay.times.run.ranks) if each]
    if busy is None or not rooms or replay.times.clock != "device":
        return False
    whole_us = sum(replay.steady(replay.times.phase_us[phase]) for phase in _LAUNCHING)
    computing = replay.share(replay.mean(np.asarray(whole_us)))
    has_room = all(each.peak_bytes <= _LOW_SHARE * each.total_bytes for each in rooms)
    return has_room and computing >= _LEAST_COMPUTE_SHARE and busy <= _LOW_SHARE * computing


def small_batch(replay: Replay) -> list[Finding]:
    if not (_is_under_used(replay) and (advice := _larger_batch(replay))):
        return []
    busy = device.utilisation(replay.times) or 0
    finding = Finding(
        cause="small_batch",
        ranks=[],
        message=(
            f"batches of {advice.evidence['batch_size']:g} leave the device {busy:.0%} utilised, "
            f"and {advice.evidence['memory_share']:.0%} of its memory in use"
        ),
        advice=advice,
        evidence={"utilisation": busy},
    )
    return [finding]
