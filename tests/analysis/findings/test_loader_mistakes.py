"""Slow loaders and other threads as people have reported them: real work, and each also mended."""

import ctypes
import gc
import json
import multiprocessing
import os
import subprocess
import threading
import time
import zipfile
import zlib

import datasets
import numpy as np
import pytest
import torch
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset
from transformers import PreTrainedTokenizerFast

from tests.rigs.loading import Model, Photos, Planted, Shards, train
from tests.rigs.noise import measured_times, on_a_quiet_try


def findings(folder, loader, model=None, **options):
    return train(folder, loader, model or Anything(0.01), **options)[2]["findings"]


def top(found):
    assert found
    return found[0]


def causes(found):
    return [finding["cause"] for finding in found]


class Anything(Model):
    def forward(self, batch):
        return super().forward(torch.ones(3))


def rotate(image):
    return image.rotate(12, Image.BICUBIC)


class Rotated(Dataset):
    def __init__(self, shrinks_first):
        self.shrinks_first, self.image = shrinks_first, Image.new("RGB", (400, 400))

    def __len__(self):
        return 160

    def __getitem__(self, index):
        image = (
            rotate(self.image.reduce(10)) if self.shrinks_first else rotate(self.image).reduce(10)
        )
        return np.array(image)


@on_a_quiet_try
def test_augmenting_before_resizing_is_blamed_on_the_rotation_in_the_worker(tmp_path):
    slow, mended = (
        findings(tmp_path / str(n), DataLoader(Rotated(n), 4, num_workers=1), Anything(0.02))
        for n in (0, 1)
    )
    with measured_times():
        assert (top(slow)["cause"], top(slow)["where"].split()[-1]) == ("data", "rotate")
        assert not [each for each in mended if "rotate" in each["message"]]


@on_a_quiet_try
def test_nested_lists_in_datasets(tmp_path):
    def loader(features):
        columns = {"clip": list(np.zeros((64, 4, 3, 32, 32), np.float32))}
        return DataLoader(datasets.Dataset.from_dict(columns, features).with_format("torch"), 4)

    arrays = datasets.Features({"clip": datasets.Array4D((4, 3, 32, 32), "float32")})
    slow = findings(tmp_path / "slow", loader(None), epochs=2)
    mended = findings(tmp_path / "mended", loader(arrays), Anything(0.03))
    with measured_times():
        assert top(slow)["evidence"].get("mistake") == "nested_lists"
        assert "`Array4D`" in top(slow)["advice"]
        assert "data" not in causes(mended)


class Sliced(TensorDataset):
    def __getitems__(self, indices):
        return self[indices]


@on_a_quiet_try
def test_rows_fetched_one_by_one_are_one_finding(tmp_path):
    table = torch.zeros(160_000, 20), torch.zeros(160_000, 5)
    rows = DataLoader(TensorDataset(*table), 2048, shuffle=True)
    slow = findings(tmp_path / "slow", rows, Anything(0.005))
    slices = DataLoader(Sliced(*table), 2048, shuffle=True, collate_fn=lambda batch: batch)
    mended = findings(tmp_path / "mended", slices)
    assert all("mistake" not in each["evidence"] for each in mended)
    with measured_times():
        assert causes(slow) == ["data"]
        assert top(slow)["evidence"].get("mistake") == "rows"
        assert top(slow)["advice"].startswith("Rows that are already in memory")
        # Copying whole batches still takes a little, which a worker on an idle core could hide.
        assert all((each["speedup"] or 1) < 1.6 for each in mended)


class Archived(Dataset):
    def __init__(self, folder):
        self.path = folder / "samples.zip"
        with zipfile.ZipFile(self.path, "w") as archive:
            for index in range(2_000):
                archive.writestr(str(index), b"abc")

    def __len__(self):
        return 160

    def __getitem__(self, index):
        with zipfile.ZipFile(self.path) as archive:
            return len(archive.read(str(index)))


