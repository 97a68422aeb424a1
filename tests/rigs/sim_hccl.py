"""The simulated device's collectives, carried by gloo. See sim_npu.py for the manual."""

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future

from tests.rigs.sim_device import Stream, sim
from tests.rigs.sim_ops import host_view, on_device


def _host_views(tensors):
    if not all(map(on_device, tensors)):
        raise RuntimeError("No backend type associated with device type cpu")
    return [host_view(tensor.detach()) for tensor in tensors]


class ProcessGroupHCCL(dist.ProcessGroup):
    supports_splitting = False

    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self._gloo = dist.ProcessGroupGloo(store, rank, size, timeout)
        self._stream = Stream()
        self._issued = 0

    @property
    def _device_types(self):
        return [torch.device("npu")]

    def _get_backend(self, device):
        return self

    def getBackendName(self):
        return "hccl"

    def _get_sequence_number_for_group(self):
        return self._issued

    def allreduce(self, tensors, opts=None):
        options = opts or dist.AllreduceOptions()
        if options.reduceOp == dist.ReduceOp.AVG:
            raise RuntimeError("Cannot use ReduceOp.AVG with HCCL")
        return self._run(tensors, self._gloo.allreduce, _host_views(tensors), options)

    def broadcast(self, tensors, opts):
        return self._run(tensors, self._gloo.broadcast, _host_views(tensors), opts)

    def allgather(self, outputs, inputs, opts=None):
        gathered = [_host_views(tensors) for tensors in outputs]
        return self._run(outputs[0], self._gloo.allgather, gathered, _host_views(inputs))

    def all_gather_single(self, output, tensor, opts=None):
        return self.allgather([list(output.view(self.size(), *tensor.shape))], [tensor])

    def barrier(self, opts=None):
        work = self._run([], self._gloo.barrier)
        sim.stream.synchronize()
        return work

    def _run(self, results, collective, *args):
        self._issued += 1
        collective(*args).wait()
        # The monotonic clock is one for all processes of a machine.
        starts_at = torch.tensor([sim.stream.ends_at()], dtype=torch.float64, device="cpu")
        self._gloo.allreduce(starts_at, dist.ReduceOp.MAX).wait()
        self._stream.busy_until = max(self._stream.busy_until, starts_at.item())
        size_bytes = sum(tensor.nbytes for tensor in results)
        sim.collective(size_bytes / sim.collective_bytes_per_s, self._stream)
        if torch._C._current_graph_task_id() == -1:
            self._join()
        else:
            torch.autograd.Variable._execution_engine.queue_callback(self._join)
        future = torch.futures.Future()
        future.set_result(results)
        return _create_work_from_future(future)

    def _join(self):
        sim.stream.busy_until = max(sim.stream.busy_until, self._stream.busy_until)


def register():
    dist.Backend.register_backend("hccl", ProcessGroupHCCL, devices=["npu"])
