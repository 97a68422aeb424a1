"""Uses the Offloader, the probes and the example on the simulated device; prints what it saw.

Time is injected, and passes only while the host waits, unless the argument is `real-clock`.
"""

import contextlib
import gc
import json
import sys

import torch

from examples import offload_forward
from perfkit.transfer.bandwidth import measure_bandwidth
from perfkit.transfer.offloader import Offloader
from tests.rigs import sim_npu

sim = sim_npu.install()


def reset(**controls):
    sim.reset()
    vars(sim).update(controls)
    if "real-clock" not in sys.argv:
        now_s = [0.0]
        sim.clock = lambda: now_s[0]
        sim.sleep = lambda seconds: now_s.__setitem__(0, now_s[0] + seconds + 1e-12)


def offload():
    source = torch.ones(250_000, device="npu")
    reset(link_bytes_per_s=1e6)
    start_s = sim.clock()
    sim.kernel(0.5)
    host, task = Offloader("npu").offload(source)
    task.wait()
    source.add_(1)
    seen = {"completed_early": task.is_completed(), "syncs": len(sim.syncs)}
    seen["compute_ends_s"] = sim.stream.ends_at() - start_s
    task.synchronize()
    return {
        **seen,
        "host_waited_s": sim.clock() - start_s,
        "completed": task.is_completed(),
        "pinned": host.is_pinned(),
        "values": host.unique().tolist(),
    }


def probes():
    reset(link_bytes_per_s=2e8, copy_bytes_per_s=1e9)
    before_bytes = sim.allocated_bytes
    result = measure_bandwidth(["h2d", "d2h", "d2d"], sizes=["1MiB", "4MiB"], repeats=5)
    return {**result, "kept_bytes": sim.allocated_bytes - before_bytes}


def nearly_full():
    reset(link_bytes_per_s=1e10)
    torch.npu.mem_get_info = lambda device: (30 << 20, 32 << 30)
    return measure_bandwidth("h2d")


def example(budget, link_bytes_per_s):
    reset(link_bytes_per_s=link_bytes_per_s, op_s=0.01)
    stream_weights = offload_forward.stream_weights

    def stream_and_watch(*args):
        stream_weights(*args)
        torch.npu.reset_peak_memory_stats()

    offload_forward.stream_weights = stream_and_watch
    gc.collect()  # Or the last example's model would be freed in the middle of this one.
    before_bytes = sim.allocated_bytes
    with contextlib.redirect_stdout(sys.stderr):
        plan, same_output, stall_s = offload_forward.main(budget, "npu", width=128, batch_size=1)
    offload_forward.stream_weights = stream_weights
    peak_bytes = sim.peak_bytes - before_bytes
    return {"plan": plan, "same_output": same_output, "stall_s": stall_s, "peak_bytes": peak_bytes}


if __name__ == "__main__":
    seen = {
        "offload": offload(),
        "probes": probes(),
        "examples": {
            "one block fits": example("0.6MiB", 2e7),
            "slow link": example("2.1MiB", 8e6),
            "fast link": example("1.6MiB", 1e8),
        },
        "nearly_full": nearly_full(),
    }
    print(json.dumps(seen))
