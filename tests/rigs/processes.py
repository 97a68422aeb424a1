"""Child processes for tests, each with a time limit."""

import os
import socket
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def child_env(**extra):
    """The environment for a child that can import `tests.rigs`."""
    return {**os.environ, "PYTHONPATH": str(ROOT), **{k: str(v) for k, v in extra.items()}}


def run_python(*args, env=None, cwd=None, timeout_s=180, check=True):
    done = subprocess.run(
        [sys.executable, *map(str, args)],
        env=child_env(**(env or {})),
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=timeout_s,
    )
    if check:
        assert done.returncode == 0, done.stdout + done.stderr
    return done


def run_cli(*args, **kwargs):
    return run_python("-m", "perfkit", *args, **kwargs)
