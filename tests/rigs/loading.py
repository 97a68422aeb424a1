"""Datasets whose cost is known, and an Accelerate loop to load them in."""

import contextlib
import io
import time

import numpy as np
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.state import AcceleratorState, GradientState
from PIL import Image
from torch import nn
from torch.utils.data import Dataset, IterableDataset, get_worker_info

import accelerate_perfkit
from perfkit.analysis.summary import summarise
from perfkit.runs.reader import read_run


def compute(seconds):
    """Takes that much of a core, however long it has to wait for one."""
    end_s = time.thread_time() + seconds
    while time.thread_time() < end_s:
        sum(range(300))


class Planted(Dataset):
    """Each sample is its own stopwatch: the seconds that it computed, slept and took in all."""

    def __init__(self, length, compute_s=0.0, sleep_s=0.0, slow_every=0, slow_s=0.0):
        self.length, self.compute_s, self.sleep_s = length, compute_s, sleep_s
        self.slow_every, self.slow_s = slow_every, slow_s

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        start_s, start_cpu_s = time.perf_counter(), time.thread_time()
        self.decode()
        self.read()
        if self.slow_every and index % self.slow_every == self.slow_every - 1:
            self.read_again()
        cpu_s, wall_s = time.thread_time() - start_cpu_s, time.perf_counter() - start_s
        return torch.tensor([cpu_s, self.sleep_s, wall_s])

    def decode(self):
        compute(self.compute_s)

    def read(self):
        time.sleep(self.sleep_s)

    def read_again(self):
        time.sleep(self.slow_s)


class Shards(IterableDataset):
    """One shard for each worker, with the seconds that a sample of it takes."""

    def __init__(self, length, sleeps_s):
        self.length, self.sleeps_s = length, sleeps_s

    def __iter__(self):
        for _ in range(self.length):
            time.sleep(self.sleeps_s[get_worker_info().id])
            yield torch.zeros(3)


class Photos(Dataset):
    def __init__(self, length, side=320):
        pixels = np.random.default_rng(0).integers(255, size=(side, side, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(buffer := io.BytesIO(), "JPEG")
        self.length, self.jpeg = length, buffer.getvalue()

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        image = Image.open(io.BytesIO(self.jpeg)).convert("RGB")
        return torch.tensor(image.getpixel((0, 0))) / 255


class Model(nn.Linear):
    """A sleep stands for a device's work, which takes no core."""

    def __init__(self, device_s=0.0, compute_s=0.0):
        super().__init__(3, 1)
        self.device_s, self.compute_s = device_s, compute_s

    def forward(self, batch):
        time.sleep(self.device_s)
        compute(self.compute_s)
        return super().forward(batch).square().mean()


def train(folder, loader, model, epochs=1, after_step=id, keep=id):
    """Gives the batches, the seconds by a stopwatch and, unless `folder` is None, the report.

    `keep` is given the prepared loader.
    """
    AcceleratorState._reset_state(True)
    GradientState._reset_state()
    each_its_own = DataLoaderConfiguration(dispatch_batches=False)
    accelerator = Accelerator(cpu=True, dataloader_config=each_its_own)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    recording = contextlib.nullcontext()
    if folder:
        recording = accelerate_perfkit.attach(accelerator, dir=str(folder))
    batches = []
    with recording:
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
        keep(loader)
        start_s = time.perf_counter()
        for _ in range(epochs):
            for batch in loader:
                accelerator.backward(model(batch))
                optimizer.step()
                optimizer.zero_grad()
                batches.append(batch.clone() if torch.is_tensor(batch) else None)
                after_step(len(batches))
        wall_s = time.perf_counter() - start_s
    return batches, wall_s, summarise(read_run(folder)) if folder else None
