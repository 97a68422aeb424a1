"""Loops as people write them, beyond the conformance suite's."""

import copy
import gc
import inspect
import io
import itertools
import pickle
import signal
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import psutil
import pytest
import torch
from accelerate import data_loader, skip_first_batches
from torch import nn
from torch.utils.data import DataLoader

from accelerate_perfkit import attach
from perfkit import PerfKitError, PerfKitWarning
from perfkit.analysis.summary import summarise
from perfkit.runs.reader import read_run
from tests.conformance.drivers.accelerate_loop import new_accelerator
from tests.rigs.processes import run_python


class Rig:
    def __init__(self, folder):
        self.folder = folder / "run"
        self.accelerator = new_accelerator(cpu=True)
        self.attachment = attach(self.accelerator, dir=self.folder)

    def model(self, kind=torch.optim.SGD):
        model = nn.Linear(2, 2)
        return self.accelerator.prepare(model, kind(model.parameters(), lr=0.1))

    def loader(self, batches=6):
        return self.accelerator.prepare(DataLoader(torch.ones(4 * batches, 2), 4))

    def step(self, model, optimizer, batch):
        self.accelerator.backward(model(batch).sum())
        optimizer.step()
        optimizer.zero_grad()

    def report(self):
        self.attachment.finish()
        return summarise(read_run(self.folder))

    def counts(self):
        report = self.report()
        return report["steps"], report["ranks"][0]["samples"]

    def phases_s(self):
        return self.report()["ranks"][0]["phases_s"]


@pytest.fixture
def rig(tmp_path):
    rig = Rig(tmp_path)
    yield rig
    rig.attachment.finish()


def test_two_models_optimizers_and_loaders_share_one_step(rig):
    (first, first_optimizer), (second, second_optimizer) = rig.model(), rig.model()
    for a, b in zip(rig.loader(), rig.loader(), strict=True):
        rig.step(first, first_optimizer, a)
        rig.step(second, second_optimizer, b)
    assert rig.counts() == (6, 48)


def test_several_updates_from_one_batch_are_several_steps(rig):
    model, optimizer = rig.model()
    for batch in rig.loader():
        rig.step(model, optimizer, batch)
        rig.step(model, optimizer, batch)
    assert rig.counts() == (12, 24)


def test_accumulation_by_hand(rig):
    model, optimizer = rig.model()
    for index, batch in enumerate(rig.loader(), 1):
        rig.accelerator.backward(model(batch).sum())
        if index % 3 == 0:
            optimizer.step()
    assert rig.counts() == (2, 24)


@pytest.mark.parametrize("after_forward", [False, True])
def test_validation_between_a_fetch_and_its_backward_costs_no_samples(rig, after_forward):
    (model, optimizer), held_out = rig.model(), rig.loader(2)
    for index, batch in enumerate(rig.loader()):
        loss = model(batch).sum() if after_forward else None
        if index % 2:
            evaluate_whole(model, held_out, lambda: None)
        rig.accelerator.backward(loss if after_forward else model(batch).sum())
        optimizer.step()
    assert rig.counts() == (6, 24)


def test_a_batch_left_behind_by_break_is_not_counted(rig):
    model, optimizer = rig.model()
    loader, held_out = rig.loader(), rig.loader(2)
    for _ in range(2):
        for index, batch in enumerate(loader):
            if index == 3:
                break
            rig.step(model, optimizer, batch)
        evaluate_whole(model, held_out, lambda: None)
    assert rig.counts() == (6, 24)


def test_no_file_stays_open_after_a_run(rig):
    model, optimizer = rig.model()
    before = set(psutil.Process().open_files())
    for batch in rig.loader(200):
        rig.step(model, optimizer, batch)
    session = rig.attachment._training._session  # Held, so that no finaliser does the closing.
    rig.attachment.finish()
    assert session and not {f.path for f in psutil.Process().open_files()} - {
        f.path for f in before
    }


