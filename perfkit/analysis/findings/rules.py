"""Every rule that judges the steady steps. docs/architecture.md shows how to add one."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from perfkit.analysis.findings import (
    communication,
    compiles,
    device_settings,
    generation,
    gil,
    host_bound,
    left_on,
    memory,
    needless_gradients,
    not_the_model,
    outside_the_graph,
    overheads,
    padding,
    pipeline,
    slices,
    starvation,
    syncs,
    threads,
    throttling,
    uneven,
    worker_memory,
)
from perfkit.analysis.findings.finding import Finding
from perfkit.analysis.findings.replay import Replay

Rule = Callable[[Replay], Sequence[Finding]]

#: These explain long steps, which would otherwise be taken for stalls.
BEFORE_STALLS: tuple[Rule, ...] = (gil.held_by_another_thread,)
#: Each sees the run without the time that those before it have explained.
RULES: tuple[Rule, ...] = (
    throttling.throttled_devices,
    uneven.stragglers,
    pipeline.uneven_stages,
    overheads.growth,
    uneven.imbalance,
    not_the_model.switches,
    not_the_model.other_work,
    syncs.costly_syncs,
    slices.costly_slices,
    host_bound.tiny_operators,
    outside_the_graph.side_work,
    device_settings.double_precision,
    left_on.emulated_dtype,
    left_on.profiler,
    padding.padding,
    needless_gradients.unused,
    needless_gradients.discarded,
    needless_gradients.dense_tables,
    threads.crowded_cores,
    overheads.costly_phases,
    generation.generation,
    starvation.launch_bound,
    starvation.small_batch,
    device_settings.precision,
    device_settings.needless_recomputation,
    device_settings.allocator_retries,
    communication.communication,
    compiles.recompiles,
    compiles.graph_recordings,
    memory.growth,
    worker_memory.growth,
)
