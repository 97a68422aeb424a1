"""What to do about the model's own collectives, in the settings of the system that makes them.

The set-up is read from the collectives themselves. An all-gather in backward means that parameters
are freed after forward, and the all-gathers in one forward are the model's units.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from perfkit.analysis import collectives, setup
from perfkit.analysis.collectives_type import CollectiveRow
from perfkit.analysis.findings.finding import Advice
from perfkit.analysis.findings.limits import SEVERAL
from perfkit.analysis.findings.replay import Replay
from perfkit.analysis.summary_types import Action
from perfkit.analysis.words import counted, prefixed, size
from perfkit.core.collective_slots import ALL_GATHER, ALL_REDUCE, REDUCE_SCATTER, SEND_RECV
from perfkit.runs.record import Values

#: A remedy, and what it would take off each step.
Remedy = tuple[Advice, Values]

# A link reaches its rate at several megabytes. Many calls that are far smaller pay for latency.
_SMALL_CALL_BYTES, _MANY_UNITS = 500_000, 24
# A remedy with a known gain comes before the general ones at this share of the exposed time.
_WORTH_SHARE = 0.2
_HALF = np.float32(0.5)
_REDUCTIONS = (REDUCE_SCATTER, ALL_REDUCE, "reduce")
_TENSOR_DIMENSIONS = ("tp", "tensor")
_WITH_ACCELERATES_NAMES = ("accelerate", "transformers")


class Exposed:
    """Each kind of the model's collectives, with its exposed time by step."""

    def __init__(self, replay: Replay, points: list[tuple[list[str], Values]]) -> None:
        record = replay.times.run.ranks[0]
        self.environment, self.setup = record.header["environment"], setup.recorded(record)
        self.system = self.environment.get("parallelism")
        #: On gloo a collective blocks, so no setting can hide it.
        self.can_overlap = not record.is_on_cpu
        self.batches = float(np.median(replay.steady(replay.times.fact("batches"))[0])) or 1.0
        self._nothing = np.zeros(len(replay.steps), np.float32)
        described = ((collectives.describe_one(replay.times, slots), us) for slots, us in points)
        self._all = sorted(((r, us) for r, us in described if r), key=lambda p: -p[1].sum())

    @property
    def heaviest(self) -> CollectiveRow:
        return self._all[0][0]

    def is_of_tensors(self, row: CollectiveRow) -> bool:
        return self.system == "TP" or (row["dimension"] or "").startswith(_TENSOR_DIMENSIONS)

    def _of(
        self, operations: tuple[str, ...], phase: str | None
    ) -> Iterator[tuple[CollectiveRow, Values]]:
        """Those of the heaviest's kind: tensor parallelism's, or the others."""
        for row, us in self._all:
            if (
                (not operations or row["operation"] in operations)
                and phase in (None, row["phase"])
                and self.is_of_tensors(row) == self.is_of_tensors(self.heaviest)
            ):
                yield row, us

    def row(self, *operations: str, phase: str | None = None) -> CollectiveRow | None:
        return next((row for row, _ in self._of(operations, phase)), None)

    def us(self, *operations: str, phase: str | None = None) -> Values:
        return sum((us for _, us in self._of(operations, phase)), self._nothing)

    def calls(self, operation: str, phase: str) -> float:
        return sum(row["calls_per_step"] or 0 for row, _ in self._of((operation,), phase))

    def repeats(self) -> float | None:
        """How often FSDP reduces each gradient for one update, if that is more than once."""
        if self.system not in ("FSDP", "FSDP2") or self.batches < SEVERAL:
            return None
        if not self._all or not (units := self.calls(ALL_GATHER, "forward") / self.batches):
            return None
        repeats = min(self.calls(REDUCE_SCATTER, "backward") / units, self.batches)
        return repeats if repeats >= SEVERAL else None

    def sentence(self) -> str:
        row = self.heaviest
        amounts = [counted(round(calls), "call") for calls in [row["calls_per_step"]] if calls]
        amounts += [size(round(n)) for n in [row["bytes_per_step"]] if n]
        return (
            f"The largest part is {row['operation'].replace('_', '-')}"
            + f" in {row['phase']}" * bool(row["phase"])
            + f": {' and '.join(amounts)} a step" * bool(amounts)
            + (f", at {prefixed(row['gb_per_s'] * 1e9, 'B/s')}." if row["gb_per_s"] else ".")
        )

    def action(self, setting: str, value: int | bool) -> Action:
        in_config = self.environment.get("framework") in _WITH_ACCELERATES_NAMES
        is_fsdp = self.system != "DeepSpeed"
        return {"setting": "fsdp_" * (in_config and is_fsdp) + setting, "value": value}