def evaluate_whole(model, loader, pause):
    with torch.no_grad():
        for batch in loader:
            model(batch)
            pause()


def evaluate_carelessly(model, loader, pause):
    for batch in loader:
        model(batch)
        pause()


def evaluate_and_break(model, loader, pause):
    model.eval()
    for index, batch in enumerate(loader):
        model(batch)
        pause()
        if index == 1:
            break
    model.train()


def evaluate_from_an_endless_iterator(model, loader, pause, held=[]):  # noqa: B006
    held.append(iter(loader))
    for _ in range(2):
        batch = next(held[-1])
        with torch.no_grad():
            model(batch)
        pause()


def evaluate_with_no_forward(model, loader, pause):
    for _ in loader:
        pause()


@pytest.mark.parametrize(
    "evaluate",
    [
        evaluate_whole,
        evaluate_carelessly,
        evaluate_and_break,
        evaluate_from_an_endless_iterator,
        evaluate_with_no_forward,
    ],
)
def test_a_batch_with_no_backward_is_validation(rig, evaluate):
    def pause():
        start = time.perf_counter()
        time.sleep(0.05)
        paused_s.append(time.perf_counter() - start)

    (model, optimizer), held_out, paused_s = rig.model(), rig.loader(3), []
    for index, batch in enumerate(rig.loader()):
        rig.step(model, optimizer, batch)
        if index == 2:
            evaluate(model, held_out, pause)
    assert rig.counts() == (6, 24)
    phases_s = rig.phases_s()
    assert phases_s["validation"] + phases_s["gc"] >= sum(paused_s) > 0


def test_a_long_evaluation_goes_out_in_pieces_and_stays_validation(rig):
    model, optimizer = rig.model()
    for batch in rig.loader(1):
        rig.step(model, optimizer, batch)
    evaluate_whole(model, rig.loader(1500), lambda: None)
    assert len(rig.attachment._training._session.recorder.ledger.timeline.labels) < 2100
    record = (rig.report(), read_run(rig.folder))[1].ranks[0]
    tail_us = record.host.tail_us
    assert tail_us["validation"] > 10 * (tail_us.get("forward", 0) + tail_us.get("data", 0))


def test_a_teachers_forward_is_training(rig):
    (student, optimizer), (teacher, _) = rig.model(), rig.model()
    teacher.eval()
    for batch in rig.loader():
        with torch.no_grad():
            teacher(batch)
        rig.step(student, optimizer, batch)
    assert rig.counts() == (6, 24)
    assert rig.phases_s()["validation"] == 0


def test_a_loop_with_no_loader(rig):
    model, optimizer = rig.model()
    for _ in range(5):
        rig.step(model, optimizer, torch.ones(2))
    report = rig.report()
    assert (report["steps"], report["throughput"]["samples_per_s"]) == (5, None)
    assert any("No training batch came" in note for note in report["notes"])


def test_training_batches_that_bypass_the_prepared_loader(rig):
    (model, optimizer), loader = rig.model(), rig.loader()
    with ThreadPoolExecutor(1) as prefetcher:
        batches = prefetcher.submit(list, loader).result()
    for batch in batches:
        rig.step(model, optimizer, batch)
    assert rig.counts() == (6, None)
    assert any("No training batch came" in note for note in rig.report()["notes"])


def test_batches_that_are_used_again_give_no_false_rate(rig):
    model, optimizer = rig.model()
    for batch in itertools.islice(itertools.cycle(rig.loader(3)), 30):
        rig.step(model, optimizer, batch)
    report = rig.report()
    assert (report["steps"], report["throughput"]["samples_per_s"]) == (30, None)
    assert any("fetched no batch" in note for note in report["notes"])


