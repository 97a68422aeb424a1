"""The report's rows on what lies outside the steady steps."""

from __future__ import annotations

from typing_extensions import TypedDict


class WarmUpRow(TypedDict):
    phase: str
    where: str | None
    seconds: float
    stage: str | None


class Goodput(TypedDict):
    share: float
    #: From the first launch to the last moment on record.
    total_s: float
    kept_s: float
    #: By kind of loss. With `kept_s`, these add up to `total_s`.
    lost_s: dict[str, float]
    #: None where a loop of the user's does not show the step that it went on from.
    repeated_steps: int | None
    attempts: list[int]
