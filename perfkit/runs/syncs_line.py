"""The record's line on the step in which syncs were looked for."""

from typing import Literal

from typing_extensions import TypedDict

from perfkit.runs.fields import Amount, Count, Flag, Text

#: The kinds of sync. The last two count only where they were seen to wait.
READ, BLOCKING_COPY, SYNCHRONIZE = "read", "blocking copy", "synchronize"
UNPINNED_COPY, OPERATOR = "unpinned copy", "operator"


class SyncRow(TypedDict):
    where: Text
    phase: Text
    kind: Text
    #: A framework's setting that causes it.
    setting: Text | None
    #: In one step.
    count: Count
    wait_s: Amount
    #: The share of a step that removing this line alone would save.
    saved_share: Amount
    #: Whether it is one of the fewest lines that must go for nearly all of the line's saving.
    is_needed: Flag


class SyncsLine(TypedDict):
    kind: Literal["syncs"]
    step: Count
    #: How many times longer than a usual one the step was.
    slowdown: Amount
    #: The share of a usual step for which the device was seen to have work.
    busy_share: Amount
    #: The costliest first.
    rows: list[SyncRow]
    #: The share of a step that removing the needed lines would save.
    saved_share: Amount
    #: The phases whose own time on the host that saving would hide behind the device's work.
    phases: list[Text]