def test_free_memory_in_and_between_epochs_loses_no_step(rig):
    (model, optimizer), loader = rig.model(), rig.loader()
    for _ in range(2):
        for batch in loader:
            rig.step(model, optimizer, batch)
            rig.accelerator.free_memory()
        rig.accelerator.free_memory()
    reports = [summarise(read_run(rig.folder, attempt)) for attempt in (1, 2)]
    assert [(report["steps"], report["notes"]) for report in reports] == [(6, [])] * 2


def test_a_file_in_place_of_the_run_folder_stops_the_job(rig):
    rig.folder.touch()
    with pytest.raises(PerfKitError, match=r"dir: .*run is a file"):
        iter(rig.loader())


def test_an_optimizer_and_a_model_that_were_never_prepared(rig):
    model = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in rig.loader():
        rig.step(model, optimizer, batch)
    assert rig.counts() == (6, 24)
    assert rig.phases_s()["forward"] > 0 and rig.phases_s()["optimizer"] > 0


def test_attach_after_prepare_finds_a_model_inside_its_wrapper(tmp_path):
    accelerator = new_accelerator(cpu=True, dynamo_backend="eager")
    net = nn.Sequential(nn.Linear(2, 2))
    model, optimizer, loader = accelerator.prepare(
        net, torch.optim.SGD(net.parameters(), lr=0.1), DataLoader(torch.ones(4, 2))
    )
    with attach(accelerator, dir=tmp_path):
        for batch in loader:
            accelerator.backward(model(batch).sum())
            optimizer.step()
    report = summarise(read_run(tmp_path))
    assert (report["steps"], report["notes"]) == (4, [])


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.SGD])
def test_skip_first_batches_resumes_the_numbering(tmp_path, kind):
    first = Rig(tmp_path)
    model, optimizer = first.model(kind)
    for batch in itertools.islice(first.loader(), 4):
        first.step(model, optimizer, batch)
    first.accelerator.save_state(tmp_path / "saved")
    assert first.phases_s()["checkpoint"] > 0

    second = Rig(tmp_path)
    model, optimizer = second.model(kind)
    loader = second.loader()
    second.accelerator.load_state(tmp_path / "saved")
    for batch in skip_first_batches(loader, 4):
        second.step(model, optimizer, batch)
    assert (second.report()["first_step"], second.counts()) == (4, (2, 8))


def test_copies_and_pickles_made_in_mid_run_know_nothing_of_perfkit(rig):
    model, optimizer = rig.model()
    for batch in rig.loader(1):
        rig.step(model, optimizer, batch)
        twin, saved = copy.deepcopy(model), io.BytesIO()
        replica = model._replicate_for_data_parallel()
        torch.save(model, saved)
    pickled = pickle.dumps(optimizer)
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    nn.init.zeros_(twin.weight), nn.init.zeros_(twin.bias)
    assert not twin(batch).any() and model(batch).any()
    assert replica._compiled_call_impl is None
    assert b"perfkit" not in saved.getvalue() + pickled


class KeepsItsWholeState(nn.Linear):
    def __getstate__(self):
        return dict(vars(self))


@pytest.mark.parametrize("kind", [nn.LSTM, KeepsItsWholeState])
@pytest.mark.parametrize("has_loader", [True, False])
def test_a_deep_copy_made_in_mid_run_runs_its_own_weights(rig, kind, has_loader):
    model = kind(2, 2)
    model, optimizer = rig.accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
    twins = []
    for batch in rig.loader(3) if has_loader else torch.ones(3, 4, 2):
        twins.append((copy.deepcopy(model), model(batch)[0]))
        torch.save(model, io.BytesIO())
        rig.step(lambda x: model(x)[0], optimizer, batch)
    assert all(torch.equal(twin(batch)[0], then) for twin, then in twins)
    assert rig.counts()[0] == 3


