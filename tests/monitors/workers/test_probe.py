"""Real workers, in a real Accelerate loop."""

import inspect
import multiprocessing
import os
import signal
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch
from torch.utils.data import DataLoader, _utils, dataloader, default_collate

from perfkit.analysis.step_times import StepTimes
from perfkit.monitors.workers.batch_clock import BatchClock
from perfkit.monitors.workers.probe import Probe
from perfkit.render.page import render_page
from perfkit.runs.reader import read_run
from tests.rigs.loading import Model, Planted, compute, train
from tests.rigs.noise import measured_times, on_a_quiet_try

STOCK = _utils.worker._worker_loop, dataloader._BaseDataLoaderIter._reset


def line_in(function):
    lines, first = inspect.getsourcelines(function)
    name = Path(inspect.getfile(function)).name
    return f"{name}:{first + len(lines) - 1} in {function.__name__}"


@pytest.mark.parametrize(("compute_s", "sleep_s"), [(0.002, 0.008), (0.001, 0.0), (0.004, 0.002)])
@on_a_quiet_try
def test_computing_and_being_blocked_match_the_workers_own_stopwatch(tmp_path, compute_s, sleep_s):
    loader = DataLoader(Planted(200, compute_s, sleep_s), 8, num_workers=1)
    batches, _, report = train(tmp_path, loader, Model())
    cpu_s, slept_s, wall_s = torch.cat(batches).sum(0).tolist()
    workers = report["workers"]["training"]
    assert (workers["count"], workers["batches"], workers["dataset"]) == (1, 25, "Planted")
    with measured_times():
        assert workers["computing_share"] == pytest.approx(cpu_s / wall_s, abs=0.1)
        assert workers["blocked_share"] == pytest.approx(slept_s / wall_s, abs=0.1)


def on_one_core(_):
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})


@on_a_quiet_try
def test_waiting_for_a_core_is_not_taken_for_slow_storage(tmp_path):
    loader = DataLoader(Planted(96, 0.01), 4, num_workers=3, worker_init_fn=on_one_core)
    workers = train(tmp_path, loader, Model())[2]["workers"]["training"]
    with measured_times():
        assert workers["queued_share"] > 0.45
        assert workers["blocked_share"] < 0.15


@pytest.mark.parametrize(
    ("method", "persistent"), [("fork", False), ("spawn", True), ("forkserver", False)]
)
def test_the_line_is_in_the_finding_the_hot_lines_and_the_flame_graph(tmp_path, method, persistent):
    options = {"multiprocessing_context": method, "persistent_workers": persistent}
    loader = DataLoader(Planted(100, sleep_s=0.02), 4, num_workers=1, **options)
    _, _, report = train(tmp_path, loader, Model())
    line = line_in(Planted.read)
    assert (report["findings"][0]["cause"], report["findings"][0]["where"]) == ("data", line)
    hottest = report["hot_lines"][0]
    assert (hottest["phase"], hottest["where"], hottest["in_worker"]) == ("data", line, "reading")
    assert report["workers"]["training"]["hot_lines"][0]["where"] == line
    assert "what loader workers do" not in report["not_checked"]
    page = render_page(report, StepTimes(read_run(tmp_path))).decode()
    assert ">in a worker: reading</button>" in page
    assert f">{line}</button>" in page


def slow_collate(samples):
    time.sleep(0.06)
    return default_collate(samples)


@on_a_quiet_try
def test_collating_is_told_from_reading(tmp_path):
    loader = DataLoader(Planted(160, sleep_s=0.005), 4, num_workers=1, collate_fn=slow_collate)
    workers = train(tmp_path, loader, Model())[2]["workers"]["training"]
    shares = [workers[f"{part}_share"] for part in ("reading", "collating", "handing_over")]
    assert sum(shares) == pytest.approx(1)
    with measured_times():
        assert shares[:2] == pytest.approx([0.25, 0.75], abs=0.2)
        assert workers["hot_lines"][0]["part"] == "collating"


