"""Publishing to Accelerate's trackers."""

from __future__ import annotations

from typing import Any

from perfkit.recording.part import Host, Part


def publishing_parts(host: Host, accelerator: Any) -> list[Part]:
    return []
