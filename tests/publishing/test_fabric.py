import csv
from pathlib import Path
from types import SimpleNamespace

import wandb
from lightning.fabric import Fabric
from lightning.fabric.loggers import CSVLogger
from lightning.pytorch.loggers import WandbLogger

from lightning_perfkit._loggers import publishing_parts
from perfkit.job import TOPICS
from tests.publishing.test_metrics import window


def test_a_fabrics_loggers_get_the_window_and_no_wandb_run_is_started(tmp_path):
    logger = CSVLogger(tmp_path)
    fabric = Fabric(accelerator="cpu", loggers=[WandbLogger(save_dir=tmp_path), logger])
    host = SimpleNamespace(rank=0, topics=TOPICS, guarded=lambda name, function: function)
    host.nudge = lambda: None
    (part,) = publishing_parts(host, fabric)
    part.on_window(window(1))
    part.on_report(None)
    (row,) = csv.DictReader(Path(logger.log_dir, "metrics.csv").read_text().splitlines())
    assert (row["step"], row["perfkit/step_ms"]) == ("100", "1.0")
    assert wandb.run is None
