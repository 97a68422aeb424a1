"""Every use of the Offloader is free of races, and none is once a wait is taken out."""

import ast
import inspect
import types
import weakref

import pytest
import torch

from perfkit.devices import copies
from perfkit.transfer import offloader as offloader_module
from perfkit.transfer.offloader import Offloader
from tests.rigs.race_checker import RaceChecker


def produced(checker, value=1.0, dtype=torch.float32):
    return torch.empty(8, dtype=dtype, device=checker.device).fill_(value)


def pinned(value=0.0):
    return torch.empty(8, pin_memory=True).fill_(value)


def source_changed_after_wait(checker, offloader):
    source = produced(checker)
    host, task = offloader.offload(source)
    task.wait()
    source.add_(1)
    assert checker.host_waits == 0
    task.synchronize()
    assert host.tolist() == [1.0] * 8


def reload_straight_after_offload(checker, offloader):
    host, _ = offloader.offload(produced(checker))
    back, task = type(offloader)(checker.device).reload(host)
    task.wait()
    assert back.tolist() == [1.0] * 8
    assert checker.host_waits == 0


def offload_straight_after_reload(checker, offloader):
    back, _ = offloader.reload(pinned(2.0))
    host, task = offloader.offload(back)
    task.synchronize()
    assert host.tolist() == [2.0] * 8


def buffer_refilled_during_its_reload(checker, offloader):
    buffer = pinned()
    offloader.reload(buffer)
    offloader.offload_into(buffer, produced(checker), dst_offset=2, count=3)
    assert checker.host_waits == 0


def everything_dropped_at_once(checker, offloader):
    offloader.offload(produced(checker))
    offloader.reload(pinned())
    offloader.reload(torch.ones(8))
    offloader.offload(produced(checker)[::2])
    assert checker.host_waits == 0


def used_on_another_stream(checker, offloader):
    back, task = offloader.reload(pinned())
    weight = torch.nn.Parameter(back, requires_grad=False)
    del back
    task.synchronize()
    with checker.stream(checker.Stream()):
        task.wait()
        weight.add_(1)


def slice_of_a_pending_offload_reloaded(checker, offloader):
    host, _ = offloader.offload(produced(checker))
    offloader.reload(host[::2])


def strided_buffer_filled_during_its_reload(checker, offloader):
    buffer = pinned()
    offloader.reload(buffer)
    offloader.offload_into(buffer[::2], produced(checker), count=4)


def pageable_buffer_filled(checker, offloader):
    buffer = torch.zeros(8)
    offloader.offload_into(buffer, produced(checker)).synchronize()
    assert buffer.tolist() == [1.0] * 8


def lazy_conjugates(checker, offloader):
    host, _ = offloader.offload(produced(checker, 1j, torch.complex64).conj())
    assert checker.host_waits == 0
    back, task = offloader.reload(host.conj())
    task.wait()
    assert back.tolist() == [1j] * 8


USES = [
    source_changed_after_wait,
    reload_straight_after_offload,
    offload_straight_after_reload,
    buffer_refilled_during_its_reload,
    everything_dropped_at_once,
    used_on_another_stream,
    slice_of_a_pending_offload_reloaded,
    strided_buffer_filled_during_its_reload,
    pageable_buffer_filled,
    lazy_conjugates,
]


def races_in(use, offloader_class=Offloader):
    with RaceChecker() as checker:
        use(checker, offloader_class(checker.device))
    return list(checker.races)


@pytest.mark.parametrize("use", USES)
def test_no_race(use):
    assert races_in(use) == []


def safeguards(module):
    """Each statement of `module` that waits, or that keeps a buffer from being reused."""
    calls = (".wait_stream(", ".wait_event(", ".wait(", ".synchronize(", ".settle(")
    holds = (".record_stream(", ".copies.append(", ".destination = dst")
    return [
        pytest.param(module, node.lineno, id=ast.unparse(node))
        for node in ast.walk(ast.parse(inspect.getsource(module)))
        if isinstance(node, ast.Expr | ast.Assign)
        and any(word in ast.unparse(node) for word in calls + holds)
    ]


def without_line(module, line):
    class Remove(ast.NodeTransformer):
        def visit_Expr(self, node):
            return ast.copy_location(ast.Pass(), node) if node.lineno == line else node

        visit_Assign = visit_Expr

    mutant = types.ModuleType(module.__name__)
    tree = Remove().visit(ast.parse(inspect.getsource(module)))
    exec(compile(tree, module.__file__, "exec"), vars(mutant))
    return mutant


@pytest.mark.parametrize(("module", "line"), safeguards(copies) + safeguards(offloader_module))
def test_each_wait_is_needed(module, line, monkeypatch):
    mutant = without_line(module, line)
    if module is copies:
        monkeypatch.setattr(offloader_module, "link_to", mutant.link_to)
    offloader_class = getattr(mutant, "Offloader", Offloader)
    assert any(races_in(use, offloader_class) for use in USES)


def test_is_completed_is_a_query():
    with RaceChecker() as checker:
        _, task = Offloader(checker.device).offload(produced(checker))
        assert not task.is_completed()
        checker.drain()
        assert task.is_completed()
        assert checker.host_waits == 0


def test_tasks_that_are_kept_keep_no_memory():
    with RaceChecker() as checker:
        offloader = Offloader(checker.device)
        source = produced(checker)
        host, out_task = offloader.offload(source)
        back, in_task = offloader.reload(host)
        alive = [weakref.ref(tensor.untyped_storage()) for tensor in (source, back, host)]
        in_task.wait()
        del source, back, host
        assert [storage() is not None for storage in alive] == [False, False, True]
        checker.drain()
        assert out_task.is_completed()
        assert alive[2]() is None
    assert checker.races == []
