"""Parameters that backward computes gradients for, and that nothing updates."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from itertools import accumulate

from torch import nn

from perfkit.core import models
from perfkit.core.context import RunContext
from perfkit.core.monitor import NEVER, Monitor
from perfkit.monitors.phase_listener import PhaseListener
from perfkit.runs.lines import SetupLine, UnusedGradients

# Counted from the first. An optimizer that perfkit was not told of acts between the two.
_STEPS_LOOKED_AT = (2, 12)


class UnusedGradientWatch(Monitor):
    """Looks as two updates begin. It reads no value, so the device is not waited for."""

    name = "the search for unused gradients"

    @classmethod
    def is_wanted(cls, context: RunContext) -> bool:
        return models.are_whole(context.models) and bool(context.job.optimizers)

    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        groups = (g for each in context.job.optimizers for g in getattr(each, "param_groups", ()))
        self._optimized = {id(parameter) for group in groups for parameter in group["params"]}
        self._steps = [context.step + offset for offset in _STEPS_LOOKED_AT]
        self._listener = PhaseListener(context, self.name, self._on_phase)
        #: Each gradient's version as backward began, by the id of its parameter.
        self._before: dict[int, int] | None = None
        #: Of the suspects, by id. Any change in place raises it.
        self._versions: dict[int, int] | None = None

    def between_steps(self, step: int) -> int:
        self.release()
        if self._versions == {}:  # There are no suspects, or they have been judged.
            return NEVER
        if self._steps and step >= self._steps[0]:
            del self._steps[0]
            self._before = None
            self._listener.start()
            return step + 1
        return self._steps[0] if self._steps else NEVER

    def release(self) -> None:
        self._listener.stop()

    def _on_phase(self, phase: str) -> None:
        if phase == "backward" and self._before is None:
            self._before = {id(p): version for _, p, version in self._with_gradients()}
        elif phase == "optimizer" and (before := self._before) is not None:
            self._before = None
            # A model that was trained earlier may still have its last gradients.
            found = self._with_gradients()
            self._look([(name, p) for name, p, version in found if version != before.get(id(p))])

    def _with_gradients(self) -> Iterator[tuple[str, nn.Parameter, int]]:
        for root in (*self._context.models, *self._context.other_models.values()):
            inner = models.layers_of(root)[-1]
            is_other = id(root) in self._context.other_models
            for name, parameter in inner.named_parameters():
                if type(parameter) is nn.Parameter and parameter.grad is not None:
                    called = f"a {type(inner).__name__}" if is_other else name
                    yield called, parameter, parameter.grad._version

    def _look(self, found: list[tuple[str, nn.Parameter]]) -> None:
        if self._versions is not None and (self._steps or not self._versions):
            return
        suspects = [(name, each) for name, each in found if id(each) not in self._optimized]
        if self._versions is None:
            # If no gradient is an optimizer's, it trains copies of the parameters.
            self._versions = {id(p): p._version for _, p in suspects if len(suspects) < len(found)}
            return
        versions, self._versions = self._versions, {}
        by_module: Counter[str] = Counter()
        learning = {x for name, p in found if id(p) in self._optimized for x in _prefixes(name)}
        for name, parameter in suspects:
            if versions.get(id(parameter)) == parameter._version:
                by_module[next((x for x in _prefixes(name) if x not in learning), name)] += (
                    parameter.numel()
                )
        if by_module:
            unused = UnusedGradients(
                module=by_module.most_common(1)[0][0],
                parameters=by_module.total(),
                share=by_module.total() / sum(each.numel() for _, each in found),
            )
            self._context.write(SetupLine(kind="setup", unused_gradients=unused))


def _prefixes(name: str) -> Iterator[str]:
    """The modules around a parameter, from the outermost in."""
    return accumulate(name.split("."), "{}.{}".format)
