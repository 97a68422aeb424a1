"""Every run under a folder, however deep, with the overrides that Hydra gave it."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

import yaml

from perfkit.core.errors import PerfKitError
from perfkit.runs.layout import DEFAULT_PARENT, RecordName
from perfkit.runs.schema import parse
from perfkit.runs.source import is_url

_NEVER_HOLD_RUNS = ("node_modules", "site-packages", "__pycache__")
# As in multirun/DATE/TIME/NUMBER.
_DEEPEST_HYDRA_JOB = 4


def runs_under(folder: str) -> list[str]:
    """In order of name."""
    if is_url(folder):
        return _remote_runs(folder)
    root = Path(os.path.expanduser(folder))
    if not root.is_dir():
        raise PerfKitError(f"{folder} {'is not a folder' if root.exists() else 'does not exist'}")
    return sorted({*_local_runs(root), *_runs_of_hydra_jobs(root.resolve())}, key=_natural)


def _natural(path: str) -> list[str]:
    """Hydra numbers its jobs, and 10 comes after 9."""
    return [part.zfill(12) if part.isdecimal() else part for part in Path(path).parts]


def _local_runs(root: Path) -> Iterator[str]:
    for folder, inner, files in os.walk(root):
        inner[:] = [name for name in inner if name[0] != "." and name not in _NEVER_HOLD_RUNS]
        if any(map(RecordName.parse, files)):
            inner.clear()
            yield os.path.normpath(folder)


def _remote_runs(url: str) -> list[str]:
    import fsspec

    try:
        file_system, root = fsspec.core.url_to_fs(url, use_listings_cache=False)
        files = [name.rpartition("/") for name in file_system.find(root)]
    except Exception as error:  # Each fsspec back end has exception classes of its own.
        raise PerfKitError(f"cannot read {url}: {error}") from error
    folders = {folder for folder, _, name in files if RecordName.parse(name)}
    return sorted(url.rstrip("/") + folder.removeprefix(root.rstrip("/")) for folder in folders)


def _runs_of_hydra_jobs(root: Path) -> Iterator[str]:
    """Hydra does not change the directory by default, so its jobs' runs lie beside `multirun`."""
    for parent in root.parents[:_DEEPEST_HYDRA_JOB]:
        for run in _local_runs(parent / DEFAULT_PARENT):
            job = _hydra_folder(Path(run))
            if job and Path(job).is_relative_to(root) and not Path(run).is_relative_to(root):
                yield os.path.relpath(run)


def _hydra_folder(run: Path) -> str | None:
    try:
        with max(run.glob("attempt*.jsonl")).open("rb") as file:
            folder = parse(file.readline()).get("hydra_folder")
    except (OSError, ValueError):
        return None
    return folder if isinstance(folder, str) else None


def hydra_overrides(run: str, job_folder: str | None) -> dict[str, str]:
    """From the job's folder that the record names, or else from one around the run."""
    around = [] if is_url(run) else [Path(run).resolve(), *Path(run).resolve().parents]
    for folder in [*around[:3], *([Path(job_folder)] if job_folder else [])]:
        try:
            overrides = yaml.safe_load((folder / ".hydra/overrides.yaml").read_text("utf-8"))
        except (OSError, ValueError, yaml.YAMLError):
            continue
        if isinstance(overrides, list):
            pairs = (str(each).partition("=") for each in overrides)
            return {name.lstrip("+"): value for name, _, value in pairs}
    return {}
