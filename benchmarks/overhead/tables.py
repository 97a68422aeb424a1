"""Markdown tables, and the targets that decide the exit code."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from benchmarks.overhead.stats import Estimate


@dataclass(frozen=True)
class Target:
    name: str
    wanted: str
    measured: str
    met: bool
    #: The interval reaches both sides of the limit.
    close: bool = False

    @property
    def verdict(self) -> str:
        return ("met" if self.met else "**MISSED**") + (", within the noise" if self.close else "")


def under(name: str, measured: Estimate | float, limit: float, spec: str = ".1f") -> Target:
    if isinstance(measured, Estimate):
        value, close = measured.value, measured.low < limit <= measured.high
    else:
        value, close = measured, False
    return Target(name, f"under {limit:g}", format(measured, spec), value < limit, close)


def exactly(name: str, measured: int, wanted: int) -> Target:
    return Target(name, f"{wanted:,}", f"{measured:,}", measured == wanted)


def print_table(title: str, headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n### {title}\n")
    for row in (headings, ["---"] * len(headings), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
