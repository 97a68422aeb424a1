"""The phases that time is booked to.

Time is booked to a *slot*: a phase's name, or a phase and a detail such as
`callbacks/EarlyStopping`.
"""

PHASES = (
    "data",
    "h2d",
    "forward",
    "backward",
    "comm",
    "wait",
    "optimizer",
    "generation",
    "validation",
    "checkpoint",
    "logging",
    "callbacks",
    "gc",
    "compile",
    "profiling",
    "other",
)

# Each kind of sync point has its own slot. In one sum, two ranks that are late at different
# points would hide each other.
GRADIENTS = "comm/gradients"
BUFFERS = "comm/buffers"
DISPATCH = "comm/dispatch"
CONTROL = "comm/control"
COLLECTIVES = "comm"
SYNC_POINTS = (GRADIENTS, BUFFERS, DISPATCH, CONTROL, COLLECTIVES)

# What is left in plain `validation` is metrics, and gathering what they need.
VALIDATION_PARTS = ("validation/data", "validation/model")

# Facts of a step on the device clock: by phase, the microseconds for which the device is proved to
# have had work; and a 1 that tells a step without any from a record that does not have them.
FED_PREFIX, HAS_LAG = "fed_us/", "has_lag"

# What a loader worker does for a batch.
WORKER_PARTS = ("reading", "collating", "handing over")

# A long time in one of these is reported as a long phase, and never as a hang.
SLOW_BY_NATURE = ("checkpoint", "compile", "profiling")


def phase_of(slot: str) -> str:
    return slot.partition("/")[0]