def choose(exposed: Exposed) -> Remedy:
    row = exposed.heaviest
    if row["operation"] == SEND_RECV:
        text = (
            "Stages wait for each other as the pipeline fills and drains. Use more micro-batches, "
            "or an interleaved schedule."
        )
    elif exposed.is_of_tensors(row):
        return Advice(_for_tensors(row)), exposed.us()
    elif exposed.system in ("FSDP", "FSDP2") and row["phase"] in ("forward", "backward"):
        return _first_worth_it(exposed, _for_fsdp(exposed))
    elif exposed.system == "DeepSpeed" and row["phase"] != "other":
        return _first_worth_it(exposed, _for_deepspeed(exposed))
    elif row["phase"] in ("forward", "backward"):
        text = (
            "The model itself calls it. `SyncBatchNorm` does so in every layer, and plain "
            "BatchNorm serves where each rank has 16 samples or more. Join small collectives of "
            "your own into one."
        )
    else:
        text = "Call it less often, such as when logging, or join small ones into one."
    return Advice(text), exposed.us(row["operation"])


def _first_worth_it(exposed: Exposed, remedies: Iterator[Remedy]) -> Remedy:
    least_us = _WORTH_SHARE * exposed.us().sum()
    listed = list(remedies)
    return next((remedy for remedy in listed if remedy[1].sum() >= least_us), listed[-1])


def _for_tensors(row: CollectiveRow) -> str:
    if row["spans_hosts"]:
        return (
            "Tensor parallelism crosses hosts here. Make it the mesh's last dimension, and no "
            "larger than one host."
        )
    return (
        f"Use fewer than {row['group_size']} ranks for tensor parallelism, and shard the rest with "
        "FSDP. Pair each `ColwiseParallel` with a `RowwiseParallel`, so that nothing is gathered "
        "between them."
    )


