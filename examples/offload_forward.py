"""Run a model's forward with only part of its weights on the device.

    python examples/offload_forward.py --budget 160MiB

It times the blocks and the link, makes a plan, and compares the planned pass with the plain one.
For a model of your own, get the plan from a run (`perfkit.plan_offload("runs/a", "20GiB")`) and
pass it to `stream_weights`.
"""

import argparse
import statistics
import time

import torch
from torch import nn

from perfkit import Offloader, measure_bandwidth, plan_offload


def stream_weights(model, plan, offloader):
    """Move the plan's streamed weights to the host, and bring each back just for its forward.

    This is for inference: backward would need the weights again. It assumes that none is tied.
    """
    streamed = [entry for entry in plan["modules"] if entry["placement"] == "streamed"]
    on_host, arriving = {}, {}

    def drop(module, *_):
        for weight in module.parameters():
            weight.data = weight.new_empty(0)

    def start_copies(name):
        for entry in streamed:
            if entry["load_before"] == name:
                for weight in model.get_submodule(entry["name"]).parameters():
                    arriving[weight] = offloader.reload(on_host[weight])

    def receive(module, _):
        for weight in module.parameters():
            weight.data, task = arriving.pop(weight)
            task.wait()

    for name in {entry["load_before"] for entry in streamed}:
        model.get_submodule(name).register_forward_pre_hook(lambda *_, n=name: start_copies(n))
    for entry in streamed:
        module = model.get_submodule(entry["name"])
        for weight in module.parameters():
            on_host[weight], _ = offloader.offload(weight)
        drop(module)
        module.register_forward_pre_hook(receive)
        module.register_forward_hook(drop)


def median_s(module, batch):
    """The time of a forward pass, between events where the device has them."""

    def once():
        if batch.device.type == "cpu":
            start_s = time.perf_counter()
            module(batch)
            return time.perf_counter() - start_s
        events = torch.get_device_module(batch.device)
        start, end = events.Event(enable_timing=True), events.Event(enable_timing=True)
        start.record()
        module(batch)
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3

    once()
    return statistics.median(once() for _ in range(5))


@torch.no_grad()
def main(budget="160MiB", device=None, width=1024, batch_size=256):
    offloader = Offloader(device)
    blocks = [
        nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        for _ in range(8)
    ]
    model = nn.Sequential(*blocks).to(offloader.device)
    batch = torch.randn(batch_size, width).to(offloader.device)
    expected, plain_s = model(batch), median_s(model, batch)

    block_bytes = sum(weight.nbytes for weight in blocks[0].parameters())
    costs = [(name, block_bytes, median_s(block, batch)) for name, block in model.named_children()]
    kind = "host_copy" if offloader.device.type == "cpu" else "h2d"
    link = measure_bandwidth(kind, device=offloader.device, sizes=block_bytes)["probes"][0]
    plan = plan_offload(costs, budget, link["gb_per_s"])

    stream_weights(model, plan, offloader)
    same_output = torch.equal(model(batch), expected)
    stall_s = median_s(model, batch) - plain_s

    streamed = [entry["name"] for entry in plan["modules"] if entry["placement"] == "streamed"]
    print(f"Device: {offloader.device}, {kind} at {link['gb_per_s']:.3g} GB/s")
    print(f"Streamed blocks: {', '.join(streamed) or 'none'}")
    print(f"Weights: {plan['peak_bytes'] / 2**20:.0f} of {plan['model_bytes'] / 2**20:.0f} MiB")
    print(f"Same output as the plain model: {same_output}")
    print(f"Plain pass: {plain_s * 1e3:.2f} ms")
    print(f"Stall: {plan['stall_s'] * 1e3:.2f} ms predicted, {stall_s * 1e3:.2f} ms measured")
    if not offloader.is_asynchronous:
        print("Copies cannot overlap compute on this device, so the prediction does not hold here.")
    return plan, same_output, stall_s


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--budget", default="160MiB", help="device memory for 256 MiB of weights")
    parser.add_argument("--device", help="by default the accelerator, or the CPU")
    parser.add_argument("--batch-size", type=int, default=256)
    try:
        main(**vars(parser.parse_args()))
    except ValueError as error:
        parser.error(str(error))
