"""perfkit as a user has it: a wheel, installed in a virtual environment outside the checkout.

A test module imports the `installed` fixture. The wheel is built once in each process.
"""

import functools
import os
import signal
import site
import subprocess
import sys
import sysconfig
import venv
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.rigs.processes import ROOT


@dataclass(frozen=True)
class Installed:
    folder: Path
    wheel: Path

    @property
    def site_packages(self):
        return Path(sysconfig.get_path("purelib", vars={"base": self.folder}))

    def run(self, program, *args, cwd, env=None, timeout_s=240):
        """Run one of the environment's programs, as from a shell where it is activated."""
        scripts = self.folder / "bin"
        variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        variables |= {"PATH": f"{scripts}{os.pathsep}{os.environ['PATH']}", **(env or {})}
        with subprocess.Popen(
            [scripts / program, *map(str, args)],
            cwd=cwd,
            env=variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        ) as process:
            try:
                out, err = process.communicate(timeout=timeout_s)
            except BaseException:
                os.killpg(process.pid, signal.SIGTERM)  # A launcher passes this on to its ranks.
                raise
        assert process.returncode == 0, out + err
        return out


def _pip(*args):
    command = [sys.executable, "-m", "pip", "--disable-pip-version-check", *map(str, args)]
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stdout + done.stderr


def _lend_dependencies(site_packages, scripts):
    """Link to all that the running environment has, except its own perfkit."""
    for theirs in map(Path, site.getsitepackages()):
        for entry in theirs.glob("*"):
            link = site_packages / entry.name
            if "perfkit" not in entry.name and entry.name != "__pycache__" and not link.exists():
                link.symlink_to(entry)
    for name in ("accelerate", "torchrun"):
        _, body = Path(sysconfig.get_path("scripts"), name).read_text().split("\n", 1)
        (scripts / name).write_text(f"#!{scripts / 'python'}\n{body}")
        (scripts / name).chmod(0o755)


@functools.cache
def _install(temporary):
    place = temporary / "installed"
    _pip("wheel", "--no-deps", "--no-build-isolation", "--no-index", "-w", place, ROOT)
    (wheel,) = place.glob("*.whl")
    result = Installed(place / "venv", wheel)
    venv.create(result.folder, symlinks=True)
    _pip("--python", result.folder / "bin/python", "install", "--no-deps", "--no-index", wheel)
    _lend_dependencies(result.site_packages, result.folder / "bin")
    return result


@pytest.fixture(scope="session")
def installed(tmp_path_factory):
    return _install(tmp_path_factory.getbasetemp())