def test_a_cloudpickle_that_is_loaded_in_mid_run_costs_no_later_forward(rig):
    class Local(nn.Linear):  # Saved whole, and loading it sets all its attributes anew.
        def forward(self, x):
            time.sleep(0.01)
            return super().forward(x)

    model = Local(2, 2)
    model, optimizer = rig.accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
    for index, batch in enumerate(rig.loader()):
        rig.step(model, optimizer, batch)
        if index == 1:
            pickle.loads(cloudpickle.dumps((model, rig.attachment)))[1].finish()
            gc.collect()  # What stood in the class is then gone.
    assert (rig.counts(), rig.report()["notes"]) == ((6, 24), [])
    assert rig.phases_s()["forward"] + rig.phases_s()["gc"] >= 0.06


@pytest.mark.parametrize("made_at", [0, 2])
def test_a_scheduler_on_the_prepared_optimizer_costs_no_step(rig, made_at, recwarn):
    model, optimizer = rig.model()
    scheduler = None if made_at else torch.optim.lr_scheduler.StepLR(optimizer, 1)
    for index, batch in enumerate(rig.loader()):
        if index == made_at:
            scheduler = scheduler or torch.optim.lr_scheduler.StepLR(optimizer, 1)
        rig.step(model, optimizer, batch)
        if scheduler:
            scheduler.step()
    assert rig.counts() == (6, 24) and not recwarn
    assert optimizer.step.__wrapped__ is type(optimizer).step


def test_a_loop_goes_on_when_its_accelerator_has_been_freed(tmp_path):
    rig = Rig(tmp_path)
    (model, optimizer), loader = rig.model(), rig.loader()
    accelerator = weakref.ref(vars(rig).pop("accelerator"))
    assert accelerator() is None
    for batch in loader:
        model(batch).sum().backward()
        optimizer.step()
    assert rig.counts() == (6, 24)


@pytest.mark.parametrize("hooked", [False, True])
def test_a_compiled_step_has_the_graphs_that_it_has_without_perfkit(tmp_path, hooked):
    from torch._dynamo.utils import counters

    def train(**settings):
        torch.compiler.reset()
        counters.clear()
        torch.manual_seed(0)
        accelerator = new_accelerator(cpu=True)
        net = nn.Sequential(nn.Linear(2, 2))
        if hooked:  # Dynamo then traces the whole of torch's call.
            net.register_forward_pre_hook(lambda *_: None)
        model, optimizer, loader = accelerator.prepare(
            net, torch.optim.SGD(net.parameters(), lr=0.1), DataLoader(torch.ones(6, 2))
        )

        @torch.compile(backend="eager")
        def step(batch):
            accelerator.backward(model(batch).sum())
            optimizer.step()
            optimizer.zero_grad()

        with attach(accelerator, **settings):
            for batch in loader:
                step(batch)
        return counters["stats"]["unique_graphs"], net[0].weight.tolist()

    assert train(dir=tmp_path, modules="*") == train(enabled=False)
    torch.compiler.reset()
    assert summarise(read_run(tmp_path))["steps"] == 6


def test_everything_is_put_back(tmp_path):
    before = (data_loader.DataLoaderShard.__iter__, data_loader.send_to_device)
    rig = Rig(tmp_path)
    model, optimizer = rig.model()
    for batch in rig.loader():
        rig.step(model, optimizer, batch)
    rig.accelerator.end_training()
    assert (data_loader.DataLoaderShard.__iter__, data_loader.send_to_device) == before
    assert not {"backward", "prepare", "end_training"} & set(vars(rig.accelerator))
    assert inspect.isfunction(vars(type(optimizer))["step"])
    assert inspect.isfunction(vars(type(rig.accelerator))["backward"])
    assert "step" not in vars(optimizer) and "_compiled_call_impl" not in vars(model)


def test_free_memory_ends_the_run_and_lets_go_of_the_model(rig):
    model, optimizer = rig.model()
    for batch in rig.loader():
        rig.step(model, optimizer, batch)
    gone = weakref.ref(model)
    del model, optimizer
    rig.accelerator.free_memory()
    gc.collect()
    assert gone() is None
    assert summarise(read_run(rig.folder))["status"] == "finished"


