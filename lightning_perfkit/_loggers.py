"""Publishing to a Trainer's loggers."""

from __future__ import annotations

from typing import Any

from perfkit.recording.part import Host, Part


def publishing_parts(host: Host, trainer: Any) -> list[Part]:
    return []
