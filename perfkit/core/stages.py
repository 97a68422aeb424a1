"""The stages of start-up, as the record and the report name them."""

DATA = "data preparation"
MODEL = "model loading"
PROCESS_GROUP = "process-group set-up"
RESTORING = "restoring a checkpoint"
SANITY_CHECK = "sanity check"
HYPERPARAMETERS = "saving hyperparameters"
LOGGERS = "starting loggers"
#: In the first step's fetch, so a part of warm-up.
SKIPPING = "skipped batches"
#: perfkit's own set-up, with its bandwidth probes.
OWN = "perfkit"
#: Time that no line can be named for.
UNSEEN = "not attributed"

#: The row of the imports that are too short for one of their own.
OTHER_PACKAGES = "other packages"
