"""The reporting integrations of `transformers.Trainer`. MLflow's is the real client."""

import inspect

import pytest
from transformers import integrations

from accelerate_perfkit import PerfKitTrainerCallback
from accelerate_perfkit._trainer_trackers import WRITERS
from tests.conformance import drivers
from tests.conformance.scenario import Scenario, sleep


def logged_to_mlflow(folder, monkeypatch, enabled):
    """By key, the steps and values."""
    import mlflow

    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri := (folder / "mlruns").as_uri())
    mlflow.set_tracking_uri(uri)
    scenario = Scenario(folder, logs=True, plants={"forward": sleep(0.05)})
    ours = PerfKitTrainerCallback(**scenario.settings, every_n=4, enabled=enabled)
    drivers.load("hf_trainer").build(scenario, [ours], report_to="mlflow").train()
    mlflow.flush_async_logging()
    client = mlflow.MlflowClient(uri)
    (run,) = client.search_runs(["0"])
    assert run.info.status == "FINISHED"
    histories = {key: client.get_metric_history(run.info.run_id, key) for key in run.data.metrics}
    return {key: sorted((m.step, m.value) for m in each) for key, each in histories.items()}


def test_mlflow_gets_each_window_and_keeps_the_users_rows(tmp_path, monkeypatch):
    off, on = (logged_to_mlflow(tmp_path / str(on), monkeypatch, on) for on in (False, True))
    assert on["loss"] == off["loss"] and len(off["loss"]) == 12
    assert {key for key in on if not key.startswith("perfkit/")} == off.keys()
    assert [step for step, ms in on["perfkit/phase_ms/forward"] if ms >= 50] == [4, 8, 12]
    (_, first_s), (_, second_s), (_, last_s) = on["perfkit/eta_s"]
    assert first_s >= 0.4 and second_s >= 0.2 and last_s == 0


@pytest.mark.parametrize("name", WRITERS)
def test_each_writer_uses_only_attributes_that_its_integration_has(name):
    ready, write = WRITERS[name]
    source = inspect.getsource(getattr(integrations, name))
    used = {ready, write.__code__.co_names[write.__code__.co_names[0] == "items"]}
    assert [each for each in used if f"self.{each}" not in source] == []
