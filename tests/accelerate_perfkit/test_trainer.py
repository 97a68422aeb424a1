"""What is `transformers.Trainer`'s own. tests/conformance has the rest."""

import json
import pickle

import pytest
import torch
import wandb
from accelerate import Accelerator
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter
from transformers import TrainerCallback, TrainingArguments
from transformers.integrations import TensorBoardCallback

from accelerate_perfkit import PerfKitTrainerCallback, _startup, attach
from perfkit.publish.metrics import STEP_KEY
from perfkit.runs.reader import read_run
from tests.conformance.drivers.hf_trainer import build
from tests.conformance.scenario import Scenario, sleep
from tests.rigs.noise import measured_times, on_a_quiet_try
from tests.rigs.wandb_history import read_runs


@pytest.fixture(autouse=True)
def start_up_hook(tmp_path, monkeypatch):
    """As in a process that was started with PERFKIT set."""
    import accelerate.accelerator

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Accelerator, "__init__", Accelerator.__init__)
    _startup._attach_to_each_accelerator(accelerate.accelerator)


@pytest.fixture(params=["callback", "add_callback", "variable", "attach"])
def recorded(request, monkeypatch):
    """Builds a scenario's Trainer, switched on by one route."""

    def make(scenario, callbacks=(), **arguments):
        if request.param == "variable":
            monkeypatch.setenv("PERFKIT", json.dumps(scenario.settings))
        if request.param == "callback":
            callbacks = [PerfKitTrainerCallback(**scenario.settings), *callbacks]
        trainer = build(scenario, callbacks, **arguments)
        if request.param == "add_callback":
            trainer.add_callback(PerfKitTrainerCallback(**scenario.settings))
        if request.param == "attach":
            attach(trainer.accelerator, **scenario.settings)
        return trainer

    return make


def slots_s(scenario):
    host = read_run(scenario.settings["dir"]).ranks[0].host
    return {slot: column.sum() / 1e6 for slot, column in host.us.items()}


@on_a_quiet_try
def test_every_route_books_each_part_to_its_phase(recorded, tmp_path):
    plants = dict.fromkeys(["data", "h2d", "forward", "backward", "optimizer"], sleep(0.03))
    plants |= dict.fromkeys(["logging", "callbacks", "validation"], sleep(0.03))
    plants["checkpoint"] = sleep(0.3)
    options = {"batches": 4, "validate_every": 4, "checkpoint_every": 4, "logs": True}
    scenario = Scenario(tmp_path, plants=plants, **options)
    recorded(scenario).train()
    report = scenario.report()
    assert (report["status"], report["steps"]) == ("finished", 4)
    with measured_times():
        for phase in plants:
            booked_s = report["ranks"][0]["phases_s"][phase]
            assert booked_s == pytest.approx(scenario.planted_s[phase], rel=0.25), phase


def test_the_name_that_advice_gives_for_checkpointing_turns_it_off(tmp_path):
    scenario = Scenario(tmp_path)
    build(scenario, [PerfKitTrainerCallback(**scenario.settings)]).train()
    names = read_run(tmp_path / "run").header["setting_names"]
    advised = names.get("gradient_checkpointing", "gradient_checkpointing")
    for written in ("gradient_checkpointing", "activation_checkpointing"):
        if hasattr(TrainingArguments, written):
            arguments = TrainingArguments(tmp_path, use_cpu=True, **{written: True, advised: False})
            assert not arguments.gradient_checkpointing


def test_each_train_is_a_run_and_evaluation_is_none(recorded, tmp_path, capsys):
    scenario = Scenario(tmp_path, batches=3)
    trainer = recorded(scenario)
    trainer.evaluate()
    assert not (tmp_path / "run").exists()
    for attempts in ([1], [1, 2]):
        trainer.train()
        assert capsys.readouterr().out.count("Run folder") == 1
        trainer.evaluate()
        trainer.predict(trainer.eval_dataset)
        report = scenario.report()
        assert (report["attempts"], report["first_step"], report["steps"]) == (attempts, 0, 3)
        assert (report["status"], report["ranks"][0]["phases_s"]["validation"]) == ("finished", 0)


def test_a_train_that_raises_is_failed_and_resumes_in_mid_epoch(recorded, tmp_path):
    def interrupt():
        if scenario.visits["backward"] == 7:
            raise KeyboardInterrupt

    options = {"batches": 10, "accumulate": 2, "checkpoint_every": 2}
    scenario = Scenario(tmp_path, plants={"backward": interrupt}, **options)
    trainer = recorded(scenario)
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    assert (scenario.report()["status"], scenario.report()["steps"]) == ("failed", 3)
    trainer.train(resume_from_checkpoint=True)
    report = scenario.report()
    assert (report["status"], report["first_step"], report["steps"]) == ("finished", 2, 3)


