"""Windows against the real Python layer of `torch_npu.profiler`."""

import json
from pathlib import Path

import pytest

from tests.rigs import real_npu_profiler
from tests.rigs.processes import run_python
from tests.tracing.hand_driven import numbers
from tests.tracing.npu_windows import EXPORTS, LEVELS

WHOLE_SESSION = ["init", "warmup", "start", "stop", "finalize"]


@pytest.fixture(scope="module", params=real_npu_profiler.VERSIONS)
def seen(request, tmp_path_factory):
    real_npu_profiler.fetch(request.param)
    folder = tmp_path_factory.mktemp("npu")
    done = run_python("-m", "tests.tracing.npu_windows", request.param, folder, cwd=folder)
    result = json.loads((folder / "seen.json").read_text())
    return {**result, "folder": folder, "output": done.stdout + done.stderr}


def test_the_library_has_no_complaint_and_is_left_as_it_was(seen):
    assert real_npu_profiler.complaints(seen["output"]) == []
    assert seen["start_method"] == "spawn"
    assert seen["open_mstx"] == []


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("export", EXPORTS)
def test_windows_at_every_level_and_export(seen, level, export):
    for number, expected in enumerate([[[0, 1], [5, 6, 7]], [[1, 2], [7, 8, 9]]]):
        name = f"{level}-{export}-{number}"
        run = seen[name]
        for steps, session, window in zip(expected, run["sessions"], run["windows"], strict=True):
            assert session["calls"] == WHOLE_SESSION
            assert numbers(name for name, depth in session["ranges"] if depth == 0) == steps
            assert numbers((name for name, _ in session["ranges"]), "work ") == steps
            assert ["forward", 2] in session["ranges"]
            assert numbers(session["mstx"]) == (steps if level == "level_none" else [])
            assert session["options"]["trace_level"] == level.capitalize()
            has_metrics = "PIPE_UTILIZATION" in session["options"]["metrics"]
            assert has_metrics == (level in ("level1", "level2"))

            path = seen["folder"] / name / window["paths"][0]
            assert path == Path(session["path"])
            assert (window["steps_captured"], "raw" in window["message"]) == (len(steps), False)
            config = json.loads((path / "profiler_info.json").read_text())["config"]
            exports = sorted(config["experimental_config"]["_export_type"])
            assert exports == (["db", "text"] if export == "both" else [export])
            assert config["experimental_config"]["_data_simplification"] is False
            metadata = json.loads((path / "profiler_metadata.json").read_text())
            assert metadata["distributed_args"] == {"rank": 0, "world_size": 4}


def test_flags_and_without_the_host_steps_are_mstx_ranges(seen):
    (session,) = seen["flags"]["sessions"]
    assert session["activities"] == ["NPU"]
    assert [session["options"][flag] for flag in ("shapes", "memory", "stack")] == [True] * 3
    assert {"ProfilerStep#0", "forward", "work 0"} <= set(session["mstx"])
    info = json.loads(Path(session["path"], "profiler_info.json").read_text())
    assert info["config"]["experimental_config"]["_data_simplification"] is True


def test_a_folder_whose_name_the_library_refuses(seen):
    run = seen["lr=0.1,a+b"]
    path = seen["folder"] / "lr=0.1,a+b" / run["windows"][0]["paths"][0]
    assert (path / "ASCEND_PROFILER_OUTPUT/kernel_details.csv").exists()
    assert not Path(run["sessions"][0]["path"]).parent.exists()


@pytest.mark.parametrize("name", ["ends-in-warm-up", "ends-as-it-opens"])
def test_no_folder_without_steps_is_left(seen, name):
    assert seen[name]["windows"][0]["status"] == "not_reached"
    assert seen[name]["sessions"][0]["calls"] == WHOLE_SESSION
    assert list((seen["folder"] / name).rglob("*_ascend_pt")) == []


def test_ranges_without_a_window(seen):
    assert seen["ranges"]["sessions"] == []
    assert seen["ranges"]["mstx"] == ["data", "optimizer", "forward", "work 0", "data"]


@pytest.mark.parametrize(("name", "reason"), [("rival", "another"), ("msprof", "PROFILING_MODE")])
def test_refusals(seen, name, reason):
    assert seen[name]["windows"][0]["message"].startswith(f"refused ({reason}")
    assert seen[name]["sessions"] == []
