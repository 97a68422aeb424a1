"""`perfkit list` in a terminal."""

from __future__ import annotations

import os

from rich.console import RenderableType
from rich.table import Table

from perfkit.analysis.listing import ListedRun
from perfkit.analysis.words import figure
from perfkit.render.rows import plain_value
from perfkit.render.screen import Tidy, text

_MOST_SETTINGS = 6


def render_listing(runs: list[ListedRun], folder: str) -> RenderableType:
    table = Table(box=None, pad_edge=False, header_style="bold")
    table.add_column("run", overflow="fold")
    for heading in ("steps", "ms a step", "samples/s"):
        table.add_column(heading, justify="right", no_wrap=True, overflow="crop")
    table.add_column("top finding", overflow="fold")
    has_settings = any(run["settings"] for run in runs)
    if has_settings:
        table.add_column("settings that differ", overflow="fold")
    for run in runs:
        rates = (figure(value) if value else "" for value in (run["step_ms"], run["samples_per_s"]))
        steps = "" if run["steps"] is None else f"{run['steps']:,}"
        cells = [_name(run["path"], folder), steps, *rates, _outcome(run)]
        table.add_row(*map(text, cells + [_settings(run)] * has_settings))
    return Tidy(table)


def _name(path: str, folder: str) -> str:
    return path.removeprefix(os.path.join(os.path.expanduser(folder), "")) or path


def _outcome(run: ListedRun) -> str:
    words = "none" if run["steps"] else ""
    if finding := run["top_finding"]:
        words = finding["cause"] + (f" {finding['speedup']:.2f}x" if finding["speedup"] else "")
    return words if run["status"] == "finished" else f"{words} ({run['status']})".strip()


def _settings(run: ListedRun) -> str:
    pairs = [f"{name}={plain_value(value)}" for name, value in run["settings"].items()]
    more = [f"and {len(pairs) - _MOST_SETTINGS} more"] * (len(pairs) > _MOST_SETTINGS)
    return " ".join(pairs[:_MOST_SETTINGS] + more)
