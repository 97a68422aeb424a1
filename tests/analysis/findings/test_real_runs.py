"""Users' reports, as real trainings. Each fault is far larger than a busy machine's noise."""

import gc
import itertools
import json
import os
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist

from perfkit.analysis.summary import summarise
from perfkit.runs.reader import read_run
from tests.analysis.findings.synthetic import causes
from tests.conformance import drivers
from tests.conformance.scenario import Scenario
from tests.rigs.noise import TRIES, measured_times, note_retry, on_a_quiet_try
from tests.rigs.ranks import run_ranks

RANK = int(os.environ.get("RANK", 0))


def train(folder, driver="accelerate_loop", **options):
    scenario = Scenario(folder, **options)
    drivers.load(driver).train(scenario)
    return scenario


def finding_of(report, cause):
    found = [finding for finding in report["findings"] if finding["cause"] == cause]
    assert found, report["findings"]
    return found[0]


@pytest.mark.parametrize("driver", ["accelerate_loop", "lightning_automatic"])
@on_a_quiet_try
def test_a_first_step_of_500_ms_is_warm_up_and_no_finding(tmp_path, driver):
    lengths_s = iter([0.5] + [0.06] * 11)
    plants = {"forward": lambda: time.sleep(next(lengths_s))}
    report = train(tmp_path, driver, plants=plants).report()
    assert report["steps"] == 12
    with measured_times():  # A stall of the machine's is a slow step, and so a finding.
        assert report["findings"] == []
        assert report["warm_up"]["wall_s"] > 0.5 > report["step_ms"]["max"] / 1e3


@on_a_quiet_try
def test_a_recompile_for_each_new_shape_has_its_count_cost_and_line(tmp_path):
    def attend(x):
        for _ in range(10):
            x = (x @ x.T).softmax(-1) @ x
        return x

    def call_with_a_new_length():
        compiled(torch.ones(next(lengths), 4))

    torch.compiler.reset()
    compiled = torch.compile(attend, backend="eager", dynamic=False)
    lengths = iter(np.repeat(range(2, 8), 4).tolist())
    report = train(tmp_path, batches=24, plants={"forward": call_with_a_new_length}).report()
    torch.compiler.reset()
    lines = read_run(tmp_path / "run").ranks[0].lines["compile"]
    assert [line["step"] for line in lines] == [0, 4, 8, 12, 16, 20]
    with measured_times():  # Findings are ranked by their cost, and their line is sampled.
        assert causes(report)[:1] == [("compile", [])]
        top = report["findings"][0]
        assert top["lost_s"] == pytest.approx(sum(line["seconds"] for line in lines[1:]), rel=0.3)
        assert str(top["where"]).endswith("in call_with_a_new_length")
    assert "again 5 times" in top["message"]


def test_compiling_is_still_timed_after_a_reset_in_mid_run(tmp_path):
    def reset_and_later_compile():
        if (step := next(steps)) == 5:
            torch.compiler.reset()
        elif step == 6:
            torch.compile(lambda x: x.sin() + 1, backend="eager")(torch.ones(2))

    steps = itertools.count()
    train(tmp_path, batches=12, plants={"forward": reset_and_later_compile})
    torch.compiler.reset()
    assert [
        line["step"] for line in read_run(tmp_path / "run").ranks[0].lines.get("compile", [])
    ] == [6]


@on_a_quiet_try
def test_losses_that_are_kept_with_their_graphs_are_memory_growth(tmp_path):
    weight, kept = torch.ones(1, requires_grad=True), []

    def keep_a_loss():
        # Too large for the C library to serve from memory that earlier tests have freed.
        kept.append((torch.ones(10_000_000) * weight).sum())
        time.sleep(0.25)  # Memory is sampled twice a second, and a trend takes several samples.

    options = {"batches": 16, "settings": {"every_n": 1}, "plants": {"other": keep_a_loss}}
    report = train(tmp_path, **options).report()
    assert report["steps"] == 16
    with measured_times():  # A background thread samples memory, so it matters when it runs.
        message = finding_of(report, "memory_growth")["message"]
        megabytes = float(message.split(" by ")[1].split(" MB a step")[0])
        assert megabytes == pytest.approx(40, rel=0.25)
    assert "runs out in" in message


def collections(folder):
    heap, visits = [[] for _ in range(300_000)], iter(range(100))
    plants = {"other": lambda: next(visits) % 8 == 2 + 4 * RANK and gc.collect()}
    train(folder, batches=24, world_size=2, plants=plants)
    heap.clear()
    return "gc", []


def long_tailed_lengths(folder):
    lengths_s = iter(0.03 * np.random.default_rng(0).lognormal(0, 1, (2, 30))[RANK])
    plants = {"forward": lambda: time.sleep(next(lengths_s))}
    train(folder, batches=30, world_size=2, plants=plants)
    return "imbalance", []


def every_thread(folder):
    torch.set_num_threads(os.cpu_count() + 1)
    matrix = torch.ones(256, 256)
    plants = {"forward": lambda: [matrix @ matrix for _ in range(20)]}
    train(folder, batches=8, world_size=4, plants=plants)
    return "threads", []


def on_ranks(world_size, folder, *cases):
    names = [case.__name__ for case in cases]
    run_ranks(world_size, __file__, folder, *names, folder=folder)
    return json.loads((folder / "reports.json").read_text())


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    return on_ranks(2, tmp_path_factory.mktemp("two"), collections, long_tailed_lengths)


def test_collections_on_different_steps_cost_both_ranks_time_and_have_no_culprit(two_ranks):
    report = two_ranks["collections"]
    assert causes(report)[0] == ("gc", [])
    both_s = 2 * report["steady"]["phases_s"]["gc"]  # Noise can stretch warm-up over a collection.
    assert report["findings"][0]["lost_s"] == pytest.approx(both_s, rel=0.25)


def test_long_tailed_lengths_are_an_imbalance_and_no_bad_rank(two_ranks):
    assert causes(two_ranks["long_tailed_lengths"])[0] == ("imbalance", [])


def test_four_ranks_with_every_thread_each(tmp_path):
    finding = finding_of(on_ranks(4, tmp_path, every_thread)["every_thread"], "threads")
    assert finding["ranks"] == [] and "OMP_NUM_THREADS" in finding["advice"]


if __name__ == "__main__":
    dist.init_process_group("gloo")
    root, reports = Path(sys.argv[1]), {}
    for name in sys.argv[2:]:
        for number in range(1, TRIES + 1):  # Every rank reads the same records, and so agrees.
            expected = globals()[name](root / f"{name}{number}")
            dist.barrier()
            reports[name] = summarise(read_run(root / f"{name}{number}" / "run"))
            if (found := causes(reports[name]))[:1] == [expected]:
                break
            if RANK == 0 and number < TRIES:
                comparison = f"the costliest cause should be {expected}, but they are {found}"
                note_retry(f"{Path(__file__).name}::{name}", number, comparison)
    if RANK == 0:
        (root / "reports.json").write_text(json.dumps(reports))
    dist.barrier()
    dist.destroy_process_group()