class SlowToPickle:
    def __init__(self, samples):
        self.batch = default_collate(samples)

    def __reduce__(self):
        compute(0.05)
        return torch.clone, (self.batch,)


@on_a_quiet_try
def test_handing_over_is_told_from_both(tmp_path):
    loader = DataLoader(Planted(160, 0.004), 4, num_workers=1, collate_fn=SlowToPickle)
    report = train(tmp_path, loader, Model())[2]
    with measured_times():
        assert report["workers"]["training"]["handing_over_share"] > 0.5
        assert "handing batches over" in report["findings"][0]["message"]
        assert report["findings"][0]["action"] is None


def fail(*_):
    raise RuntimeError("a planted fault")


@pytest.mark.parametrize(
    ("owner", "name"), [(Probe, "__init__"), (Probe, "_send"), (BatchClock, "end_batch")]
)
def test_a_fault_of_ours_never_reaches_the_loader(tmp_path, monkeypatch, capfd, owner, name):
    monkeypatch.setattr(owner, name, fail)
    batches, _, report = train(tmp_path, DataLoader(Planted(40), 4, num_workers=2), Model())
    assert len(batches) == 10
    assert "could not be looked into: RuntimeError: a planted fault" in " ".join(report["notes"])
    assert "what loader workers do" in report["not_checked"]
    assert "Traceback" not in capfd.readouterr().err


def open_files():
    process = psutil.Process()
    return {each.path for each in process.open_files()}, len(process.net_connections("unix"))


def test_a_killed_worker_leaves_nothing_behind_and_what_it_sent_is_kept(tmp_path):
    def kill(step):
        if step == 30:
            os.kill(multiprocessing.active_children()[0].pid, signal.SIGKILL)

    train(tmp_path / "first", DataLoader(Planted(8), 4, num_workers=1), Model())
    before = open_files()
    loader = DataLoader(Planted(400, sleep_s=0.01), 4, num_workers=1)
    with pytest.raises((RuntimeError, OSError, EOFError)):
        train(tmp_path / "run", loader, Model(), after_step=kill)
    assert not [each for each in threading.enumerate() if each.name.startswith("perfkit")]
    assert open_files() == before
    assert (_utils.worker._worker_loop, dataloader._BaseDataLoaderIter._reset) == STOCK
    assert {path.suffix for path in (tmp_path / "run").iterdir()} <= {".jsonl", ".html"}
    assert read_run(tmp_path / "run").ranks[0].lines["workers"][0]["workers"][0].batches >= 10


class Threads(Planted):
    def __getitem__(self, index):
        time.sleep(0.01)
        is_probed = any(each.name.startswith("perfkit") for each in threading.enumerate())
        return torch.full((3,), float(is_probed))


def test_a_worker_that_outlives_the_run_is_left_alone(tmp_path):
    loader = DataLoader(Threads(40), 4, num_workers=1, persistent_workers=True)
    kept = []
    batches, _, _ = train(tmp_path, loader, Model(), keep=kept.append)
    assert batches[-1].all()
    deadline_s = time.monotonic() + 20
    while list(kept[0])[-1].any():
        assert time.monotonic() < deadline_s


class Bursts(Planted):
    """Python that lets go of the GIL so briefly that a thread which waits for it never gets it."""

    def __getitem__(self, index):
        self.in_python()
        return torch.zeros(3)

    def in_python(self):
        return [number * number for number in range(25_000)]


@pytest.mark.parametrize("workers", [0, 1])
@on_a_quiet_try
def test_samples_do_not_lean_towards_calls_that_release_the_gil(tmp_path, workers):
    report = train(tmp_path, DataLoader(Bursts(2_400), 16, num_workers=workers), Model())[2]
    in_data = [row for row in report["hot_lines"] if row["phase"] == "data"]
    line = line_in(Bursts.in_python).partition(" ")[0]
    in_python_s = sum(row["seconds"] for row in in_data if row["where"].startswith(line))
    with measured_times():
        assert in_python_s > 0.7 * sum(row["seconds"] for row in in_data)
