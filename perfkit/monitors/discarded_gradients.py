"""Gradients that are zeroed before their optimizer steps, in a job with several optimizers."""

from __future__ import annotations

import weakref
from collections import Counter, defaultdict
from collections.abc import Iterator

from torch import nn

from perfkit.core import models
from perfkit.core.context import RunContext
from perfkit.core.monitor import NEVER, Monitor
from perfkit.monitors.phase_listener import PhaseListener
from perfkit.runs.lines import DiscardedGradients, SetupLine

# Counted from the first. Before then a loss scaler skips many updates.
_FIRST_STEP, _LAST_STEP = 10, 30
# Fewer passes than this may be skipped updates too.
_LEAST_PASSES = 8
# A generator's parameters may be few beside its critic's, and still take much of the time.
_MOST_MODULES, _MANY = 3, 0.02


class Passes:
    """What became of each backward pass's gradients. Parameters are known by their ids."""

    def __init__(self) -> None:
        self._count = 0
        #: As the last pass began: each parameter's version, and its gradient's id and version.
        self._versions: dict[int, int] = {}
        self._gradients: dict[int, tuple[int, int] | None] = {}
        #: The passes whose gradients each parameter holds.
        self._held: dict[int, list[int]] = defaultdict(list)
        self._updated: set[int] = set()
        self._sizes: dict[int, int] = {}
        #: By pass, how many of its gradients' values an update used.
        self._used: Counter[int] = Counter()
        self._zeroed: list[tuple[int, int]] = []

    def begin(self, parameters: Iterator[nn.Parameter]) -> None:
        for parameter in parameters:
            key = id(parameter)
            if self._versions.get(key, parameter._version) != parameter._version:
                self._updated.add(key)
                self._used.update(dict.fromkeys(self._held.pop(key, ()), parameter.numel()))
            elif parameter.grad is None:
                self._zeroed += [(number, key) for number in self._held.pop(key, ())]
            self._versions[key], self._gradients[key] = parameter._version, _gradient(parameter)

    def end(self, parameters: Iterator[nn.Parameter]) -> None:
        self._count += 1
        for parameter in parameters:
            key = id(parameter)
            if _gradient(parameter) not in (None, self._gradients.get(key)):
                self._held[key].append(self._count)
                self._sizes[key] = parameter.numel()

    def discarded(self) -> tuple[Counter[int], int]:
        """By parameter the values that were computed for nothing, and all those that were used.

        A pass that fed no update was read in some other way, and a parameter that never changed
        may be updated in a way that leaves no trace. Neither counts.
        """
        lost = [(n, key) for n, key in self._zeroed if self._used[n] and key in self._updated]
        by_parameter: Counter[int] = Counter()
        if len({number for number, _ in lost}) >= _LEAST_PASSES:
            for _, key in lost:
                by_parameter[key] += self._sizes[key]
        return by_parameter, self._used.total()


def _gradient(parameter: nn.Parameter) -> tuple[int, int] | None:
    return None if (grad := parameter.grad) is None else (id(grad), grad._version)


class DiscardedGradientWatch(Monitor):
    """Looks as backward begins and ends. It reads no value, so the device is not waited for."""

    name = "the search for discarded gradients"

    @classmethod
    def is_wanted(cls, context: RunContext) -> bool:
        return models.are_whole(context.models) and len(context.job.optimizers) > 1

    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        self._optimizers = [weakref.ref(each) for each in context.job.optimizers]
        self._first, self._last = context.step + _FIRST_STEP, context.step + _LAST_STEP
        self._listener = PhaseListener(context, self.name, self._on_phase)
        self._passes: Passes | None = None
        self._is_in_backward = False

    def between_steps(self, step: int) -> int:
        if step >= self._last:
            self.end()
            return NEVER
        if step >= self._first and self._passes is None:
            self._passes = Passes()
            self._listener.start()
        return self._last if self._passes else self._first

    def _on_phase(self, phase: str) -> None:
        if self._passes and self._is_in_backward != (phase == "backward"):
            self._is_in_backward = not self._is_in_backward
            (self._passes.begin if self._is_in_backward else self._passes.end)(self._parameters())

    def _parameters(self) -> Iterator[nn.Parameter]:
        for optimizer in self._optimizers:
            for group in getattr(optimizer(), "param_groups", ()):
                yield from (each for each in group["params"] if type(each) is nn.Parameter)

    def end(self) -> None:
        self.release()
        passes, self._passes = self._passes, None
        discarded, used = passes.discarded() if passes else (Counter(), 0)
        by_module: Counter[str] = Counter()
        parameters = 0
        for name, parameter in self._named_parameters() if discarded else ():
            if values := discarded.pop(id(parameter), 0):
                by_module[name] += values
                parameters += parameter.numel()
        if by_module:
            (heaviest, _), *others = by_module.most_common(_MOST_MODULES)
            found = DiscardedGradients(
                module=heaviest,
                others=[name for name, values in others if values > _MANY * by_module.total()],
                parameters=parameters,
                share=by_module.total() / (by_module.total() + used),
            )
            self._context.write(SetupLine(kind="setup", discarded_gradients=found))

    def _named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        """By their model, or where there is only one, by its child."""
        roots = [models.layers_of(root)[-1] for root in self._context.models]
        classes = [type(root).__name__ for root in roots]
        for number, (root, cls) in enumerate(zip(roots, classes, strict=True), 1):
            model = f"the {cls}" if classes.count(cls) == 1 else f"model {number} (a {cls})"
            for name, parameter in root.named_parameters():
                yield model if len(roots) > 1 else name.partition(".")[0], parameter

    def release(self) -> None:
        self._listener.stop()
