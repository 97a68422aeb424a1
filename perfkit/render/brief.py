"""Which hot lines and facts get the room that the findings and the table leave on one screen."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import NamedTuple

from perfkit.analysis.summary_types import HotLine, Summary
from perfkit.core.job import TOPICS
from perfkit.render import focus

# The facts that give way, the most telling first. A fact that is not listed is always shown.
_BEFORE_HOT_LINES = ("device", "syncs", "collectives")
_AFTER_HOT_LINES = (
    *("long steps", "workers", "heaviest", "peak memory", "start-up"),
    *("model", "set-up", "fetch", "warm-up"),
)
# Of the run. A lighter line is not worth its room.
_LEAST_LINE_SHARE = 0.04
_FIRST_LINES = 3


class Details(NamedTuple):
    hot_lines: list[HotLine]
    #: A name and its words. One with no name continues the one above.
    facts: list[tuple[str, str]]


def fitted(
    summary: Summary, topics: Collection[str], details: Details, fits: Callable[[Details], bool]
) -> Details:
    """Those that are always shown, and as many of the others as fit."""
    names: list[str] = []
    for name, _ in details.facts:
        names.append(name or names[-1])

    def only(kept: list[str | HotLine]) -> Details:
        facts = [fact for fact, name in zip(details.facts, names, strict=True) if name in kept]
        return Details([line for line in details.hot_lines if line in kept], facts)

    optional = {*_BEFORE_HOT_LINES, *_AFTER_HOT_LINES} - _called_for(summary, topics)
    kept: list[str | HotLine] = [name for name in names if name not in optional]
    lines = [line for line in details.hot_lines if line["share"] >= _LEAST_LINE_SHARE]
    lines.sort(key=lambda line: -line["share"])

    def add_facts(in_order: tuple[str, ...]) -> None:
        for name in in_order:
            if name in names and fits(only([*kept, name])):
                kept.append(name)

    def add_lines(most: int) -> None:
        """It stops at the first that does not fit, or a lighter one would pass for the heaviest."""
        for line in (line for line in lines[:most] if line not in kept):
            if not fits(only([*kept, line])):
                return
            kept.append(line)

    add_facts(_BEFORE_HOT_LINES)
    add_lines(_FIRST_LINES)
    add_facts(_AFTER_HOT_LINES)
    add_lines(len(lines))
    return only(kept)


def _called_for(summary: Summary, topics: Collection[str]) -> set[str]:
    """By this run, or by a callback that the user chose for them."""
    is_chosen = set(topics) != TOPICS
    called_for = {
        "start-up": any(finding["cause"] == "startup" for finding in summary["findings"]),
        "warm-up": focus.warms_up_slowly(summary),
        "fetch": is_chosen,
        "workers": is_chosen,
    }
    return {name for name, is_called_for in called_for.items() if is_called_for}
