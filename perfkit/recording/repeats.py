"""Steps that cross the same boundaries as one another. Most do, and are added up together."""

from __future__ import annotations

import struct
from functools import cached_property
from itertools import starmap

import numpy as np
from numpy.typing import NDArray

#: A step of one batch, with no pause: its samples, its batch's bytes and its times.
Repeat = tuple[int, ...]


class Pattern:
    """The labels that repeats share."""

    def __init__(self, labels: list[int]) -> None:
        self._labels = labels
        self._distinct = sorted(set(labels))
        self._width = len(labels) + 3
        self._pack = struct.Struct(f"{self._width}q").pack
        #: Keeps the place of a step that is no repeat.
        self.blank: Repeat = (0,) * self._width

    @cached_property
    def _weights(self) -> NDArray[np.int64]:
        """Times a repeat, this gives its samples, bytes and each label's µs, in thousandths."""
        weights = np.zeros((2 + len(self._distinct), self._width), np.int64)
        weights[0, 0] = weights[1, 1] = 1000
        for start, label in enumerate(self._labels, 2):
            weights[2 + self._distinct.index(label), start : start + 2] += (-1, 1)
        return weights

    def add_up(self, repeats: list[Repeat]) -> tuple[list[int], list[int], dict[int, list[int]]]:
        """Columns: the samples, the bytes, and by label the microseconds.

        In few calls of numpy's, since each may hand the GIL to the training thread and back.
        """
        packed = b"".join(starmap(self._pack, repeats))
        table = np.ndarray((self._width, len(repeats)), np.int64, packed, order="F")
        samples, batch_bytes, *us = ((self._weights @ table + 500) // 1000).tolist()
        return samples, batch_bytes, dict(zip(self._distinct, us, strict=True))
