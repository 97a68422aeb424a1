"""Sampling, a teacher's pass and the parts of validation, in every trainer."""

import time
import warnings

import pytest
import torch
from torch import nn

from tests.conformance import drivers
from tests.conformance.scenario import Net, Scenario, sleep
from tests.rigs.noise import measured_times, on_a_quiet_try

DRIVERS = ["accelerate_loop", "fabric", "hf_trainer", "lightning_automatic", "lightning_manual"]
DRIVERS += ["plain_loop"]


def whole_s(report, phase):
    return report["ranks"][0]["phases_s"][phase]


@pytest.mark.parametrize("driver", DRIVERS)
@on_a_quiet_try
def test_all_of_generate_is_generation(tmp_path, driver):
    from transformers import GPT2Config, GPT2LMHeadModel

    sampler = GPT2LMHeadModel(GPT2Config(vocab_size=64, n_embd=16, n_layer=1, n_head=2)).eval()
    prompt = torch.ones(1, 2, dtype=torch.long)
    lengths = {"min_new_tokens": 8, "max_new_tokens": 8, "pad_token_id": 0}
    scenario = Scenario(tmp_path, plants={"forward": lambda: sampler.generate(prompt, **lengths)})
    drivers.load(driver).train(scenario)
    with measured_times():
        booked_s = whole_s(scenario.report(), "generation")
        assert booked_s == pytest.approx(scenario.planted_s["forward"], rel=0.1)


@pytest.mark.parametrize("needs_gradients", [False, True])
@on_a_quiet_try
def test_a_generate_of_the_users_is_sampling_only_without_gradients(
    tmp_path, monkeypatch, needs_gradients
):
    def model(scenario):
        scenario.net = Net(scenario)
        return scenario.net

    def sample():
        with torch.set_grad_enabled(needs_gradients):
            scenario.net.generate()

    monkeypatch.setattr(Net, "generate", lambda _: time.sleep(0.02), raising=False)
    monkeypatch.setattr(Scenario, "model", model)
    scenario = Scenario(tmp_path, plants={"forward": sample})
    drivers.load("lightning_automatic").train(scenario)
    with measured_times():
        booked_s = whole_s(scenario.report(), "forward" if needs_gradients else "generation")
        assert booked_s == pytest.approx(scenario.planted_s["forward"], rel=0.15)


class Teacher(nn.Linear):
    def forward(self, x):
        time.sleep(0.02)
        return super().forward(x)


@pytest.mark.parametrize("driver", ["accelerate_loop", "fabric", "plain_loop"])
@on_a_quiet_try
def test_the_pass_of_a_teacher_that_was_never_prepared_is_forward(tmp_path, driver):
    teacher = Teacher(1, 1).requires_grad_(False)
    before = dict(vars(teacher))
    scenario = Scenario(tmp_path, plants={"other": lambda: teacher(torch.ones(1))})
    drivers.load(driver).train(scenario)
    assert vars(teacher) == before
    with measured_times():
        booked_s = whole_s(scenario.report(), "forward")
        assert booked_s == pytest.approx(scenario.planted_s["other"], rel=0.15)


@pytest.mark.parametrize("driver", DRIVERS)
@on_a_quiet_try
def test_validations_data_is_told_from_its_model(tmp_path, driver):
    scenario = Scenario(tmp_path, validate_every=6, plants={"validation": sleep(0.05)})
    drivers.load(driver).train(scenario)
    parts = scenario.report()["validation"]
    assert parts["model_s"] > 0
    with measured_times():
        assert parts["data_s"] == pytest.approx(scenario.planted_s["validation"], rel=0.15)


def test_sampling_in_training_mode_warns_as_it_does_without_perfkit(tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    def warned(settings):
        sampler = GPT2LMHeadModel(GPT2Config(vocab_size=64, n_embd=16, n_layer=1, n_head=2))
        prompt = torch.ones(1, 2, dtype=torch.long)
        plants = {"other": lambda: sampler.generate(prompt, max_new_tokens=1, pad_token_id=0)}
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            scenario = Scenario(tmp_path, batches=2, plants=plants, settings=settings)
            drivers.load("accelerate_loop").train(scenario)
        return {str(each.message) for each in caught}

    assert warned(None) >= warned({})
