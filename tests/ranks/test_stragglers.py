import functools
import json

import pytest

from tests.ranks import stragglers
from tests.rigs.ranks import run_ranks

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    @functools.cache
    def of(world_size):
        folder = tmp_path_factory.mktemp("stragglers")
        run_ranks(world_size, stragglers.__file__, folder, folder=folder, timeout_s=800)
        return json.loads((folder / "results.json").read_text())

    return of


@pytest.mark.parametrize(
    ("world_size", "name"), [(size, name) for size in (2, 4) for name in stragglers.cases(size)]
)
def test_the_slow_rank_and_its_phase_are_named_and_its_peers_wait(results, world_size, name):
    assert results(world_size)[name]["faults"] == []


def test_the_finding_names_the_line_and_the_loggers_class(results):
    assert "scenario.py" in results(2)["accelerate-backward"]["report"]["findings"][0]["where"]
    assert "SlowLogger" in results(2)["lightning-logging"]["report"]["findings"][0]["where"]


@pytest.mark.parametrize("framework", stragglers.FRAMEWORKS)
def test_dataloader_statistics_name_the_slowest_rank(results, framework):
    statistics = results(4)[f"{framework}-data"]["report"]["dataloader"]
    assert statistics["slowest_rank"] == statistics["windows"][0]["slowest_rank"] == 3
    slow = statistics["ranks"][3]
    assert statistics["slowest_mean_ms"] == slow["mean_ms"] <= slow["max_ms"]
    assert slow["mean_ms"] > 0.8 * stragglers.DELAY_S * 1e3 > 2 * statistics["ranks"][0]["mean_ms"]
