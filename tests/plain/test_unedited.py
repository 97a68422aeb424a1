"""PERFKIT on scripts that use no framework and know nothing of perfkit."""

import json
import sys

import pytest

import perfkit
from tests.rigs.processes import run_cli, run_python
from tests.rigs.ranks import run_ranks

TRAINING = """
import os, random, time, warnings, torch, torch.distributed as dist
from torch.utils.data import DataLoader

warnings.simplefilter("error", UserWarning)
torch.manual_seed(0), random.seed(0)
model = net = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout(), torch.nn.Linear(4, 1))
if "RANK" in os.environ:
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(net)
else:
    model = torch.compile(net, backend="eager", fullgraph=True)
optimizer = torch.optim.AdamW(model.parameters())
for epoch in range(2):
    for batch in DataLoader(torch.randn(20, 4), 2, shuffle=True):
        time.sleep(0.03 * int(os.environ.get("RANK", 0)))
        model(batch).sum().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        for batch in DataLoader(torch.randn(4, 4), 2):
            model(batch)
print("RESULT", net[0].weight.tolist(), torch.rand(1).item(), random.random())
if "RANK" in os.environ:
    dist.destroy_process_group()
"""


def test_a_loop_is_recorded_and_comes_out_the_same(tmp_path):
    (tmp_path / "train.py").write_text(TRAINING)
    off, on = (run_python("train.py", cwd=tmp_path, env={"PERFKIT": value}) for value in (0, 1))
    assert on.stdout.startswith(off.stdout) and on.stderr == off.stderr
    report = perfkit.read_report(tmp_path / "perfkit_runs")
    assert (report["status"], report["steps"], report["notes"]) == ("finished", 20, [])
    phases_s = report["ranks"][0]["phases_s"]
    assert all(
        phases_s[name] for name in ("data", "forward", "backward", "optimizer", "validation")
    )


def test_under_ddp_the_slow_rank_is_found(tmp_path):
    (tmp_path / "train.py").write_text(TRAINING)
    run_ranks(2, "train.py", folder=tmp_path, env={"PERFKIT": 1})
    report = perfkit.read_report(tmp_path / "perfkit_runs")
    assert [(rank["status"], rank["steps"]) for rank in report["ranks"]] == [("finished", 20)] * 2
    assert report["environment"]["parallelism"] == "DDP"
    assert ([1], "train.py:16 in <module>") in [
        (f["ranks"], f["where"]) for f in report["findings"]
    ]


@pytest.mark.parametrize(("script", "lines"), [("model(torch.ones(1))", 1), ("pass", 0)])
def test_a_process_that_ran_a_model_and_recorded_nothing_says_why(tmp_path, script, lines):
    script = f"import torch; model = torch.nn.Linear(1, 1); {script}"
    done = run_python("-c", script, cwd=tmp_path, env={"PERFKIT": 1})
    said = [line.partition(":")[0] for line in done.stderr.splitlines()]
    assert (said, list(tmp_path.iterdir())) == (["perfkit recorded nothing"] * lines, [])


SWEEP = """
import hydra, torch

@hydra.main(version_base=None)
def main(config):
    model = torch.nn.Linear(config.width, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(10):
        model(torch.ones(2, config.width)).sum().backward()
        optimizer.step()

main()
"""


def test_each_job_of_a_hydra_sweep_is_a_run_and_is_listed_with_its_overrides(tmp_path):
    (tmp_path / "train.py").write_text(SWEEP)
    run_python("train.py", "-m", "+width=2,3", "+same=1", cwd=tmp_path, env={"PERFKIT": 1})
    for folder in ((), ("multirun",)):
        runs = json.loads(run_cli("list", *folder, "--json", cwd=tmp_path).stdout)
        assert [(run["steps"], run["settings"]["width"]) for run in runs] == [(10, "2"), (10, "3")]
        assert not any("same" in run["settings"] for run in runs)


TRIALS = """
import torch

def trial(steps):
    model = torch.nn.Linear(2, 1)
    for _ in range(2):  # A second optimizer for the same model is the same run.
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for batch in torch.utils.data.DataLoader(torch.ones(steps // 2, 2)):
            model(batch).sum().backward()
            optimizer.step()

trial(30), trial(40), trial(50)
"""


def test_each_trial_with_a_model_of_its_own_is_a_run(tmp_path):
    run_python("-c", TRIALS, cwd=tmp_path, env={"PERFKIT": "{dir: runs}"})
    steps = [perfkit.read_report(tmp_path / "runs", attempt)["steps"] for attempt in (1, 2, 3)]
    assert steps == [30, 40, 50]


SEVERAL_MODELS = """
import copy, sys, torch
from torch import nn

def train(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for batch in torch.utils.data.DataLoader(torch.randn(50, 4), 2):
        model(batch).mean().backward()
        optimizer.step()
    return model

if sys.argv[1] == "sweep":
    for width in (1, 2, 3):
        last = train(nn.Linear(4, width))
else:
    shared = nn.Linear(4, 1)
    for client in range(3):
        shared.load_state_dict(train(copy.deepcopy(shared)).state_dict())
"""


@pytest.mark.parametrize(("kind", "steps"), [("sweep", [25, 25, 25]), ("federated", [75])])
def test_each_trial_of_a_sweep_is_a_run_and_copies_of_one_model_are_not(tmp_path, kind, steps):
    run_python("-c", SEVERAL_MODELS, kind, env={"PERFKIT": "{dir: run}"}, cwd=tmp_path)
    attempts = perfkit.read_report(tmp_path / "run")["attempts"]
    assert [perfkit.read_report(tmp_path / "run", n)["steps"] for n in attempts] == steps


UNDER_A_LIMIT = """
import resource, psutil
resource.setrlimit(resource.RLIMIT_AS, (6 << 30, 6 << 30))
import torch, torch._dynamo

model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for batch in torch.utils.data.DataLoader(torch.randn(10, 4), 2):
    model(batch).mean().backward()
    optimizer.step()
print("addresses", psutil.Process().memory_info().vms)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it is about glibc")
def test_under_a_limit_on_addresses_our_threads_take_few(tmp_path):
    off, on = (
        run_python("-c", UNDER_A_LIMIT, env={"PERFKIT": setting}, cwd=tmp_path).stdout
        for setting in (0, 1)
    )
    off_bytes, on_bytes = (int(out.split("addresses ")[1].split()[0]) for out in (off, on))
    assert on_bytes - off_bytes < 200e6


@pytest.mark.parametrize(
    "module",
    ["perfkit.monitors.workers.hook", "perfkit.integration", "perfkit.transfer.offloader"],
)
def test_a_module_of_ours_may_be_the_first_to_import_torch(tmp_path, module):
    """The first is what a spawned worker begins with."""
    script = f"import {module}\n{SEVERAL_MODELS}"
    done = run_python("-c", script, "federated", env={"PERFKIT": "{dir: run}"}, cwd=tmp_path)
    assert "Warning" not in done.stderr
    assert perfkit.read_report(tmp_path / "run")["steps"] == 75
