"""The page's tables, as text that is ready to show. Each has a limit on its rows."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from perfkit.analysis.bins import NOT_WORK
from perfkit.analysis.flatten import flatten
from perfkit.analysis.words import counted, duration, figure, name_ranks, size
from perfkit.output import rows
from perfkit.output.page.charts import STACK_ORDER
from perfkit.output.rows import Summary
from perfkit.transfer.sizes import format_bytes

_MOST_ROWS = 12
_MOST_NAMES = 60
_MOST_FIELDS = 200
_MOST_RANK_BARS = 8
_BUSIEST_SHOWN = 3
_MOST_SPREADS = 3
# Below this share of wall time, the least and the most would read the same.
_LEAST_SPREAD_SHARE = 0.002
_TRACE_COLUMNS = {
    "compute_us": "compute",
    "exposed_comm_us": "exposed comm",
    "overlapped_comm_us": "overlapped comm",
    "exposed_copy_us": "exposed copies",
    "idle_us": "idle",
    "host_us": "host",
}


@dataclass
class Table:
    headings: list[str]
    rows: list[list[str]]
    limit: int = _MOST_ROWS
    #: The first so many columns are words, and the others figures.
    words: int = 1


def _ms(seconds: float) -> str:
    return f"{seconds * 1e3:,.2f}"


def headline(finding: Summary) -> str:
    """The message, without the line and the gain, which the page sets beside it."""
    words = str(finding["message"]).partition(" Fixing it makes")[0]
    return words.replace(f", at {finding['where']}.", ".")


def tiles(run: Summary) -> list[tuple[str, str, str]]:
    """The key figures: a name, a value and a remark."""
    if not run["steps"]:
        return []
    step_ms, rates, startup_s = run["step_ms"], run["throughput"], run["startup_s"]
    startup = f"after {duration(startup_s)} of start-up" if startup_s else ""
    result = [("Wall time", duration(run["wall_s"]), startup)]
    if step_ms["p50"] is not None:
        p50, p95, longest = (duration(step_ms[key] / 1e3) for key in ("p50", "p95", "max"))
        result.append(("Median step", p50, f"p95 {p95}, max {longest}"))
    steady_s = run["steady"]["phases_s"]
    if (whole_s := sum(steady_s.values())) > 0:
        share = sum(steady_s[phase] for phase in STACK_ORDER[:3]) / whole_s
        result.append(("Training work", f"{share:.0%}", "model and optimizer"))
    for unit in ("samples", "tokens"):
        if rate := rates[f"{unit}_per_s"]:
            result.append((f"{unit.title()} a second", figure(rate), "of the whole job"))
    if rates["mfu"]:
        result.append(("MFU", f"{rates['mfu']:.1%}", "of the stated peak"))
    for place, peak in list(rows.peak_memory_bytes(run).items())[:1]:
        result.append(("Peak memory", size(peak), f"on the {place}"))
    return result


def rank_bars(run: Summary) -> list[dict[str, Any]]:
    """Every rank or, of many, the busiest, the median and the least busy."""

    def own_s(rank: Summary) -> float:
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


def events(run: Summary) -> Table:
    longest = sorted(run["events"], key=lambda event: -event["excess_ms"])
    return Table(
        ["step", "cause", "rank", "length", "over the usual"],
        [
            [
                f"{event['step']:,}",
                event["cause"] + f" in {event['phase']}" * (event["cause"] != event["phase"]),
                "several" if event["rank"] is None else str(event["rank"]),
                *(duration(event[key] / 1e3) for key in ("length_ms", "excess_ms")),
            ]
            for event in longest
        ],
        words=2,
    )


def fetches(run: Summary) -> Table:
    ranks = sorted(run["dataloader"]["ranks"], key=lambda rank: -rank["mean_ms"])
    cells = [[str(r["rank"]), f"{r['mean_ms']:,.2f}", f"{r['max_ms']:,.2f}"] for r in ranks]
    return Table(["rank, slowest first", "mean ms", "max ms"], cells, limit=4)


def timers(run: Summary) -> Table:
    """Each timer on the rank where it took longest."""
    worst: dict[str, tuple[Summary, int]] = {}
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
            + [_ms(timer[key]) for key in ("mean_s", "p50_s", "p95_s", "max_s")]
            for name, (timer, rank) in sorted(worst.items(), key=lambda i: -i[1][0]["total_s"])
        ],
        limit=_MOST_NAMES,
        words=2,
    )


def counters(run: Summary) -> Table:
    totals: dict[str, float] = defaultdict(int)
    rates: dict[str, float] = defaultdict(float)
    for rank in run["ranks"]:
        for name, total in rank["counters"].items():
            totals[name] += total
            rates[name] += rank["counters_per_s"][name] or 0
    cells = [
        [
            name,
            f"{n:,}" if isinstance(n, int) else figure(n),
            figure(rates[name]) if rates[name] else "",
        ]
        for name, n in totals.items()
    ]
    heading = "counter" + ", summed over ranks" * (run["world_size"] > 1)
    return Table([heading, "total", "a second"], cells, limit=_MOST_NAMES)


def probes(result: Summary) -> Table:
    return Table(
        ["probe", "size", "GB/s", "min", "max", "bus GB/s", "slow"],
        [
            [
                probe["kind"] + {True: " pinned", False: " pageable", None: ""}[probe["pinned"]],
                format_bytes(probe["size_bytes"]),
                *(
                    "" if (rate := probe[f"{key}gb_per_s"]) is None else f"{rate:,.3f}"
                    for key in ("", "min_", "max_", "bus_")
                ),
                name_ranks(probe["slow_ranks"]) if probe["slow_ranks"] else "",
            ]
            for probe in result["probes"]
        ],
        limit=_MOST_NAMES,
    )


def windows(run: Summary) -> Table:
    def steps(window: Summary) -> str:
        end = "the end" if window["end"] is None else f"{window['end'] - 1:,}"
        return f"{window['start']:,} to {end}"

    def files(paths: list[str]) -> str:
        return "".join(paths[:1]) + f" and {counted(len(paths) - 1, 'other')}" * (len(paths) > 1)

    cells = [
        [steps(window), name_ranks(window["ranks"]), window["message"], files(window["paths"])]
        for window in run["traces"]
    ]
    return Table(["steps", "ranks", "outcome", "trace"], cells, limit=_MOST_NAMES, words=4)


def trace(entry: Summary) -> list[Table]:
    """One rank's steps, and the names that took longest."""
    steps = entry["steps"]
    keys = [key for key in _TRACE_COLUMNS if any(step[key] is not None for step in steps)]
    cells = [
        ["no step" if step["step"] is None else f"{step['step']:,}"]
        + ["" if step[key] is None else _ms(step[key] / 1e6) for key in keys]
        for step in steps
    ]
    tops = {"kernel": entry["top_kernels"]}
    if not entry["top_kernels"]:
        tops = {"named range": entry["top_ranges"], "host operator": entry["top_host_ops"]}
    return [Table(["step", *(f"{_TRACE_COLUMNS[key]} ms" for key in keys)], cells)] + [
        Table(
            [heading, "calls", "total ms"],
            [[top["name"], f"{top['count']:,}", _ms(top["total_us"] / 1e6)] for top in names],
        )
        for heading, names in tops.items()
    ]


def fields(values: Summary) -> Table:
    def shown(name: str, value: Any) -> str:
        is_size = name.endswith("_bytes") and isinstance(value, int) and 0 <= value < 1e30
        return size(value) if is_size else rows.plain_value(value)

    cells = [[name, shown(name, value)] for name, value in flatten(values).items()]
    return Table([], cells, limit=_MOST_FIELDS, words=2)
