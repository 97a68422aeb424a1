"""traceml-ai: its private install, its launcher, and what it recorded."""

from __future__ import annotations

import contextlib
import sqlite3
import subprocess
import sys
from pathlib import Path

import psutil

VERSION = "0.5.0"
ROOT = Path(__file__).parents[2]
INSTALL = ROOT / ".cache" / f"traceml-ai-{VERSION}-{sys.implementation.cache_tag}"
# With the rest of its requirements, which perfkit shares, pip would shadow the project's copies.
_PACKAGES = (f"traceml-ai=={VERSION}", "msgspec", "nvidia-ml-py")


def install() -> None:
    if INSTALL.exists():
        return
    print(f"Installing traceml-ai {VERSION} into {INSTALL}", file=sys.stderr)
    partial = INSTALL.with_name(INSTALL.name + ".partial")
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    subprocess.run([*pip, "--no-deps", "--upgrade", "--target", partial, *_PACKAGES], check=True)
    partial.rename(INSTALL)


def launcher(master_port: int, aggregator_port: int) -> list[str]:
    """It starts its aggregator, then torchrun. At its default interval it drops such fast steps."""
    return [
        *(sys.executable, str(INSTALL / "bin" / "traceml"), "run"),
        *("--interval", "0.25", "--logs-dir", "traceml", "--no-save-training-output"),
        *("--master-addr", "127.0.0.1", "--master-port", str(master_port)),
        *("--aggregator-bind-host", "127.0.0.1", "--aggregator-port", str(aggregator_port)),
    ]


def aggregator_cpu_s(launcher_pid: int) -> float:
    children = psutil.Process(launcher_pid).children()
    (aggregator,) = (child for child in children if "aggregator_main" in " ".join(child.cmdline()))
    return sum(aggregator.cpu_times()[:2])


def steps_seen(folder: Path) -> int:
    (database,) = folder.glob("traceml/*/aggregator/telemetry")
    with contextlib.closing(sqlite3.connect(database)) as connection:
        query = "SELECT COUNT(DISTINCT step) FROM step_time_samples"
        return int(connection.execute(query).fetchone()[0])
