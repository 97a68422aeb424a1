"""Seeing inside a loader's worker processes.

`hook` has each worker start by way of `probe`, which times its batches, samples its stack and sends
both back through a socket pair. `monitor` adds them up and writes them to the record.
"""
