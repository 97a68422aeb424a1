"""The page's tables, as text that is ready to show. Each has a limit on its rows."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypedDict

from perfkit.analysis.device_type import DeviceUse
from perfkit.analysis.flatten import flatten
from perfkit.analysis.formulas import NOT_WORK
from perfkit.analysis.summary_types import Dataloader, RankSummary, Summary, TraceWindowEntry
from perfkit.analysis.words import counted, duration, figure, name_ranks, size
from perfkit.analysis.workers_type import LoaderWorkers
from perfkit.render import device, rows, work
from perfkit.render.page.charts import STACK_ORDER
from perfkit.runs.durations import TimerFigures
from perfkit.runs.lines import Bandwidth
from perfkit.transfer.sizes import format_bytes

_MOST_ROWS = 12
_MOST_NAMES = 60
_MOST_FIELDS = 200
_MOST_RANK_BARS = 8
_BUSIEST_SHOWN = 3
_MOST_SPREADS = 3
# Below this share of wall time, the least and the most would read the same.
_LEAST_SPREAD_SHARE = 0.002


@dataclass
class Table:
    headings: list[str]
    rows: list[list[str]]
    limit: int = _MOST_ROWS
    #: The first so many columns are words, and the others figures.
    words: int = 1


class RankBar(TypedDict):
    rank: int
    remark: str
    blamed: bool
    waits: str
    #: Each phase, its width in percent, and its time.
    parts: list[tuple[str, float, str]]


def _ms(seconds: float) -> str:
    return f"{seconds * 1e3:,.2f}"


def tiles(run: Summary) -> list[tuple[str, str, str]]:
    """The key figures: a name, a value and a remark."""
    if not run["steps"]:
        return []
    rates, startup_s = run["throughput"], run["startup_s"]
    startup = f"after {duration(startup_s)} of start-up" if startup_s else ""
    result = [("Wall time", duration(run["wall_s"]), startup)]
    if step := rows.step_percentiles(run):
        result.append(("Median step", step["p50"], f"p95 {step['p95']}, max {step['max']}"))
    steady_s = run["steady"]["phases_s"]
    if (whole_s := sum(steady_s.values())) > 0:
        share = sum(steady_s[phase] for phase in STACK_ORDER[:3]) / whole_s
        result.append(("Training work", f"{share:.0%}", "model and optimizer"))
    for unit, rate in rows.rates(run).items():
        padding = rates["padding_share"] if unit == "tokens" else None
        remark = f"and {padding:.0%} padding" if padding else "of the whole job"
        result.append((f"{unit.title()} a second", figure(rate), remark))
    if rates["mfu"]:
        result.append(("MFU", f"{rates['mfu']:.1%}", f"of {work.peak(run)}"))
    elif rates["flops_per_s"]:
        result.append(("Compute", work.efficiency(run), "no peak is known"))
    for place, peak in list(rows.peak_memory_bytes(run).items())[:1]:
        result.append(("Peak memory", size(peak), f"on the {place}{rows.peak_caveat(run, place)}"))
    return result


def rank_bars(run: Summary) -> list[RankBar]:
    """Every rank or, of many, the busiest, the median and the least busy."""

    def own_s(rank: RankSummary) -> float:
        return float(sum(s for phase, s in rank["phases_s"].items() if phase not in NOT_WORK))

    shown = [(rank, "") for rank in run["ranks"]]
    if len(shown) > _MOST_RANK_BARS:
        order = sorted(run["ranks"], key=own_s, reverse=True)
        shown = [(rank, "") for rank in order[:_BUSIEST_SHOWN]]
        shown += [(order[len(order) // 2], "median"), (order[-1], "least")]
    longest_s = max(rank["wall_s"] for rank in run["ranks"])
    culprits = {rank for finding in run["findings"] for rank in finding["ranks"]}
    return [
        {
            "rank": rank["rank"],
            "remark": remark,
            "blamed": rank["rank"] in culprits,
            "waits": f"{rank['phases_s']['wait'] / (rank['wall_s'] or 1):.0%}",
            "parts": [
                (phase, 100 * seconds / longest_s, duration(seconds))
                for phase in STACK_ORDER
                if (seconds := rank["phases_s"][phase]) > 0.001 * longest_s > 0
            ],
        }
        for rank, remark in shown
    ]


def spreads(run: Summary) -> Table:
    """The phases of work in which the ranks differ most."""
    ends = []
    for phase in (phase for phase in STACK_ORDER if phase not in NOT_WORK):
        by_rank = [(rank["phases_s"][phase], rank["rank"]) for rank in run["ranks"]]
        (least_s, _), (most_s, rank) = min(by_rank), max(by_rank)
        if most_s - least_s > _LEAST_SPREAD_SHARE * run["wall_s"]:
            ends.append((most_s - least_s, [phase, duration(least_s), duration(most_s), str(rank)]))
    cells = [row for _, row in sorted(ends, reverse=True)[:_MOST_SPREADS]]
    return Table(["largest differences", "least", "most", "on rank"], cells)


def hot_lines(run: Summary, phase: str) -> Table:
    cells = [
        [row["where"], row["function"] or "", duration(row["seconds"]), f"{row['share']:.1%}"]
        for row in run["hot_lines"]
        if row["phase"] == phase
    ]
    return Table(["line", "function under it", "time", "share"], cells, limit=6, words=2)


def idle_time(use: DeviceUse) -> Table:
    cells = [[phase, device.between(share)] for phase, share in use["idle_by_phase"].items()]
    return Table(["idle in", "share of all the time"], cells, limit=6)


def syncs(use: DeviceUse) -> Table:
    cells = [
        [s["where"], s["phase"], s["kind"], f"{s['count']:,}", f"{s['saved_share']:.0%}"]
        for s in use["syncs"] or ()
    ]
    headings = ["the host waits at", "phase", "kind", "times a step", "saved without it"]
    return Table(headings, cells, limit=6, words=3)


def worker_lines(loader: LoaderWorkers) -> Table:
    cells = [
        [row["where"], row["function"] or "", row["part"], f"{row['share']:.0%}"]
        for row in loader["hot_lines"]
    ]
    return Table(["line", "function under it", "part", "share"], cells, limit=6, words=3)


def modules(run: Summary) -> Table:
    heaviest = run["model"]["heaviest_modules"]
    has_times = any(module["time_share"] is not None for module in heaviest)
    cells = [
        [work.module_name(module), module["type"], f"{module['operators']:,}"]
        + ["" if module["flops_share"] is None else f"{module['flops_share']:.1%}"]
        + [f"{module['time_share'] or 0:.1%}"] * has_times
        for module in heaviest
    ]
    return Table(["module", "class", "operators", "FLOPs", *["time"] * has_times], cells, words=2)


def events(run: Summary) -> Table:
    longest = sorted(run["events"], key=lambda event: -event["excess_ms"])
    return Table(
        ["step", "cause", "rank", "length", "over the usual"],
        [
            [
                f"{event['step']:,}",
                event["cause"] + f" in {event['phase']}" * (event["cause"] != event["phase"]),
                "several" if event["rank"] is None else str(event["rank"]),
                *(duration(ms / 1e3) for ms in (event["length_ms"], event["excess_ms"])),
            ]
            for event in longest
        ],
        words=2,
    )


def fetches(dataloader: Dataloader) -> Table:
    ranks = sorted(dataloader["ranks"], key=lambda rank: -rank["mean_ms"])
    cells = [[str(r["rank"]), f"{r['mean_ms']:,.2f}", f"{r['max_ms']:,.2f}"] for r in ranks]
    return Table(["rank, slowest first", "mean ms", "max ms"], cells, limit=4)


def timers(run: Summary) -> Table:
    """Each timer on the rank where it took longest."""
    worst: dict[str, tuple[TimerFigures, int]] = {}
    for rank in run["ranks"]:
        for name, timer in rank["timers"].items():
            if name not in worst or timer["total_s"] > worst[name][0]["total_s"]:
                worst[name] = timer, rank["rank"]
    several = run["world_size"] > 1
    return Table(
        ["timer", "clock", *["slowest rank"] * several, "count", "total s"]
        + [f"{name} ms" for name in ("mean", "p50", "p95", "max")],
        [
            [name, timer["clock"], *[str(rank)] * several, f"{timer['count']:,}"]
            + [f"{timer['total_s']:,.2f}"]
            + [_ms(s) for s in (timer["mean_s"], timer["p50_s"], timer["p95_s"], timer["max_s"])]
            for name, (timer, rank) in sorted(worst.items(), key=lambda i: -i[1][0]["total_s"])
        ],
        limit=_MOST_NAMES,
        words=2,
    )


def counters(run: Summary) -> Table:
    totals: dict[str, float] = defaultdict(int)
    rates: dict[str, float] = defaultdict(float)
    counted_by: dict[str, list[int]] = defaultdict(list)
    for rank in run["ranks"]:
        for name, total in rank["counters"].items():
            totals[name] += total
            rates[name] += rank["counters_per_s"][name] or 0
            counted_by[name].append(rank["rank"])
    partial = {name for name, ranks in counted_by.items() if len(ranks) < run["world_size"]}
    cells = [
        [
            f"{name} (only {name_ranks(counted_by[name])})" if name in partial else name,
            f"{n:,}" if isinstance(n, int) else figure(n),
            figure(rates[name]) if rates[name] else "",
        ]
        for name, n in totals.items()
    ]
    heading = "counter" + ", summed over ranks" * (run["world_size"] > 1)
    return Table([heading, "total", "a second"], cells, limit=_MOST_NAMES)


def probes(result: Bandwidth) -> Table:
    return Table(
        ["probe", "size", "GB/s", "min", "max", "bus GB/s", "slow"],
        [
            [
                probe["kind"] + {True: " pinned", False: " pageable", None: ""}[probe["pinned"]],
                format_bytes(probe["size_bytes"]),
                *(
                    f"{rate:,.3f}"
                    for rate in (probe["gb_per_s"], probe["min_gb_per_s"], probe["max_gb_per_s"])
                ),
                "" if probe["bus_gb_per_s"] is None else f"{probe['bus_gb_per_s']:,.3f}",
                name_ranks(probe["slow_ranks"]) if probe["slow_ranks"] else "",
            ]
            for probe in result["probes"]
        ],
        limit=_MOST_NAMES,
    )


def trace_windows(run: Summary) -> Table:
    def steps(window: TraceWindowEntry) -> str:
        end = "the end" if window["end"] is None else f"{window['end'] - 1:,}"
        return f"{window['start']:,} to {end}"

    def files(paths: list[str]) -> str:
        return "".join(paths[:1]) + f" and {counted(len(paths) - 1, 'other')}" * (len(paths) > 1)

    cells = [
        [steps(window), name_ranks(window["ranks"]), window["message"], files(window["paths"])]
        for window in run["traces"]
    ]
    return Table(["steps", "ranks", "outcome", "trace"], cells, limit=_MOST_NAMES, words=4)


def fields(values: Mapping[str, object]) -> Table:
    def shown(name: str, value: Any) -> str:
        is_size = name.endswith("_bytes") and isinstance(value, int) and 0 <= value < 1e30
        return size(value) if is_size else rows.plain_value(value)

    cells = [[name, shown(name, value)] for name, value in flatten(values).items()]
    return Table([], cells, limit=_MOST_FIELDS, words=2)
