"""`perfkit.attach`, beyond what the conformance suite asks of every adapter."""

import pickle
import time
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, dataloader

import perfkit

DATA = torch.ones(12, 4)


@pytest.fixture
def trainee():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
    return model, torch.optim.SGD(model.parameters(), 0.01)


def train(model, optimizer, batches):
    for batch in batches:
        model(batch).sum().backward()
        optimizer.step()


def phases_s(handle):
    return handle.report["ranks"][0]["phases_s"]


def test_the_handle_gives_the_report_once_the_run_has_ended(trainee, tmp_path):
    with perfkit.attach(*trainee, loader := DataLoader(DATA), dir=tmp_path) as handle:
        train(*trainee, loader)
        assert handle.report is None
    assert handle.report == perfkit.read_report(tmp_path)
    assert (handle.report["steps"], handle.report["environment"]["framework"]) == (12, "torch")


def test_the_script_keeps_its_own_iterator_and_its_seed_is_drawn_as_early(trainee, tmp_path):
    seen = []
    for enabled in (False, True):
        torch.manual_seed(0)
        with perfkit.attach(*trainee, enabled=enabled, dir=tmp_path):
            iterator = iter(DataLoader(torch.arange(48.0).view(12, 4), shuffle=True))
            seen.append(
                (type(iterator), len(iterator), torch.rand(1).item(), next(iterator).tolist())
            )
    assert seen[0] == seen[1]


def test_an_iterator_from_before_the_run_is_followed(trainee, tmp_path):
    iterator = iter(loader := DataLoader(DATA, 2))
    with perfkit.attach(*trainee, dir=tmp_path) as handle:
        train(*trainee, iterator)
    assert handle.report["ranks"][0]["samples"] == 12
    assert handle.report["environment"]["loaders"][0]["batch_size"] == loader.batch_size


def test_a_loader_that_is_made_in_the_for_line_is_described_and_then_freed(trainee, tmp_path):
    def new_loader():
        references.append(weakref.ref(loader := DataLoader(DATA, 3)))
        return loader

    references, (model, optimizer) = [], trainee
    with perfkit.attach(*trainee, dir=tmp_path) as handle:
        for batch in new_loader():
            train(model, optimizer, [batch])
        assert references[0]() is None
    assert handle.report["environment"]["loaders"][0]["batch_size"] == 3


def test_a_loader_of_the_users_around_one_of_torchs_counts_each_batch_once(trainee, tmp_path):
    class Slowly:
        def __iter__(self):
            for batch in DataLoader(DATA):
                time.sleep(0.01)
                yield batch

    with perfkit.attach(*trainee, loader := Slowly(), dir=tmp_path) as handle:
        train(*trainee, loader)
    assert handle.report["ranks"][0]["samples"] == 12 and phases_s(handle)["data"] >= 0.12


def test_a_list_of_batches_is_recorded_with_a_note(trainee, tmp_path):
    with perfkit.attach(*trainee, batches := list(DATA), dir=tmp_path) as handle:
        train(*trainee, batches)
    assert handle.report["steps"] == 12 and "`other`" in handle.report["notes"][0]


def test_two_models_share_a_step(trainee, tmp_path):
    critic = nn.Linear(4, 1)
    second = critic, torch.optim.SGD(critic.parameters(), 0.01)
    with perfkit.attach(*zip(trainee, second, strict=True), dir=tmp_path) as handle:
        for batch in DataLoader(DATA):
            train(*trainee, [batch])
            train(*second, [batch])
    assert (handle.report["steps"], handle.report["model"]["parameters"]) == (12, 25 + 5)


def test_saving_and_reentrant_checkpointing(trainee, tmp_path):
    model, optimizer = trainee
    with perfkit.attach(*trainee, dir=tmp_path) as handle:
        for batch in DataLoader(DATA):
            checkpoint(model, batch.requires_grad_(), use_reentrant=True).sum().backward()
            optimizer.step()
        torch.save(model.state_dict(), tmp_path / "saved")
        assert pickle.loads(pickle.dumps(torch.save)) is torch.save
    assert handle.report["steps"] == 12 and phases_s(handle)["checkpoint"] > 0


def test_a_lack_of_memory_while_evaluating_is_in_validation(trainee, tmp_path):
    model, _ = trainee
    with pytest.raises(RuntimeError), perfkit.attach(*trainee, dir=tmp_path) as handle:
        train(*trainee, DataLoader(DATA))
        model.register_forward_hook(lambda *_: torch.empty(1 << 58))
        with torch.no_grad():
            [model(batch) for batch in DataLoader(DATA, 6)]
    evidence = handle.report["findings"][0]["evidence"]
    assert (evidence["phase"], evidence["shape"]) == ("validation", "6 x 4")


@pytest.mark.parametrize("trains", [False, True])
def test_torch_is_left_as_it_was(trainee, tmp_path, trains):
    def parts():
        iterators = DataLoader.__iter__, dataloader._BaseDataLoaderIter.__next__
        return torch.autograd.backward, torch.serialization._save, *iterators

    before = parts()
    with perfkit.attach(*trainee, dir=tmp_path):
        train(*trainee, DataLoader(DATA) if trains else ())
    assert parts() == before and vars(nn.Module)["_compiled_call_impl"] is None


def test_bad_arguments_are_named(trainee, tmp_path):
    model, optimizer = trainee
    for call, cause in (
        (lambda: perfkit.attach(optimizer, model), "a torch.nn.Module, not SGD"),
        (lambda: perfkit.attach(model, DataLoader(DATA)), "an optimizer, not DataLoader"),
        (lambda: perfkit.attach(model, optimizer, "runs/a"), "give settings by name"),
        (lambda: perfkit.read_report(tmp_path), "holds no perfkit run"),
        (lambda: perfkit.read_report(None), "not NoneType"),
    ):
        with pytest.raises(perfkit.PerfKitError, match=cause):
            call()
