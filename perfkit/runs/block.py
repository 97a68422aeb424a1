"""Consecutive steps on one clock, column by column, and their form as a line of the record."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

Column = list[int]


@dataclass
class Block:
    clock: str
    first_step: int
    n: int
    #: Microseconds booked to each slot. A step's slots add up to its length.
    us: dict[str, Column]
    #: What else is known of each step; docs/run-folder.md lists the columns. One that is absent
    #: is all zeros.
    facts: dict[str, Column]

    def as_record(self) -> dict[str, Any]:
        return {
            "clock": self.clock,
            "first_step": self.first_step,
            "n": self.n,
            "us": _compact(self.us),
            "facts": _compact(self.facts),
        }


def _compact(columns: dict[str, Column]) -> dict[str, int | list[int]]:
    """A column of one value is written as that value, and a column of zeros not at all."""
    result: dict[str, int | list[int]] = {}
    for name, values in columns.items():
        if values.count(values[0]) < len(values):
            result[name] = values
        elif values[0]:
            result[name] = values[0]
    return result
