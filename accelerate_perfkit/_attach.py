"""`attach`, the one line that an Accelerate script needs."""

from __future__ import annotations

from typing import Any

from accelerate import Accelerator

from accelerate_perfkit._hooks import AcceleratorAttachment
from perfkit.attachment import Attachment
from perfkit.errors import PerfKitError
from perfkit.settings import resolve
from perfkit.settings.sources import Config


def attach(accelerator: Accelerator, config: Config = None, **settings: Any) -> Attachment:
    """Record the training that runs through `accelerator`. Call it before or after `prepare`.

    `settings` win over `config`, a YAML file's path or a mapping. The run starts at the first
    fetch, and ends at `end_training`, at exit, or at `finish()` on the result, which is a context
    manager too. Attaching twice records one run.
    """
    if not isinstance(accelerator, Accelerator):
        raise PerfKitError(f"attach takes an Accelerator, not {type(accelerator).__name__}")
    return AcceleratorAttachment.of(accelerator, resolve(config, **settings))
