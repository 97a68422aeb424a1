"""An Accelerate script on two ranks, with one kind of trouble on rank 1: `troubled.py KIND DIR`.

Where it blocks, it goes on once the file `go` exists. With DIR "off", perfkit is not used.
"""

import os
import signal
import sys
import time
from pathlib import Path

import torch
from accelerate import Accelerator

kind, folder = sys.argv[1:3]
accelerator = Accelerator(cpu=True)
troubled = accelerator.process_index == 1
if folder != "off":
    import accelerate_perfkit

    accelerate_perfkit.attach(accelerator, dir=folder, every_n=2, hang_after_s=2)


def block_until_told():
    while not os.path.exists("go"):
        time.sleep(0.05)  # The line that hangs.


class Net(torch.nn.Linear):
    def forward(self, x):
        if troubled and step == 0 and kind in ("freeze", "kill") and folder != "off":
            # A rank begins its record only once it has heard which folder rank 0 chose.
            while not any(Path(folder).glob("*-rank00001.jsonl")):
                time.sleep(0.01)
        if troubled and step == 2 and kind == "kill":
            time.sleep(1)  # What is younger than this may be lost.
        if troubled and step == 6:
            if kind == "hang":
                block_until_told()
            elif kind == "freeze":
                os.kill(os.getpid(), signal.SIGSTOP)
            elif kind == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            elif kind == "raise":
                raise ZeroDivisionError
        return super().forward(x)


model = Net(2, 1)
uneven = kind in ("out_of_data", "uneven") and troubled
model, optimizer, loader = accelerator.prepare(
    model,
    torch.optim.SGD(model.parameters(), lr=0.1),
    torch.utils.data.DataLoader(torch.ones(20 if uneven else 24, 2)),
)
with model.join(enable=kind == "uneven"):
    for step, batch in enumerate(loader):  # noqa: B007
        accelerator.backward(model(batch).sum())
        optimizer.step()
        time.sleep(0.02)
if kind == "out_of_data":
    accelerator.wait_for_everyone()
print("trained")
accelerator.end_training()
