"""One module for each way of training. tests/conformance/scenario.py says what it must offer."""

import pkgutil
from importlib import import_module

NAMES = [module.name for module in pkgutil.iter_modules(__path__)]


def load(name):
    return import_module(f"{__name__}.{name}")
