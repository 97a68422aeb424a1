import json

import fsspec

from perfkit.analysis.listing import list_runs
from tests.rigs.processes import run_cli
from tests.rigs.records import HEALTHY_US, write_run


def sweep(root):
    for job, workers in ((9, 0), (10, 4)):
        (hydra := root / f"multirun/{job}/.hydra").mkdir(parents=True)
        (hydra / "overrides.yaml").write_text(f'- "+name=\\e[2J[red]{job}"\n- seed=1\n')
        us = {**HEALTHY_US, "data": 100 if workers else 30_000}
        loader = {"kind": "loader", "num_workers": workers}
        measured = {"module": "teacher", "parameters": job, "share": 0.01}
        setup = {"kind": "setup", "unused_gradients": measured}
        write_run(root / f"multirun/{job}/perfkit_runs/a", us=us, lines=[loader, setup])
    (root / "broken").mkdir()
    (root / "broken/attempt001-rank00000.jsonl").write_text("damaged")
    return root


def test_each_run_has_its_pace_its_top_finding_and_what_differs(tmp_path):
    broken, slow, fast = json.loads(run_cli("list", sweep(tmp_path), "--json").stdout)
    assert broken["status"] == "unreadable" and "header" in broken["error"]
    assert (slow["top_finding"]["cause"], fast["top_finding"]) == ("data", None)
    assert slow["step_ms"] > fast["step_ms"] + 29
    assert fast["settings"] == {"name": "\x1b[2J[red]10", "num_workers": 4}
    table = run_cli("list", cwd=tmp_path, env={"COLUMNS": 200}).stdout
    assert "\x1b" not in table and len(table.splitlines()) == 4
    assert r"name=\x1b[2J[red]9 num_workers=0" in table and "data 1.9" in table


def test_a_folder_with_no_run_is_one_clear_line(tmp_path):
    for folder, cause in ((tmp_path, "no perfkit run under"), (tmp_path / "x", "does not exist")):
        done = run_cli("list", folder, check=False)
        assert done.returncode == 2 and cause in done.stderr and "Traceback" not in done.stderr


def test_a_url(tmp_path):
    memory = fsspec.filesystem("memory")
    memory.put(str(write_run(tmp_path / "deep/a").parents[1]), "/list-test", recursive=True)
    try:
        (run,) = list_runs("memory://list-test", lambda *_: None)
    finally:
        memory.rm("/list-test", recursive=True)
    assert (run["path"], run["steps"]) == ("memory://list-test/deep/a", 100)


def test_what_tells_runs_of_one_model_apart_comes_first(tmp_path):
    for name, parameters, workers, every in (("a", 10, 0, 4), ("b", 10, 0, 40), ("c", 99, 2, 4)):
        write_run(
            tmp_path / name,
            environment={"parameters": parameters},
            lines=[{"kind": "loader", "num_workers": workers}],
            header={"intervals": {"validation": {"setting": "eval_steps", "value": every}}},
        )
    first, _, last = (list(run["settings"]) for run in list_runs(str(tmp_path), lambda *_: None))
    assert (first[0], last[0]) == ("eval_steps", "num_workers") and set(first) == set(last)
