"""Finding the lines that make the host wait for the device, in one step of a run.

`methods` sees the calls that are sure to wait. `probe` records an event at short intervals, which
shows how far the device is behind at every point, and so what else waited. `monitor` chooses the
step, and has `analysis/sync_replay.py` say what the step would take without each line.
"""
