from contextlib import contextmanager

import pytest
import torch

from perfkit.core.errors import PerfKitWarning
from perfkit.transfer.offloader import Offloader
from tests.rigs.race_checker import RaceChecker

# A machine with a GPU may not have it.
hypothesis = pytest.importorskip("hypothesis")
given, settings, st = hypothesis.given, hypothesis.settings, hypothesis.strategies

DTYPES = sorted(
    {d for d in vars(torch).values() if isinstance(d, torch.dtype) and ".q" not in str(d)}, key=str
)
LAYOUTS = {
    "contiguous": lambda t: t,
    "transposed": lambda t: t.permute(tuple(reversed(range(t.dim())))),
    "strided": lambda t: t[..., ::2] if t.dim() else t,
    "offset": lambda t: t[1:] if t.dim() else t,
    "expanded": lambda t: t.expand(2, *t.shape),
}
shapes = st.lists(st.integers(0, 4), max_size=3)
on_each_device = pytest.mark.parametrize(
    "kind", ["cpu", "checked", pytest.param("cuda", marks=pytest.mark.gpu)]
)
properties = settings(deadline=None, derandomize=True, database=None, max_examples=100)


@contextmanager
def offloader_on(kind):
    if kind != "checked":
        yield Offloader(kind)
        return
    with RaceChecker() as checker:
        yield Offloader(checker.device)
    assert checker.races == []


def filled(shape, dtype, device="cpu", first=0, pin=False):
    tensor = torch.empty(shape, dtype=dtype, device=device, pin_memory=pin)
    raw = tensor.view(-1).view(torch.uint8)
    raw.copy_((torch.arange(raw.numel()) + first) % (2 if dtype == torch.bool else 251))
    return tensor


def elements(tensor):
    """Each element's bytes, since NaNs and the storage-only dtypes cannot be compared."""
    if tensor.is_complex() and tensor.element_size() == 16:
        pairs = elements(torch.view_as_real(tensor))
        return list(zip(pairs[::2], pairs[1::2], strict=True))
    integers = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    return tensor.view(integers[tensor.element_size()]).reshape(-1).tolist()


@on_each_device
@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_every_dtype_in_every_layout(kind):
    for dtype in DTYPES:
        for layout in LAYOUTS:
            check_round_trip(kind, (3, 4), dtype, layout)


@on_each_device
@properties
@given(shape=shapes, dtype=st.sampled_from(DTYPES), layout=st.sampled_from(list(LAYOUTS)))
def test_round_trip(kind, shape, dtype, layout):
    check_round_trip(kind, shape, dtype, layout)


def check_round_trip(kind, shape, dtype, layout):
    with offloader_on(kind) as offloader:
        source = LAYOUTS[layout](filled(shape, dtype, offloader.device))
        host, out_task = offloader.offload(source)
        back, in_task = offloader.reload(LAYOUTS[layout](host))
        in_task.wait()
        out_task.synchronize()
        assert (host.device.type, host.shape, host.dtype) == ("cpu", source.shape, dtype)
        assert (back.device, back.dtype) == (offloader.device, dtype)
        assert elements(host) == elements(source)
        assert elements(back) == elements(LAYOUTS[layout](source))
        assert not source.numel() or host.data_ptr() != source.data_ptr()


@on_each_device
@properties
@given(data=st.data(), dtype=st.sampled_from(DTYPES), pin=st.booleans())
def test_offload_into_writes_its_range_or_nothing(kind, data, dtype, pin):
    src_layout = LAYOUTS[data.draw(st.sampled_from(list(LAYOUTS)))]
    dst_layout = LAYOUTS[data.draw(st.sampled_from([n for n in LAYOUTS if n != "expanded"]))]
    with offloader_on(kind) as offloader:
        src = src_layout(filled(data.draw(shapes), dtype, offloader.device))
        dst = dst_layout(filled((4, 6), dtype, first=101, pin=pin and kind != "cpu"))
        dst_at = data.draw(st.integers(-1, dst.numel() + 1))
        src_at = data.draw(st.integers(-1, src.numel() + 1))
        count = data.draw(st.none() | st.integers(-1, src.numel() + 1))
        n = src.numel() - src_at if count is None else count
        expected = elements(dst)
        if min(dst_at, src_at, n) < 0 or src_at + n > src.numel() or dst_at + n > dst.numel():
            with pytest.raises(ValueError, match=r"negative|out of bounds"):
                offloader.offload_into(dst, src, dst_at, src_at, count)
        else:
            offloader.offload_into(dst, src, dst_at, src_at, count).synchronize()
            expected[dst_at : dst_at + n] = elements(src)[src_at : src_at + n]
        assert elements(dst) == expected


@pytest.mark.parametrize("kind", ["checked", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_bad_arguments_are_named_and_nothing_is_written(kind):
    with offloader_on(kind) as offloader:
        there, here = filled((4,), torch.float32, offloader.device), torch.zeros(4)
        for message, call in {
            "tensor must be on": lambda: offloader.offload(here),
            "host_tensor must be on 'cpu'": lambda: offloader.reload(there),
            "dst must be on 'cpu'": lambda: offloader.offload_into(there, there),
            "src must be on": lambda: offloader.offload_into(here, torch.ones(4)),
            "dst is torch.int32": lambda: offloader.offload_into(here.view(torch.int32), there),
            "count must be an integer": lambda: offloader.offload_into(here, there, count=1.5),
            "share memory": lambda: offloader.offload_into(here[:1].expand(4), there),
            "must be a tensor, not list": lambda: offloader.offload([1.0]),
        }.items():
            with pytest.raises(ValueError, match=message):
                call()
        assert here.tolist() == [0.0] * 4


def test_sparse_tensors_are_refused():
    with pytest.raises(ValueError, match="sparse"):
        Offloader("cpu").offload(torch.eye(2).to_sparse())


def test_cpu_copies_are_plain_detached_and_keep_their_layout():
    weight = torch.nn.Parameter(torch.ones(2, 3, 4, 5).to(memory_format=torch.channels_last))
    host, task = Offloader("cpu").offload(weight)
    assert task.is_completed()
    task.wait()
    weight.data.zero_()
    assert host.eq(1).all() and not host.requires_grad and host.stride() == weight.stride()


def test_a_range_may_move_within_one_cpu_buffer():
    buffer = torch.arange(5)
    Offloader("cpu").offload_into(buffer, buffer, dst_offset=1, count=4)
    assert buffer.tolist() == [0, 0, 1, 2, 3]


def test_a_device_without_streams_says_that_it_is_synchronous():
    with pytest.warns(PerfKitWarning, match="synchronous"):
        assert not Offloader("mps").is_asynchronous


@pytest.mark.gpu
def test_cuda_copies_are_asynchronous_and_ordered():
    offloader = Offloader("cuda")
    source = torch.zeros(1 << 24, device="cuda")
    offloader.offload(source)[1].synchronize()  # Pinning new memory may wait for the device.
    source.add_(0)  # So may loading a kernel.
    torch.cuda._sleep(2_000_000_000)
    source.add_(1)
    host, out_task = offloader.offload(source)
    assert host.is_pinned() and not out_task.is_completed()
    out_task.wait()
    assert not out_task.is_completed()
    source.add_(1)
    back, in_task = offloader.reload(host)
    del source
    torch.full((1 << 24,), 7.0, device="cuda")
    in_task.wait()
    assert back.eq(1).all()
    assert out_task.is_completed() and host.eq(1).all()
