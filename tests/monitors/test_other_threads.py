import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from perfkit.monitors.other_threads import OtherThreads


def spin(until):
    while not until:
        sum(range(100))


@pytest.mark.skipif(sys.platform != "linux", reason="needs the clocks of threads")
@pytest.mark.parametrize(("in_backward", "blamed"), [(True, set()), (False, {"helper"})])
def test_a_thread_that_works_only_during_backward_is_no_rival(in_backward, blamed):
    lines = []
    others = OtherThreads(SimpleNamespace(step=0, write=lines.append))

    def wait_for_the_helper(*_):
        done = []
        work = pool.submit(spin, done)
        for _ in range(20):
            time.sleep(0.005)
            others.look()
        done.append(True)
        work.result()

    weight = torch.ones(1, requires_grad=True)
    weight.register_hook(wait_for_the_helper)
    with ThreadPoolExecutor(1, "helper") as pool:
        weight.sum().backward() if in_backward else wait_for_the_helper()
        time.sleep(0.05)
        others.look()  # It is now waiting for more.
    others.close()
    assert {row[0] for line in lines for row in line["threads"]} & {"helper"} == blamed