def test_a_batch_is_freed_as_soon_as_without_perfkit(rig):
    batches = iter(rig.accelerator.prepare(DataLoader(torch.ones(4, 2))))
    first = weakref.ref(next(batches))
    next(batches)
    assert first() is None


def test_loader_workers_record_nothing(rig):
    import perfkit

    def collate(samples):
        with perfkit.timer("in a worker"), perfkit.phase("logging"):
            perfkit.count("in a worker")
        return torch.stack(samples)

    model, optimizer = rig.model()
    loader = DataLoader(torch.ones(8, 2), 2, num_workers=2, collate_fn=collate, timeout=60)
    loader = rig.accelerator.prepare(loader)
    for _ in range(3):
        for batch in loader:
            rig.step(model, optimizer, batch)
    rank = rig.report()["ranks"][0]
    assert (rank["steps"], rank["timers"], rank["counters"]) == (12, {}, {})
    assert len(list(rig.folder.glob("*.jsonl"))) == 1


def test_hooks_that_never_fire_give_a_reason_and_no_zeros(rig, capsys):
    for _ in rig.loader():
        pass
    report = rig.report()
    assert report["step_ms"]["p50"] is report["throughput"]["samples_per_s"] is None
    printed = capsys.readouterr().out
    assert "No steps were recorded: no training batch" in printed and "nan" not in printed.lower()


def test_attach_wants_an_accelerator():
    with pytest.raises(PerfKitError, match="takes an Accelerator, not Linear"):
        attach(nn.Linear(1, 1))


SCRIPT = """
import os, signal, sys, time, torch, accelerate, accelerate_perfkit
accelerator = accelerate.Accelerator(cpu=True)
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
loader = torch.utils.data.DataLoader(torch.ones(40, 2))
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
accelerate_perfkit.attach(accelerator, dir="run", every_n=5)
for step, batch in enumerate(loader):
    if step == 32:
        time.sleep(0.6)  # Step 25 is then a second old, so that a kill must not lose it.
        {trouble}
    accelerator.backward(model(batch).sum())
    optimizer.step()
    time.sleep(0.06)
"""


@pytest.mark.parametrize(
    ("trouble", "code", "status", "least_steps"),
    [
        ("pass", 0, "finished", 40),
        ("1 / 0", 1, "failed", 32),
        ("os.kill(os.getpid(), signal.SIGKILL)", -signal.SIGKILL, "incomplete", 25),
        ("os.kill(os.getpid(), signal.SIGTERM)", -signal.SIGTERM, "incomplete", 25),
        ("raise KeyboardInterrupt", -signal.SIGINT, "failed", 32),
    ],
    ids=["ends", "raises", "SIGKILL", "SIGTERM", "Ctrl-C"],
)
def test_a_script_that_never_calls_end_training(tmp_path, trouble, code, status, least_steps):
    done = run_python("-c", SCRIPT.format(trouble=trouble), cwd=tmp_path, check=False, fresh=False)
    assert done.returncode == code, done.stderr
    report = summarise(read_run(tmp_path / "run"))
    assert report["status"] == status and report["steps"] >= least_steps
    assert ("Run folder" in done.stdout) == (status != "incomplete")


def test_what_follows_the_last_phase_is_outside_wall_time(rig):
    start = time.perf_counter()
    model, optimizer = rig.model()
    for batch in rig.loader():
        rig.step(model, optimizer, batch)
    loop_s = time.perf_counter() - start
    time.sleep(0.2)
    assert rig.report()["wall_s"] <= loop_s


def test_a_changed_private_name_gives_a_warning_and_still_counts_steps(rig):
    (model, optimizer), loader = rig.model(), rig.loader()
    del rig.accelerator._optimizers
    with pytest.warns(PerfKitWarning, match="coarser"):
        for batch in loader:
            rig.step(model, optimizer, batch)
    assert rig.counts() == (6, 24)
