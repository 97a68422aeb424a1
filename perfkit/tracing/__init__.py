"""Trace windows: the schedule builder and the profiler back ends."""
