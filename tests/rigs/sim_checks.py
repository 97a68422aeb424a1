"""Many checks on the simulated device for the price of one child process. In a test file:

    checks = Checks(__file__)

    @checks.add
    def item_is_a_sync(sim): ...              # runs in the child, on a freshly reset device

    test_on_the_device = checks.as_test()     # one pytest case a check

    if __name__ == "__main__":
        checks.main()

With `Checks(__file__, ranks=2)` every check runs on two ranks, in torchrun's environment.
"""

import json
import os
import sys
import tempfile
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.rigs.noise import current_test
from tests.rigs.processes import free_port, run_python


class Checks:
    def __init__(self, file, ranks=1, timeout_s=180):
        self.file, self.ranks, self.timeout_s = file, ranks, timeout_s
        self.functions = {}
        self._failures = None

    def add(self, function):
        self.functions[function.__name__] = function
        return function

    def as_test(self):
        @pytest.mark.parametrize("name", list(self.functions))
        def test(name):
            self._failures = self._failures or self._run_children()
            for failures in self._failures:
                assert failures[name] is None, failures[name]

        return test

    def _run_children(self):
        port = free_port()

        def run(rank):
            env = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": self.ranks}
            env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
            results = Path(folder, f"rank{rank}.json")
            env = env if self.ranks > 1 else None
            options = {"env": env, "cwd": folder, "timeout_s": self.timeout_s, "check": False}
            done = run_python(self.file, self.ranks, results, **options)
            if done.returncode:
                return dict.fromkeys(self.functions, done.stdout + done.stderr)
            return json.loads(results.read_text())

        with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(self.ranks) as pool:
            return list(pool.map(run, range(self.ranks)))

    def main(self):
        """Does nothing in a child that was started for the file's other set of checks."""
        if sys.argv[1] != str(self.ranks):
            return
        from tests.rigs import sim_npu

        sim, failures = sim_npu.install(self.ranks), {}
        test = current_test().partition("[")[0]
        for name, function in self.functions.items():
            # As inherited, it names whichever case happened to start this process.
            os.environ["PYTEST_CURRENT_TEST"] = f"{test}[{name}] (call)"
            sim.reset()
            sim.device_count = self.ranks
            try:
                function(sim)
                failures[name] = None
            except (Exception, pytest.fail.Exception):
                if "RANK" in os.environ:  # The ranks are out of step from here on.
                    raise
                failures[name] = traceback.format_exc()
        Path(sys.argv[2]).write_text(json.dumps(failures))
