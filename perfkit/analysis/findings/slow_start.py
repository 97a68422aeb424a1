"""One place that holds up the first step."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from perfkit.analysis import startup
from perfkit.analysis.findings.finding import Advice, Finding
from perfkit.analysis.step_times import StepTimes
from perfkit.analysis.whole_job_types import WarmUpRow
from perfkit.analysis.words import duration, name_ranks
from perfkit.core import stages
from perfkit.runs.record import RankRecord, Run
from perfkit.runs.startup_row import StartupRow

_LEAST_S = 1.0
#: Of the job: from its launch to its last step, with the imports.
_LEAST_SHARE = 0.10
_MOST_FINDINGS = 2
# A first fetch that is no longer than this many usual ones only fills the loader's queue.
_LEAST_FETCHES = 50
# Each of these is one piece of work, however many lines it is called from.
_WHOLE_STAGES = (
    *(stages.HYPERPARAMETERS, stages.SANITY_CHECK, stages.RESTORING),
    *(stages.PROCESS_GROUP, stages.LOGGERS),
)
_ADVICE = {
    stages.HYPERPARAMETERS: "An argument of the module, such as a loader, a data set or a model, "
    "is copied and written out whole. Leave it out with `save_hyperparameters(ignore=[...])`.",
    stages.SANITY_CHECK: "Once validation is known to work, skip its pass before training.",
    stages.RESTORING: "Read the checkpoint from a local disk, and load it with `mmap=True` or in "
    "shards.",
    stages.PROCESS_GROUP: "Even the last rank to arrive waited this long. Check name resolution, "
    "and the interface in `NCCL_SOCKET_IFNAME` or `GLOO_SOCKET_IFNAME`.",
    stages.LOGGERS: "Check the way to the tracker's server, or let it work offline and sync later.",
    stages.DATA: "Prepare the data once and keep the result on disk, or do the work in the "
    "loader's workers.",
    stages.MODEL: "Keep the weights on a local disk, and do not initialise weights that are then "
    "loaded over.",
}
_USUAL_ADVICE = (
    "Every launch pays this. Do it once and keep the result on disk, or put it off until it is "
    "needed."
)
_SKIP_CHECK: dict[str, tuple[str, int | bool]] = {
    "lightning": ("num_sanity_val_steps", 0),
    "transformers": ("eval_on_start", False),
}


def find(host: StepTimes, warm_up: list[WarmUpRow], job_s: float) -> list[Finding]:
    if job_s <= _LEAST_S:
        return []
    least_s = max(_LEAST_S, _LEAST_SHARE * job_s)
    found = [*_places(host.run, job_s), *_first_fetch(host.run.ranks[0], warm_up, job_s)]
    costly = [each for each in found if least_s <= each.weight_s < job_s]
    return [
        replace(
            each,
            evidence=each.evidence | {"seconds": each.weight_s, "share": each.weight_s / job_s},
            lost_s=each.weight_s,
            speedup=job_s / (job_s - each.weight_s),
        )
        for each in sorted(costly, key=lambda each: -each.weight_s)[:_MOST_FINDINGS]
    ]


def _amount(seconds: float, job_s: float) -> str:
    return f"{duration(seconds)} ({seconds / job_s:.0%} of the job)"


def _places(run: Run, job_s: float) -> Iterator[Finding]:
    by_place: dict[str, dict[int, list[StartupRow]]] = defaultdict(lambda: defaultdict(list))
    for record in run.ranks:
        for row in startup.rows(record):
            if row["kind"] == "code" and row["stage"] not in (stages.UNSEEN, stages.OWN):
                whole = row["stage"] if row["stage"] in _WHOLE_STAGES else None
                by_place[whole or row["helper"] or row["where"]][record.rank].append(row)
    for place, by_rank in by_place.items():
        seconds = {rank: sum(row["seconds"] for row in rows) for rank, rows in by_rank.items()}
        # Ranks that come early to a meeting wait for the others' imports.
        is_meeting = place == stages.PROCESS_GROUP
        if is_meeting and len(seconds) < run.world_size:
            continue
        rank = (min if is_meeting else max)(seconds, key=seconds.__getitem__)
        slow = [each for each in seconds if seconds[each] >= seconds[rank] / 2]
        yield _place(run, by_rank[rank], slow if len(slow) < len(run.ranks) else [], job_s)


def _place(run: Run, rows: list[StartupRow], ranks: list[int], job_s: float) -> Finding:
    heaviest, seconds = max(rows, key=lambda row: row["seconds"]), sum(r["seconds"] for r in rows)
    stage, function = heaviest["stage"], heaviest["function"]
    what = stage or (f"a call of `{function}`" if function else "the script's own code")
    if heaviest["helper"] and len(rows) > 1 and stage not in _WHOLE_STAGES:
        helper = heaviest["helper"].rpartition(" in ")[2]
        is_named = (heaviest["where"] or "").endswith(f" in {helper}")
        what = "one function" if is_named else f"the function `{helper}`"
    on = f" on {name_ranks(ranks)}" if ranks else ""
    advice = Advice(_ADVICE.get(stage or "", _USUAL_ADVICE))
    framework = run.header["environment"].get("framework", "")
    if stage == stages.SANITY_CHECK and framework in _SKIP_CHECK:
        setting, value = _SKIP_CHECK[framework]
        text = f"{advice.text[:-1]}: `{setting}={value}`."
        advice = Advice(text, {"setting": setting, "value": value})
    return Finding(
        cause="startup",
        ranks=ranks,
        where=heaviest["where"],
        message=f"before the first step, {_amount(seconds, job_s)}{on} go to {what}",
        aside=f"`{caller}` calls it." if (caller := heaviest.get("caller")) else "",
        advice=advice,
        evidence={"stage": stage},
        weight_s=seconds,
    )


def _first_fetch(record: RankRecord, warm_up: list[WarmUpRow], job_s: float) -> Iterator[Finding]:
    seconds, skipped = startup.first_fetch_excess_s(record), startup.skipped_batches(record)
    where = next((row["where"] for row in warm_up if row["phase"] == "data" and row["where"]), None)
    if skipped:
        what = f"{skipped:,} batch{'es' * (skipped > 1)} before its first step"
        message = f"the run spends {_amount(seconds, job_s)} skipping {what}"
        advice = _do_not_skip(record)
    elif where and _is_a_one_off(record, seconds):
        message = f"the first batch takes {_amount(seconds, job_s)} to arrive"
        advice = Advice(
            "The data set does this before its first sample, as when it skips what a resumed run "
            "has seen, or fills a buffer. Seek to the place, or keep the result on disk."
        )
    else:
        return
    yield Finding(
        cause="startup",
        ranks=[],
        where=where,
        message=message,
        advice=advice,
        evidence={"stage": stages.SKIPPING if skipped else stages.DATA, "batches": skipped or None},
        weight_s=seconds,
    )


def _is_a_one_off(record: RankRecord, excess_s: float) -> bool:
    """Not so what comes again in later steps, nor the start of workers, which import a lot."""
    if not excess_s:
        return False
    later_s = record.host.us["data"][1:] / 1e6
    has_workers = startup.has_workers(record)
    is_resumed = bool(record.header.get("first_step"))
    stands_out = excess_s >= max(_LEAST_FETCHES * float(np.mean(later_s)), 2 * later_s.max())
    return stands_out and (not has_workers or (is_resumed and startup.reads_a_stream(record)))


def _do_not_skip(record: RankRecord) -> Advice:
    stateful = "a loader that saves its place, such as torchdata's `StatefulDataLoader`"
    if setting := record.header.get("setting_names", {}).get("skip_no_batches"):
        return Advice(
            f"Set `{setting}=True`, which starts the data again from its beginning, or use "
            f"{stateful}.",
            {"setting": setting, "value": True},
        )
    return Advice(f"Skip in the sampler, so that nothing is read, or use {stateful}.")
