"""The snippets of the README and the guides run as written, and links and versions are true."""

import os
import re
import shlex
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

from perfkit.analysis.summary import summarise
from perfkit.runs.reader import read_run
from tests.rigs.processes import ROOT, child_env, run_python

README = ROOT / "README.md"
GETTING_STARTED = ROOT / "docs/guides/getting-started.md"
SLOW_LOADER = ROOT / "docs/guides/slow-loader.md"
PAGES = [README, *sorted(ROOT.glob("docs/**/*.md"))]
PAGES += [ROOT / "benchmarks/README.md", ROOT / "examples/README.md"]

# Importing the frameworks takes longer than the training, so scripts share a process.
RUN_SCRIPTS = """
import runpy, shlex, sys
for command in sys.argv[1:]:
    sys.argv = shlex.split(command)
    runpy.run_path(sys.argv[0], run_name="__main__")
"""


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def commands(page):
    return [line.partition("  #")[0].strip() for b in blocks(page, "sh") for line in b.splitlines()]


def is_set_up(command):
    return command.startswith(("make ", "pip "))


def run_commands(lines, folder):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    for command in lines:
        if not is_set_up(command):
            done = subprocess.run(
                command,
                shell=True,
                cwd=folder,
                env=child_env(PATH=path),
                capture_output=True,
                text=True,
                timeout=180,
            )
            assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"


def save_scripts(scripts, folder):
    names = [f"script{number}.py" for number in range(len(scripts))]
    for name, script in zip(names, scripts, strict=True):
        (folder / name).write_text(script)
    return names


def without_perfkit(script):
    script = re.sub(r", callbacks=\[PerfKit.*\]", "", script)
    return "\n".join(line for line in script.splitlines() if "perfkit" not in line)


def steps(run):
    return len(read_run(run).ranks[0].host.steps)


@pytest.mark.timeout(600)
def test_the_readmes_script_and_commands_run(tmp_path):
    (script,) = blocks(README, "python")
    run_python("-c", script, cwd=tmp_path, fresh=False)
    (tmp_path / "train.py").write_text(without_perfkit(script))
    run_commands(commands(README), tmp_path)
    assert steps(tmp_path / "runs/a") == steps(tmp_path / "runs/b") == 64


@pytest.mark.timeout(600)
def test_getting_started_records_every_trainer_with_and_without_code(tmp_path):
    scripts = blocks(GETTING_STARTED, "python")
    run_python("-c", RUN_SCRIPTS, *save_scripts(scripts, tmp_path), cwd=tmp_path, fresh=False)
    (tmp_path / "train.py").write_text(without_perfkit(scripts[1]))
    (tmp_path / "accelerate.yaml").write_text(*blocks(GETTING_STARTED, "yaml"))
    run_commands(commands(GETTING_STARTED), tmp_path)
    for name in ("lightning", "accelerate", "trainer", "fabric", "plain", "env", "launch"):
        assert steps(tmp_path / "runs" / name) == 64, name
    assert steps(tmp_path / "perfkit_runs") == 64


@pytest.mark.timeout(600)
def test_the_slow_loader_is_found_and_fixed_in_every_trainer(tmp_path):
    dataset, *scripts = blocks(SLOW_LOADER, "python")
    (tmp_path / "slow_data.py").write_text(dataset)
    names = save_scripts(scripts, tmp_path)
    *trainings, compare = commands(SLOW_LOADER)
    for command in trainings:
        variable, _python, _script, workers = shlex.split(command)
        each = [f"{name} {workers}" for name in names]
        env = dict([variable.split("=", 1)])
        run_python("-c", RUN_SCRIPTS, *each, env=env, cwd=tmp_path, fresh=False)
    run_commands([compare], tmp_path)

    settings = ["num_workers", "num_workers", "dataloader_num_workers", "num_workers"]
    for attempt, setting in enumerate(settings, 1):
        before = summarise(read_run(tmp_path / "runs/before", attempt))
        after = summarise(read_run(tmp_path / "runs/after", attempt))
        (finding,) = [finding for finding in before["findings"] if finding["cause"] == "data"]
        assert finding["where"].startswith("slow_data.py")
        assert f"`{setting}` is 0" in finding["advice"]
        assert after["steady"]["phases_s"]["data"] < before["steady"]["phases_s"]["data"]


@pytest.mark.parametrize("page", [README, GETTING_STARTED], ids=lambda page: page.name)
def test_set_up_commands_name_real_targets_and_extras(page):
    """Running them is what brought us here; tests/installed installs the wheel."""
    extras = metadata.metadata("perfkit").get_all("Provides-Extra")
    for program, *arguments in map(shlex.split, filter(is_set_up, commands(page))):
        if program == "make":
            subprocess.run(["make", "-n", *arguments], cwd=ROOT, check=True, capture_output=True)
        else:
            assert set(re.search(r"\[(.*)\]", arguments[-1])[1].split(",")) <= set(extras)


def test_the_timers_example_runs(capsys):
    exec(*blocks(ROOT / "docs/reference/api.md", "python"), {})
    assert capsys.readouterr().out.split()[-1] == "10"


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text()):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_no_page_has_the_marks_of_a_merge_conflict():
    assert not [page for page in PAGES if re.search("^(<{7}|>{7}) ", page.read_text(), re.M)]


def test_the_readme_links_to_every_page():
    readme = README.read_text()
    assert [page for page in PAGES[1:] if f"({page.relative_to(ROOT)}" not in readme] == []


def test_the_oldest_versions_tested_are_the_oldest_declared():
    declared = (ROOT / "pyproject.toml").read_text()
    pins = re.search(r"OLDEST_FRAMEWORKS := (.*)", (ROOT / "Makefile").read_text())[1].split()
    for pin in pins:
        assert f'"{pin.replace("==", ">=").removesuffix(".0")},' in declared
