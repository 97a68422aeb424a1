"""Every launcher's ranks agree on one run folder, with no `dir` given."""

import sys

import pytest

from perfkit.analysis.summary import summarise
from perfkit.runs.reader import read_run
from tests.rigs.processes import free_port, run_python


@pytest.mark.parametrize("launcher", ["ddp", "ddp_spawn", "torchrun"])
def test_ranks_share_one_folder(tmp_path, launcher):
    port = free_port()
    command = [__file__, "ddp" if launcher == "torchrun" else launcher]
    if launcher == "torchrun":
        address = ["--master-addr=127.0.0.1", f"--master-port={port}"]
        command = ["-m", "torch.distributed.run", "--nproc-per-node=2", *address, *command]
    done = run_python(*command, cwd=tmp_path, env={"MASTER_PORT": port})
    (folder,) = (tmp_path / "perfkit_runs").iterdir()
    report = summarise(read_run(folder))
    assert (report["status"], report["attempts"]) == ("finished", [1])
    assert [rank["steps"] for rank in report["ranks"]] == [8, 8]
    assert not list(folder.glob("*relayed*"))
    assert done.stdout.count("Run folder:") == 1
    assert "8 steps" in done.stdout and "2 ranks" in done.stdout


if __name__ in ("__main__", "__mp_main__"):
    import lightning
    import torch

    from lightning_perfkit import PerfKitCallback

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 1)

        def training_step(self, batch):
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)


if __name__ == "__main__":
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy=sys.argv[1],
        max_epochs=1,
        callbacks=PerfKitCallback(),
    )
    trainer.fit(Module(), torch.utils.data.DataLoader(torch.ones(16, 2)))
