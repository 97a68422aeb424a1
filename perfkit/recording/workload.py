"""How much work each batch is: its tokens, its padding and its size. For the training thread."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from perfkit.devices import Device
from perfkit.devices.tf32 import allows_tf32
from perfkit.recording.batches import Shape, tensors_in
from perfkit.recording.ledger import Position
from perfkit.recording.meter import Meter
from perfkit.recording.model_traits import ModelTraits
from perfkit.recording.sequences import Sequences, find_sequences, has_other_inputs
from perfkit.runs.inspection_line import InspectionLine
from perfkit.runs.workload_line import FACTS, Size

# As many as the steps that wait for a disk that blocks. Later batches go undescribed.
_MOST_WAITING = 30_000
_MOST_SHAPES = 64


@dataclass(slots=True)
class Described:
    """One batch. It holds numbers only."""

    position: Position
    facts: dict[str, int]
    #: How many of its counts the device has yet to deliver.
    unread: int = 0


class Workload:
    def __init__(self, device: Device, meter: Meter, position: Callable[[], Position]) -> None:
        self._device, self._meter, self._position = device, meter, position
        self.traits = ModelTraits()
        #: A batch whose first array has this shape is the usual one, and is not to be described.
        self.usual_shape: Shape | None = None
        self.first_shape: Shape | None = None
        #: Of the latest batches that were described: the step, the number in it, and the shape.
        self.shapes: deque[tuple[int, int, Shape]] = deque(maxlen=_MOST_SHAPES)
        self._guesses = True
        # These are for the background.
        self.described: deque[Described] = deque()
        self.usual: Size | None = None
        self.inspected_step: int | None = None
        self.inspection: InspectionLine | None = None
        self.is_tf32 = False

    def inspecting(self, step: int) -> None:
        """On the training thread, as `step` begins: its first micro-batch may be inspected."""
        self.inspected_step, self.usual_shape = step, None
        self.is_tf32 = allows_tf32(self._device, in_convolutions=self.traits.is_convolutional)

    def inspected(self, line: InspectionLine) -> None:
        """From any thread, with the result."""
        self.inspection = line

    def describe(self, batch: Any, shape: Shape) -> None:
        """`shape` is that of the batch's first array."""
        if len(self.described) >= _MOST_WAITING:
            return
        this = Described(self._position(), dict.fromkeys(FACTS, 0))
        self.shapes.append((this.position[0].step, this.position[0].batches, shape))
        facts, tensors = this.facts, tensors_in(batch)
        found = find_sequences(batch, has_decoder=self.traits.has_decoder, guesses=self._guesses)
        is_mixed = bool(found) and has_other_inputs(tensors, found)
        if is_mixed or all(each.kind == "guess" for each in found):
            rows = shape[0] if shape else 0
            facts["size"] = size = sum(tensor.numel() for tensor in tensors) or rows
            facts["squares"] = size * size // max(rows, 1)
        else:
            facts["size"], facts["squares"] = _size_of(found)
        facts["described"] = 1
        is_generated = any(each.is_completion for each in found)
        facts["unpriced"] = int(is_mixed or is_generated or self.traits.may_skip_padding)
        for sequences in found:
            self._count(this, sequences)
        if not found and self.first_shape is None:
            self.first_shape = shape
            self.usual = Size(size=facts["size"], squares=facts["squares"])
        if this.position[0].step != self.inspected_step:
            self.usual_shape = self.first_shape
        self.described.append(this)

    def _count(self, batch: Described, sequences: Sequences) -> None:
        source = sequences.source
        if sequences.kind in ("whole", "unknown"):
            self._add(batch, sequences, None)
        elif type(source) is list:
            self._add(
                batch, sequences, source if all(type(each) is int for each in source) else None
            )
        elif source.is_cpu:
            self._add(batch, sequences, sequences.count_by_row().tolist())
        elif self._meter.can_fetch_from(source.device):
            # The user's tensors must not wait with it.
            bare = sequences._replace(source=None, labels=None)
            self._meter.fetch(sequences.count_by_row(), partial(self._deliver, batch, bare))
            batch.unread += 1
        else:
            self._add(batch, sequences, None)

    def _deliver(self, batch: Described, sequences: Sequences, counts: list[int]) -> None:
        self._add(batch, sequences, counts)
        batch.unread -= 1

    def _add(self, batch: Described, sequences: Sequences, counts: list[int] | None) -> None:
        rows, length, kind, _, is_completion, _ = sequences
        facts, positions = batch.facts, rows * length
        if kind == "guess" and not (counts and all(counts)):
            self._guesses = False
            return
        facts["sequences"] += 0 if is_completion else rows
        facts["positions"] += positions
        if kind in ("whole", "flat"):
            facts["tokens"] += positions
            if counts:
                facts["masked"] += positions
                facts["more_samples"] += counts[0] - 1
        elif counts and min(counts) >= 0 and 1 <= (longest := int(max(counts))) <= length:
            facts["tokens"] += (tokens := int(sum(counts)))
            facts["masked"] += positions
            facts["padding"] += positions - tokens
            facts["beyond_longest"] += rows * (length - longest)


def _size_of(found: list[Sequences]) -> tuple[int, int]:
    size = squares = before = 0
    for rows, length, _, _, is_completion, _ in found:
        size += rows * length
        squares += rows * length * (length + 2 * before * is_completion)
        before = length
    return size, squares
