"""The README's snippets run as written, and the docs' links and versions are true."""

import os
import re
import shlex
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

from perfkit.runs.reader import read_run
from tests.rigs.processes import ROOT, child_env, run_python

README = ROOT / "README.md"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def commands():
    return [
        line.partition("  #")[0].strip() for b in blocks(README, "sh") for line in b.splitlines()
    ]


def is_set_up(command):
    return command.startswith(("make ", "pip "))


@pytest.mark.timeout(600)
def test_the_readmes_scripts_and_commands_run(tmp_path):
    lightning_script, accelerate_script = blocks(README, "python")
    run_python("-c", lightning_script, cwd=tmp_path)
    run_python("-c", accelerate_script, cwd=tmp_path)
    unedited = [line for line in accelerate_script.splitlines() if "perfkit" not in line]
    (tmp_path / "train.py").write_text("\n".join(unedited))
    (tmp_path / "accelerate.yaml").write_text(*blocks(README, "yaml"))
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    for command in commands():
        if not is_set_up(command):
            done = subprocess.run(
                command,
                shell=True,
                cwd=tmp_path,
                env=child_env(PATH=path),
                capture_output=True,
                text=True,
                timeout=180,
            )
            assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
    for folder in ("runs/a", "runs/b", "runs/c", "perfkit_runs"):
        assert len(read_run(tmp_path / folder).ranks[0].host.steps) == 64


def test_the_readmes_set_up_commands_name_real_targets_and_extras():
    """Running them is what brought us here; tests/installed installs the wheel."""
    extras = metadata.metadata("perfkit").get_all("Provides-Extra")
    for program, *arguments in map(shlex.split, filter(is_set_up, commands())):
        if program == "make":
            subprocess.run(["make", "-n", *arguments], cwd=ROOT, check=True, capture_output=True)
        else:
            assert set(arguments[-1].strip(".[]").split(",")) <= set(extras)


def test_the_timers_example_runs(capsys):
    exec(blocks(ROOT / "docs/timers.md", "python")[-1], {})
    assert capsys.readouterr().out.split()[-1] == "10"


@pytest.mark.parametrize("page", [README, *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target


def test_the_oldest_versions_tested_are_the_oldest_declared():
    declared = (ROOT / "pyproject.toml").read_text()
    pins = re.search(r"OLDEST_FRAMEWORKS := (.*)", (ROOT / "Makefile").read_text())[1].split()
    for pin in pins:
        assert f'"{pin.replace("==", ">=").removesuffix(".0")},' in declared
