"""Hydra's folder for the job under way, which holds that job's overrides."""

from __future__ import annotations

import sys


def job_folder() -> str | None:
    config = getattr(sys.modules.get("hydra.core.hydra_config"), "HydraConfig", None)
    if config is None or not config.initialized():
        return None
    folder = getattr(config.get().runtime, "output_dir", None)
    return None if folder is None else str(folder)
