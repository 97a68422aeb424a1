import os

import pytest

# Set here so that every child process inherits them.
os.environ.update(
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    GLOO_SOCKET_IFNAME="lo",
    AWS_EC2_METADATA_DISABLED="true",
    OMP_NUM_THREADS="1",
    PERFKIT_STRICT="1",
)
os.environ.pop("PERFKIT", None)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _restore_environment():
    """The frameworks keep choices such as the compile back end in environment variables."""
    before = dict(os.environ)
    yield
    for name in os.environ.keys() - before.keys():
        del os.environ[name]
    os.environ.update(before)
