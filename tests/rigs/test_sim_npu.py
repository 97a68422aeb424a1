"""The simulated device behaves as its manual says, since other tests rest on that."""

import copy
import math
import pickle
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

from tests.rigs.sim_checks import Checks

checks = Checks(__file__)
on_two_ranks = Checks(__file__, ranks=2)


def stop_the_clock(sim):
    """From here on, time passes only while the host waits."""
    now_s = [0.0]
    sim.clock = lambda: now_s[0]
    sim.sleep = lambda seconds: now_s.append(now_s.pop() + seconds)


def recorded(stream=None):
    event = torch.npu.Event(enable_timing=True)
    event.record(stream)
    return event


def new_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.LayerNorm(8), nn.Linear(8, 1))


def samples():
    return torch.randn(16, 4, generator=torch.Generator().manual_seed(1))


def train(model, optimizer, batches, backward=torch.Tensor.backward):
    losses = []
    for batch in batches:
        loss = nn.functional.mse_loss(model(batch), batch[:, :1])
        optimizer.zero_grad()
        backward(loss)
        optimizer.step()
        losses.append(loss.detach())
    return losses


@checks.add
def the_stream_runs_ahead_of_the_host(sim):
    stop_the_clock(sim)
    start = recorded()
    sim.kernel(2)
    end = recorded()
    assert (sim.clock(), start.query(), end.query()) == (0, True, False)
    with pytest.raises(RuntimeError, match="completed"):
        start.elapsed_time(end)
    end.synchronize()
    assert sim.clock() == pytest.approx(2)
    sim.sleep(1)
    assert start.elapsed_time(end) == pytest.approx(2000)
    assert end.elapsed_time(recorded()) == pytest.approx(1000)
    assert (sim.calls["record"], sim.calls["query"], len(sim.syncs)) == (3, 2, 1)


@checks.add
def an_event_never_recorded_is_complete_but_has_no_time(sim):
    event = torch.npu.Event(enable_timing=True)
    assert event.query()
    with pytest.raises(RuntimeError, match="recorded"):
        event.elapsed_time(recorded())


@checks.add
def a_sync_really_waits_and_names_its_caller(sim):
    tensor, start_s = torch.ones(1, device="npu"), time.perf_counter()
    sim.kernel(0.05)
    assert tensor.item() == 1
    assert time.perf_counter() - start_s >= 0.05
    assert [files[-1] for files in sim.syncs] == [__file__]


@checks.add
def only_calls_that_need_values_wait(sim):
    stop_the_clock(sim)
    host, tensor = torch.ones(4), torch.ones(4, device="npu")
    waiting = (tensor.cpu, tensor.tolist, tensor.nonzero, host.npu, torch.npu.synchronize)
    for count, call in enumerate(waiting, 1):
        sim.kernel(1)
        call()
        assert (sim.clock(), len(sim.syncs)) == (pytest.approx(count), count), call
    sim.kernel(1)
    sim.collective(1)
    (host.to("npu", non_blocking=True) + tensor).to("cpu", non_blocking=True)
    assert (sim.clock(), len(sim.syncs)) == (pytest.approx(5), 5)
    assert not torch.npu.current_stream().query()


@checks.add
def ops_and_copies_take_their_time(sim):
    stop_the_clock(sim)
    sim.op_s, sim.link_bytes_per_s, sim.copy_bytes_per_s = 0.5, 100, 400
    events = [recorded()]
    tensor = torch.ones(100).to("npu", non_blocking=True)
    for work in (lambda: None, tensor.clone, tensor.relu, lambda: tensor.view(10, 10)[0]):
        work()
        events.append(recorded())
    torch.npu.synchronize()
    assert list(map(torch.npu.Event.elapsed_time, events, events[1:])) == [4000, 1000, 500, 0]


@checks.add
def streams_are_independent_until_one_waits(sim):
    stop_the_clock(sim)
    main, side, third = torch.npu.current_stream(), torch.npu.Stream(), torch.npu.Stream()
    with torch.npu.stream(side):
        sim.kernel(3)
        seen = []
        other = threading.Thread(target=lambda: seen.append(torch.npu.current_stream()))
        other.start()
        other.join()
    assert seen == [main] and main.query() and not side.query()
    recorded(side).wait()
    sim.kernel(1)
    third.wait_stream(main)
    third.synchronize()
    assert sim.clock() == pytest.approx(4)


@checks.add
def faults_can_be_planted(sim):
    stop_the_clock(sim)
    sim.kernel(math.inf)
    event = recorded()
    sim.sleep(1e9)
    assert not event.query()
    sim.capturing = True
    assert torch.npu.is_current_stream_capturing()
    for call in (event.query, event.record):
        with pytest.raises(RuntimeError, match="capturing"):
            call()
    sim.capturing = False
    sim.fail()
    for call in (event.query, event.synchronize):
        with pytest.raises(RuntimeError, match="failed"):
            call()


