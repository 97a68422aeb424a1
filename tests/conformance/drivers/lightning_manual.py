"""Manual optimisation, in Lightning's other namespace."""

from tests.conformance.drivers import lightning_automatic

PLANTS = lightning_automatic.PLANTS


def train(scenario):
    return lightning_automatic.train(scenario, "pytorch_lightning", manual=True)