def test_all_routes_at_once_record_one_run_and_arguments_win(tmp_path, monkeypatch):
    monkeypatch.setenv("PERFKIT", "{dir: theirs, every_n: 3, hang_after_s: 7}")
    stray = Accelerator(cpu=True)
    trainer = build(Scenario(tmp_path), [PerfKitTrainerCallback(dir="run")], eval_on_start=True)
    attach(trainer.accelerator, every_n=4)
    trainer.train()
    trainer.evaluate()
    attach(stray).finish()
    run = read_run("run")
    settings = run.ranks[0].header["settings"]
    assert (len(run.attempts), settings["every_n"], settings["hang_after_s"]) == (1, 4, 7)
    assert not (tmp_path / "theirs").exists()


def test_a_callback_that_is_off_or_removed_records_nothing(tmp_path, monkeypatch):
    trainer = build(Scenario(tmp_path, batches=2), [PerfKitTrainerCallback])
    trainer.remove_callback(PerfKitTrainerCallback)
    trainer.train()
    monkeypatch.setenv("PERFKIT", "1")
    build(Scenario(tmp_path, batches=2), [PerfKitTrainerCallback(enabled=False)]).train()
    assert not (tmp_path / "perfkit_runs").exists()


@on_a_quiet_try
def test_the_loss_the_scheduler_integrations_and_callbacks(tmp_path):
    class SlowBoard(TensorBoardCallback):
        def on_step_end(self, *args, **kwargs):
            scenario.at("integration")

    class Mine(TrainerCallback):
        def on_optimizer_step(self, *args, **kwargs):
            scenario.at("mine")

    def slow_loss(output, batch):
        scenario.at("loss")
        return output.sum()

    def slow_schedule(step):
        if step:
            scenario.at("scheduler")
        return 1.0

    slots = {"loss": "forward", "scheduler": "optimizer"}
    slots |= {"integration": "logging/SlowBoard", "mine": "callbacks/Mine"}
    scenario = Scenario(tmp_path, batches=4, plants=dict.fromkeys(slots, sleep(0.05)))
    scenario.loss = slow_loss
    board = SlowBoard(SummaryWriter(tmp_path / "board"))
    trainer = build(scenario, [board, Mine(), PerfKitTrainerCallback(**scenario.settings)])
    trainer.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(trainer.optimizer, slow_schedule)
    trainer.train()
    booked_s = slots_s(scenario)
    with measured_times():
        for place, slot in slots.items():
            assert booked_s[slot] == pytest.approx(scenario.planted_s[place], rel=0.2), slot


def test_windows_reach_tensorboard_and_nothing_of_ours_reaches_a_checkpoint(tmp_path):
    scenario = Scenario(tmp_path, batches=6, checkpoint_every=6, logs=True, settings={"every_n": 2})
    board = TensorBoardCallback(SummaryWriter(tmp_path / "board"))
    ours = pickle.loads(pickle.dumps(PerfKitTrainerCallback(**scenario.settings)))
    build(scenario, [board, ours]).train()
    events = EventAccumulator(str(tmp_path / "board")).Reload()
    assert [event.step for event in events.Scalars(STEP_KEY)] == [2, 4, 6]
    assert [event.step for event in events.Scalars("train/loss")] == [1, 2, 3, 4, 5, 6]
    saved = tmp_path / "saved/checkpoint-6"
    assert "step" not in torch.load(saved / "scheduler.pt", weights_only=True)
    assert "perfkit" not in (saved / "trainer_state.json").read_text().lower()


def test_windows_reach_the_wandb_integrations_run_beside_the_trainers_rows(tmp_path):
    scenario = Scenario(tmp_path, batches=6, logs=True, settings={"every_n": 2})
    trainer = build(scenario, [PerfKitTrainerCallback(**scenario.settings)], report_to="wandb")
    try:
        with wandb.init(dir=tmp_path, settings=wandb.Settings(console="off", silent=True)):
            trainer.train()
    finally:
        wandb.teardown()
    (run,) = read_runs(tmp_path)
    assert (run.column(STEP_KEY), len(run.column("train/loss"))) == ([2, 4, 6], 6)


def test_each_try_of_the_batch_size_finder_is_an_attempt(recorded, tmp_path):
    def run_out_once():
        if scenario.visits["forward"] == 1:
            raise RuntimeError("CUDA out of memory.")

    scenario = Scenario(tmp_path, batches=3, plants={"forward": run_out_once})
    trainer = recorded(scenario, auto_find_batch_size=True)
    trainer.train()
    report = scenario.report()
    assert (report["attempts"], report["status"]) == ([1, 2], "finished")
    assert report["steps"] == trainer.state.global_step