@checks.add
def tensors_alias_copy_and_free_as_usual(sim):
    before_bytes = torch.npu.memory_allocated()
    tensor = torch.zeros(2, 2, device="npu")
    tensor.t()[0].add_(1)
    assert torch.npu.memory_allocated() == before_bytes + 16
    clones = copy.deepcopy(tensor), pickle.loads(pickle.dumps(tensor))
    tensor.zero_()
    assert [(each.device.type, each.tolist()) for each in clones] == [("npu", [[1, 0], [1, 0]])] * 2
    with pytest.raises(RuntimeError, match="same device"):
        tensor + torch.ones(2)
    del tensor, clones
    assert torch.npu.memory_allocated() == before_bytes


@checks.add
def pinning_is_a_label_that_views_keep(sim):
    plain = torch.ones(4)
    assert plain.pin_memory()[1:].is_pinned() and not plain.is_pinned()
    assert torch.empty(4, pin_memory=True).is_pinned()
    assert next(iter(DataLoader(plain, pin_memory=True))).is_pinned()
    with torch.device("meta"):
        assert torch.empty(4).is_meta


@checks.add
def backward_can_run_on_a_second_thread_with_the_callers_stream(sim):
    seen, side = [], torch.npu.Stream()
    weight = torch.ones(2, device="npu", requires_grad=True)
    weight.register_post_accumulate_grad_hook(
        lambda _: seen.append((threading.current_thread(), torch.npu.current_stream()))
    )
    for sim.backward_on_thread in (False, True):
        with torch.npu.stream(side):
            weight.sum().backward()
    assert [thread is threading.main_thread() for thread, _ in seen] == [True, False]
    assert [stream for _, stream in seen] == [side, side]
    assert weight.grad.tolist() == [2, 2]


@checks.add
def accelerate_trains_as_on_the_cpu_without_a_sync(sim):
    from accelerate import Accelerator
    from accelerate.utils import DataLoaderConfiguration

    for optimizer_class in (torch.optim.SGD, torch.optim.AdamW):
        model = new_model()
        expected = train(model, optimizer_class(model.parameters(), lr=0.1), samples().split(4))
        accelerator = Accelerator(dataloader_config=DataLoaderConfiguration(non_blocking=True))
        model = new_model()
        model, optimizer, loader = accelerator.prepare(
            model, optimizer_class(model.parameters(), lr=0.1), DataLoader(samples(), batch_size=4)
        )
        sim.syncs.clear()
        losses = train(model, optimizer, loader, accelerator.backward)
        assert not sim.syncs and losses[0].device.type == "npu"
        torch.testing.assert_close(torch.stack(losses).cpu(), torch.stack(expected))

    saved = model[0].weight.tolist()
    accelerator.save_state("state")
    train(model, optimizer, loader, accelerator.backward)
    assert model[0].weight.tolist() != saved
    accelerator.load_state("state")
    assert model[0].weight.tolist() == saved


@on_two_ranks.add
def ddp_gives_the_weights_of_one_process_with_both_batches(sim):
    from accelerate import Accelerator

    alone, model, accelerator = new_model(), new_model(), Accelerator()
    train(alone, torch.optim.SGD(alone.parameters(), lr=0.1), samples().split(8))
    prepared = accelerator.prepare(
        model, torch.optim.SGD(model.parameters(), lr=0.1), DataLoader(samples(), batch_size=4)
    )
    train(*prepared, accelerator.backward)
    assert dist.get_backend() == "hccl"
    torch.testing.assert_close(model[0].weight.cpu(), alone[0].weight)
    assert accelerator.gather(torch.tensor([dist.get_rank()], device="npu")).tolist() == [0, 1]


@on_two_ranks.add
def a_straggler_delays_its_peers_stream_after_the_last_gradient_and_not_its_host(sim):
    stop_the_clock(sim)
    model, ready = nn.parallel.DistributedDataParallel(nn.Linear(4, 1, bias=False).npu()), []
    model.module.weight.register_post_accumulate_grad_hook(lambda _: ready.append(recorded()))
    sim.backward_on_thread, sim.collective_bytes_per_s = True, 16
    issued = dist.group.WORLD._get_sequence_number_for_group()
    sim.kernel(3 * dist.get_rank())
    model(torch.ones(1, 4, device="npu")).sum().backward()
    end = recorded()
    assert sim.clock() == 0
    assert dist.group.WORLD._get_sequence_number_for_group() == issued + 1
    end.synchronize()
    assert ready[0].elapsed_time(end) == [4000, 1000][dist.get_rank()]


test_on_one_device = checks.as_test()
test_on_two_ranks = on_two_ranks.as_test()

if __name__ == "__main__":
    checks.main()
    on_two_ranks.main()
