"""What became of each trace window, from the `trace` lines of the ranks' records."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

Line = Mapping[str, Any]

_HEADLINES = {
    "planned": "no trace yet",
    "not_reached": "never reached",
    "refused": "refused",
    "no_trace": "left no trace",
}
_STILL_PLANNED = "the job is still running, or was killed before the window closed"


def describe_windows(lines_by_rank: Mapping[int, Iterable[Line]]) -> list[dict[str, Any]]:
    """One entry for each window, in order of steps; several if its ranks fared differently."""
    entries: dict[tuple[int, str], dict[str, Any]] = {}
    for rank, lines in sorted(lines_by_rank.items()):
        for number, line in _last_of_each_window(lines).items():
            message = _message(line)
            entry = entries.setdefault(
                (number, message),
                {
                    **{key: line.get(key) for key in ("trigger", "start", "end", "status")},
                    "steps_captured": line.get("steps", 0),
                    "ranks": [],
                    "paths": [],
                    "message": message,
                },
            )
            entry["ranks"].append(rank)
            if isinstance(line.get("path"), str):
                entry["paths"].append(line["path"])
    return sorted(entries.values(), key=lambda entry: entry["start"])


def _last_of_each_window(lines: Iterable[Line]) -> dict[int, Line]:
    return {line["window"]: line for line in lines if _is_whole(line)}


def _is_whole(line: Line) -> bool:
    captured = line.get("status") == "captured"
    numbers = ("window", "start", *(("first_step", "steps") if captured else ()))
    return (
        all(isinstance(line.get(key), int) for key in numbers)
        and isinstance(line.get("end"), int | None)
        and (captured or str(line.get("status")) in _HEADLINES)
    )


def _message(line: Line) -> str:
    start, end, status = line["start"], line.get("end"), line["status"]
    reason = _STILL_PLANNED if status == "planned" else line.get("reason")
    if status != "captured":
        headline = _HEADLINES[status]
    else:
        count, first = line["steps"], line["first_step"]
        wanted = count if end is None else end - start
        share = f"{count}" if end is None else f"{count} of {wanted}"
        headline = f"{share} step{'' if wanted == 1 else 's'} captured"
        if first > start:
            headline += f", from step {first}"
    details = "; ".join(str(part) for part in (reason, line.get("note")) if part)
    return f"{headline} ({details})" if details else headline