def _for_fsdp(exposed: Exposed) -> Iterator[Remedy]:
    """The surest first."""
    is_new = exposed.system == "FSDP2"
    gathers, scatters = exposed.row(ALL_GATHER, phase="forward"), exposed.row(REDUCE_SCATTER)
    heaviest_us = exposed.us(exposed.heaviest["operation"])
    if repeats := exposed.repeats():
        how = "`set_requires_gradient_sync(False)`" if is_new else "`no_sync()`"
        if exposed.environment.get("framework") in _WITH_ACCELERATES_NAMES:
            how = "`accelerator.accumulate(model)` with `sync_each_batch=False`"
        text = (
            f"Gradients are reduced {repeats:.0f} times for each update. Use {how} for all but the "
            "last micro-batch, if there is memory for whole gradients."
        )
        gains_us = exposed.us(*_REDUCTIONS, phase="backward") * np.float32(1 - 1 / repeats)
        yield Advice(text, evidence={"reductions_per_update": repeats}), gains_us
    if gathers and (calls := gathers["calls_per_step"]):
        units = round(calls / exposed.batches)
        wrap = "call `fully_shard` on" if is_new else "have `auto_wrap_policy` wrap"
        if units <= 1 and exposed.can_overlap:
            text = f"The model is one unit, so nothing can overlap: {wrap} each block."
            yield Advice(text, evidence={"units": units}), heaviest_us
        elif units >= _MANY_UNITS and (gathers["bytes_per_step"] or 0) < calls * _SMALL_CALL_BYTES:
            text = f"The model is {units} small units: {wrap} whole blocks, and not single layers."
            yield Advice(text, evidence={"units": units}), heaviest_us
    if gathers and gathers["spans_hosts"]:
        how = (
            "give `fully_shard` a 2D mesh of hosts by devices"
            if is_new
            else "set `sharding_strategy` to `HYBRID_SHARD`"
        )
        text = f"Parameters are gathered across hosts. If the model fits on one host, {how}."
        yield Advice(text), exposed.us(ALL_GATHER)
    policy = "MixedPrecisionPolicy" if is_new else "MixedPrecision"
    if exposed.can_overlap and gathers and gathers["dtype"] == "float32":
        text = f"Parameters are sent as float32: use `{policy}(param_dtype=torch.bfloat16)`."
        yield Advice(text), exposed.us() * _HALF
    if exposed.row(ALL_GATHER, phase="backward"):
        how = (
            "`reshard_after_forward=False`" if is_new else "`sharding_strategy` to `SHARD_GRAD_OP`"
        )
        text = f"Backward gathers the parameters again. If there is memory to keep them, set {how}."
        action = exposed.action("reshard_after_forward", False) if is_new else None
        yield Advice(text, action), exposed.us(ALL_GATHER, phase="backward")
    if exposed.can_overlap and scatters and scatters["dtype"] == "float32":
        text = (
            f"Gradients are reduced as float32. `{policy}(reduce_dtype=torch.bfloat16)` halves "
            "them, at some cost in precision."
        )
        yield Advice(text), exposed.us(*_REDUCTIONS, phase="backward") * _HALF
    text = "Use larger micro-batches, to spread the same bytes over more work."
    if exposed.can_overlap:
        how = "`set_modules_to_forward_prefetch`" if is_new else "`forward_prefetch=True`"
        text += f" To start each all-gather sooner, use {how}."
    yield Advice(f"{text} `perfkit bandwidth` tests the link."), heaviest_us


def _for_deepspeed(exposed: Exposed) -> Iterator[Remedy]:
    stage = exposed.setup.get("zero_stage") or 0
    reductions = exposed.row(*_REDUCTIONS, phase="backward")
    reductions_us = exposed.us(*_REDUCTIONS, phase="backward")
    if stage and exposed.can_overlap and exposed.setup.get("overlap_comm") is False:
        text = "Backward waits for each bucket's reduction: set `overlap_comm` to true."
        yield Advice(text, exposed.action("zero_optimization.overlap_comm", True)), reductions_us
    if stage >= 2 and exposed.batches >= SEVERAL:
        text = (
            f"Stage {stage} reduces gradients in each of an update's {exposed.batches:.0f} "
            "micro-batches. Use fewer and larger ones, or stage 1 if whole gradients fit."
        )
        yield Advice(text), reductions_us * np.float32(1 - 1 / exposed.batches)
    if stage == 3 and (gathers := exposed.row(ALL_GATHER)):
        text = (
            "Parameters are gathered across hosts: set `zero_hpz_partition_size` to the ranks of "
            "one host."
            if gathers["spans_hosts"]
            else "Use stage 2 if the parameters fit on one device. If not, raise "
            "`stage3_prefetch_bucket_size`, `stage3_max_reuse_distance` and "
            "`stage3_param_persistence_threshold` as far as memory allows."
        )
        phases = ("backward",) if gathers["spans_hosts"] else ("forward", "backward")
        yield Advice(text), np.sum([exposed.us(ALL_GATHER, phase=each) for each in phases], 0)
    if exposed.can_overlap and reductions and reductions["dtype"] == "float32":
        text = (
            "Gradients are reduced as float32. Setting `communication_data_type` to `bf16` halves "
            "them, at some cost in precision."
        )
        yield Advice(text), reductions_us * _HALF
    text = (
        "Give each rank more samples for each update, or raise `reduce_bucket_size` and "
        "`allgather_bucket_size`. `perfkit bandwidth` tests the link."
    )
    yield Advice(text), exposed.us(exposed.heaviest["operation"])