class Texts(Dataset):
    def __init__(self, _):
        tokenizer = Tokenizer(models.WordLevel({"?": 0, "word": 1}, "?"))
        tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
        self.tokenizer = PreTrainedTokenizerFast(tokenizer_object=tokenizer)

    def __len__(self):
        return 160

    def __getitem__(self, index):
        return self.tokenizer("word " * 8_000)["input_ids"][0]


@pytest.mark.parametrize(
    ("make", "workers", "mistake"),
    [
        (Archived, 1, "opening_files"),
        (Texts, 0, "tokenizing"),
        (lambda _: Photos(120, 1000), 1, "decoding"),
        (lambda _: Planted(120, compute_s=0.008), 1, None),
    ],
)
@on_a_quiet_try
def test_other_mistakes_are_known_by_their_stacks(tmp_path, make, workers, mistake):
    found = findings(tmp_path / "run", DataLoader(make(tmp_path), 4, num_workers=workers))
    with measured_times():
        assert (top(found)["cause"], top(found)["evidence"].get("mistake")) == ("data", mistake)


@on_a_quiet_try
def test_blocked_loading_gets_more_workers_than_there_are_cores(tmp_path):
    found = findings(tmp_path, DataLoader(Planted(80, sleep_s=0.025), 4), Anything(0.02))
    assert "random augmentation draws other numbers" in top(found)["advice"]
    with measured_times():
        assert top(found)["action"]["setting"] == "num_workers"
        assert top(found)["action"]["value"] in (4, 5, 6)
        assert 1.5 < top(found)["evidence"]["action_speedup"] < top(found)["speedup"]


class Locked(Planted):
    lock = multiprocessing.Lock()

    def read(self):
        with self.lock:
            time.sleep(0.015)


class Converted(Planted):
    def read(self):
        subprocess.run(["sh", "-c", "i=0; while [ $i -lt 20000 ]; do i=$((i+1)); done"], check=True)


@on_a_quiet_try
def test_a_shared_lock_or_a_busy_child_is_not_taken_for_slow_storage(tmp_path):
    locked = findings(tmp_path / "a", DataLoader(Locked(160), 4, num_workers=3))
    converted = findings(tmp_path / "b", DataLoader(Converted(60), 4, num_workers=1))
    with measured_times():
        assert (top(locked)["evidence"].get("mistake"), top(locked)["action"]) == ("lock", None)
        assert top(converted)["evidence"]["blocked_share"] < 0.5


@on_a_quiet_try
def test_taking_a_ready_batch_is_no_finding_even_in_a_short_step(tmp_path):
    found = findings(tmp_path, DataLoader(Planted(1_200), 4, num_workers=2), Anything(0.002))
    with measured_times():
        assert "data" not in causes(found)


@on_a_quiet_try
def test_a_slow_shard_is_named(tmp_path):
    loader = DataLoader(Shards(48, [0.004, 0.025, 0.004]), 4, num_workers=3)
    found = findings(tmp_path, loader)
    with measured_times():
        assert "Worker 1 is slower than the rest" in top(found)["message"]
        assert "its shard" in top(found)["advice"]
        assert top(found)["action"] is None


@on_a_quiet_try
def test_rare_slow_samples_are_named_with_their_own_line(tmp_path):
    dataset = Planted(320, sleep_s=0.002, slow_every=81, slow_s=0.4)
    found = findings(tmp_path, DataLoader(dataset, 4, num_workers=2), Anything(0.02))
    with measured_times():
        assert "rare slow samples: 3 of 80 batches" in top(found)["message"]
        assert top(found)["where"].endswith("in read_again")
        assert top(found)["action"]["setting"] == "prefetch_factor"


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
@on_a_quiet_try
def test_three_processes_on_one_core(tmp_path, monkeypatch):
    def run(name):
        loader = DataLoader(Planted(160, compute_s=0.004), 4, num_workers=2)
        return findings(tmp_path / name, loader, Model(compute_s=0.02))

    monkeypatch.setenv("SLURM_JOB_ID", "1")
    cores, threads = os.sched_getaffinity(0), torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        mended = run("mended")
        os.sched_setaffinity(0, {max(cores)})
        slow = run("slow")
    finally:
        os.sched_setaffinity(0, cores)
        torch.set_num_threads(threads)
    assert "threads" not in causes(mended)
    with measured_times():
        assert top(slow)["cause"] == "threads"
        assert "2 loader workers and training compete for the 1 core" in top(slow)["message"]
        assert top(slow)["action"] == {
            "setting": "--cpus-per-task",
            "value": min(3, os.cpu_count()),
        }


