"""For tests that compare measured times on a machine that others use too."""

import functools
import gc

TRIES = 4


def on_a_quiet_try(test):
    """Pass if one of a few tries does. Each gets a folder of its own as `tmp_path`.

    Noise only ever adds time to some phase of one try, while a wrong booking fails them all.
    """

    @functools.wraps(test)
    def tried(*args, **kwargs):
        folder = kwargs.get("tmp_path")
        for number in range(1, TRIES + 1):
            if folder:
                kwargs["tmp_path"] = folder / f"try{number}"
                kwargs["tmp_path"].mkdir()
            try:
                return test(*args, **kwargs)
            except AssertionError:
                if number == TRIES:
                    raise
                gc.collect()

    return tried
