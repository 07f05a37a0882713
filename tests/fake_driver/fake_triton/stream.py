"""The fake device's stream: work runs at once, or joins the graph that is being captured."""

import ctypes
import os
import traceback

import numpy as np

AICORE_FAULT = 507015
_captured = []


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_uint64)
def _replay(number):
    try:
        _run(*_captured[number])
    except Exception:
        traceback.print_exc()
        return AICORE_FAULT
    return 0


def _run(name, work):
    if path := os.environ.get("OPAPI_LAUNCHES"):
        with open(path, "a") as log:
            print(name, file=log)
    with np.errstate(all="ignore"):
        work()


def launch(name, work):
    """Run a kernel now, or at each replay of the graph that is being captured. OPAPI_LAUNCHES=FILE logs each run."""
    driver = ctypes.CDLL("libascendcl.so")  # only now, since Triton is also imported where there is no CANN
    if driver.fake_is_capturing():
        _captured.append((name, work))
        driver.fake_launch(_replay, ctypes.c_uint64(len(_captured) - 1))
    else:
        _run(name, work)