class Annotated(Dataset):
    ROWS, WIDTH = 60_000, 2_400

    def __init__(self, kind):
        self.kind, self.cache = kind, []
        if kind == "objects":
            self.notes = [str(row).zfill(self.WIDTH).encode() for row in range(self.ROWS)]
        else:
            self.notes = np.ones((self.ROWS, self.WIDTH), np.uint8)

    def __len__(self):
        return self.ROWS

    def __getitem__(self, index):
        if self.kind == "leak":
            self.cache.append(self.notes[index].copy())
        return self.notes[index][0]


@pytest.mark.parametrize("kind", ["objects", "leak", "arrays"])
@on_a_quiet_try
def test_growth_in_a_worker(tmp_path, kind):
    loader = DataLoader(Annotated(kind), 500, num_workers=1)
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # A leak would first fill what earlier tests have freed.
    report = train(tmp_path, loader, Anything(0.04))[2]
    growth = [each for each in report["findings"] if each["cause"] == "memory_growth"]
    if kind == "arrays":
        assert not growth
        return
    with measured_times():
        evidence = top(growth)["evidence"]
        assert (evidence["place"], evidence["is_copying"]) == ("worker", kind == "objects")
        assert evidence["bytes_a_step"] == pytest.approx(500 * Annotated.WIDTH, rel=0.25)
        assert "At that rate memory would last" in top(growth)["message"]
        assert report["workers"]["private_bytes"] > 100e6


class ManyOperators(nn.Linear):
    """Each operator lets go of the GIL, and has to get it back."""

    def forward(self, batch):
        hidden = torch.ones(128, 128)
        for _ in range(40):
            hidden = super().forward(hidden).tanh()
        return hidden.mean()


def save_in_python(stop):
    state = {f"expert{number}": list(range(20)) for number in range(300)}
    while not stop.is_set():
        json.dumps(state, indent=1)


def compress_in_c(stop):
    noise = np.random.default_rng(0).bytes(4_000_000)
    while not stop.is_set():
        zlib.compress(noise)


def beside_a_thread(folder, work, model, steps):
    stop = threading.Event()
    thread = threading.Thread(target=work, args=[stop], name="saver")

    def after_step(step):
        if step == steps.start:
            thread.start()
        elif step == steps.stop:
            stop.set()

    try:
        return findings(folder, DataLoader(Planted(80), 1), model, after_step=after_step)
    finally:
        stop.set()
        thread.join()


@on_a_quiet_try
def test_a_thread_that_holds_the_gil_is_named_and_not_the_model(tmp_path):
    found = beside_a_thread(tmp_path, save_in_python, ManyOperators(128, 128), range(20, 55))
    with measured_times():
        assert top(found)["cause"] == "gil"
        assert top(found)["where"].endswith("in save_in_python")
        assert top(found)["evidence"]["thread"] == "saver"
        assert top(found)["speedup"] > 1.1
        assert not {"stall", "gc", "forward"} & set(causes(found))


@pytest.mark.parametrize("model", [lambda: ManyOperators(128, 128), lambda: Model(0.01)])
def test_a_busy_thread_that_needs_no_gil_is_not_blamed(tmp_path, model):
    assert "gil" not in causes(beside_a_thread(tmp_path, compress_in_c, model(), range(1, 80)))
