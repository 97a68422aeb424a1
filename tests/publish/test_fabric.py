import csv
from pathlib import Path
from types import SimpleNamespace

import wandb
from lightning.fabric import Fabric
from lightning.fabric.loggers import CSVLogger
from lightning.pytorch.loggers import WandbLogger

from lightning_perfkit._loggers import find_loggers
from perfkit.core.job import TOPICS
from perfkit.publish.publisher import Publisher
from tests.publish.test_metrics import window


def test_a_fabrics_loggers_get_the_window_and_no_wandb_run_is_started(tmp_path):
    logger = CSVLogger(tmp_path)
    fabric = Fabric(accelerator="cpu", loggers=[WandbLogger(save_dir=tmp_path), logger])
    job = SimpleNamespace(topics=TOPICS, last_step=None, loggers=find_loggers(fabric))
    context = SimpleNamespace(job=job, guarded=lambda name, function: function)
    context.call_at_next_step = lambda: None
    publisher = Publisher(context)
    publisher.on_window(window(1))
    publisher.on_report(None)
    (row,) = csv.DictReader(Path(logger.log_dir, "metrics.csv").read_text().splitlines())
    assert (row["step"], row["perfkit/step_ms"]) == ("100", "1.0")
    assert wandb.run is None
