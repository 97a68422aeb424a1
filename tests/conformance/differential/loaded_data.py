"""Datasets that draw on every random generator. Spawned workers import this, so it stays light."""

import random
import sys
import time

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info

LENGTH = 16


def sample(index, width):
    time.sleep(0.01)  # Long enough for the probe to take samples.
    draws = random.random() + np.random.rand() + sys.getswitchinterval()
    return {"x": torch.randn(2, width) + draws + index}


class Augmented(Dataset):
    def __init__(self, width):
        self.width = width

    def __len__(self):
        return LENGTH

    def __getitem__(self, index):
        return sample(index, self.width)


class Stream(IterableDataset):
    def __init__(self, width):
        self.width = width

    def __len__(self):
        return LENGTH

    def __iter__(self):
        worker = get_worker_info()
        return (sample(i, self.width) for i in range(worker.id, LENGTH, worker.num_workers))


class Broken(Augmented):
    def __getitem__(self, index):
        return sample(index, self.width) if index % 7 < 6 else {}[index]
