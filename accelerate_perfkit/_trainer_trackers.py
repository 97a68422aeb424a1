"""Writing to the reporting integrations of a `transformers.Trainer`, each by its own client.

`Trainer.log` would put our rows into checkpoints, the progress bar and early stopping. An
integration's `on_log` would rename the keys, and DVCLive's would advance the user's step.
"""

from __future__ import annotations

from typing import Any

from perfkit.integration import Row, Sink


def _to_tensorboard(callback: Any, row: Row, step: int) -> None:
    for key, value in row.items():
        callback.tb_writer.add_scalar(key, value, step)


def _to_mlflow(callback: Any, row: Row, step: int) -> None:
    if callback._ml_flow.active_run():  # With none, logging would start one.
        waits = not getattr(callback, "_async_log", False)
        callback._ml_flow.log_metrics(row, step=step, synchronous=waits)


def _to_comet(callback: Any, row: Row, step: int) -> None:
    callback._experiment.log_metrics(row, step=step)


def _to_azure(callback: Any, row: Row, step: int) -> None:
    for key, value in row.items():
        callback.azureml_run.log(key, value, description=key)


def _to_neptune(callback: Any, row: Row, step: int) -> None:
    for key, value in row.items():
        callback._metadata_namespace[key].log(value, step=step)


def _to_clearml(callback: Any, row: Row, step: int) -> None:
    logger = callback._clearml_task.get_logger()
    for key, value in row.items():
        title, _, series = key.rpartition("/")
        logger.report_scalar(title=title, series=series, value=value, iteration=step)


def _to_dvclive(callback: Any, row: Row, step: int) -> None:
    for key, value in row.items():
        callback.live.log_metric(key, value)


def _to_swanlab(callback: Any, row: Row, step: int) -> None:
    callback._swanlab.log(row, step=step)


def _to_trackio(callback: Any, row: Row, step: int) -> None:
    callback._trackio.log({**row, "train/global_step": step})


#: By the integration's class: the attribute that is set once it can take a row, and the writer.
#: The publisher finds the run of the wandb integration by itself.
WRITERS = {
    "TensorBoardCallback": ("tb_writer", _to_tensorboard),
    "MLflowCallback": ("_initialized", _to_mlflow),
    "CometCallback": ("_experiment", _to_comet),
    "AzureMLCallback": ("azureml_run", _to_azure),
    "NeptuneCallback": ("_run", _to_neptune),
    "ClearMLCallback": ("_clearml_task", _to_clearml),
    "DVCLiveCallback": ("live", _to_dvclive),
    "SwanLabCallback": ("_initialized", _to_swanlab),
    "TrackioCallback": ("_initialized", _to_trackio),
}


def find_sinks(trainer: Any) -> list[Sink]:
    sinks = []
    for callback in trainer.callback_handler.callbacks:
        names = (cls.__name__ for cls in type(callback).__mro__)
        ready, write = WRITERS[next(filter(WRITERS.get, names), "TensorBoardCallback")]
        if getattr(callback, ready, None) not in (None, False):
            sinks.append(Sink(callback, write))
    return sinks
