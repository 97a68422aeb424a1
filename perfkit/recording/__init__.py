"""The hot path: the phase ledger, event timers, counters and the watchdog."""
