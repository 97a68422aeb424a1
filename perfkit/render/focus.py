"""Which parts of a report bear on where this run's time goes. The others get little space."""

from __future__ import annotations

from perfkit.analysis.summary_types import Summary

_NOTABLE_SHARE = 0.05
_NOTABLE_STARTUP_SHARE = 0.25
_NOTABLE_WARM_UP_SHARE = 0.1
_ABOUT_THE_MODEL = ("forward", "backward", "optimizer", "host_bound", "padding", "precision")
_ABOUT_LOADING = ("data", "h2d", "threads", "memory_growth")


def _causes(summary: Summary) -> set[str]:
    return {finding["cause"] for finding in summary["findings"]}


def _takes_time(summary: Summary, *phases: str) -> bool:
    phases_s = summary["steady"]["phases_s"]
    return sum(phases_s[phase] for phase in phases) > _NOTABLE_SHARE * sum(phases_s.values())


def is_on_the_model(summary: Summary) -> bool:
    """By the top finding alone. A later one gets its turn once that is mended."""
    findings = summary["findings"]
    return not findings or findings[0]["cause"] in (*_ABOUT_THE_MODEL, "small_batch", "setting")


def is_on_loading(summary: Summary) -> bool:
    return _takes_time(summary, "data") or not _causes(summary).isdisjoint(_ABOUT_LOADING)


def warms_up_slowly(summary: Summary) -> bool:
    return summary["warm_up"]["wall_s"] >= _NOTABLE_WARM_UP_SHARE * summary["wall_s"]


def folded_sections(summary: Summary) -> set[str]:
    """The ids of the page's sections that open only on a click."""
    causes, wall_s = _causes(summary), summary["wall_s"]
    before_s = (summary["startup_s"] or 0) + summary["warm_up"]["wall_s"]
    starts_slowly = before_s > _NOTABLE_STARTUP_SHARE * (before_s + wall_s)
    has_restarts = len(summary["attempts"]) > 1
    is_open = {
        ("workers", "dataloader"): is_on_loading(summary),
        ("model",): is_on_the_model(summary),
        ("collectives",): _takes_time(summary, "comm", "wait"),
        ("start-up", "goodput"): starts_slowly or has_restarts or "startup" in causes,
        ("settings", "environment"): not summary["steps"],
    }
    return {section for sections, shown in is_open.items() if not shown for section in sections}
