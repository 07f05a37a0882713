"""The account of a script's work that ``capture`` gives at its end: which op calls the cases cover, and which not.

The child process writes a list of ``Work`` as JSON when the script ends. report/coverage.py turns that into text.
"""

from typing import Literal, TypeAlias

import msgspec

WORK_FILE = "work.json"  # in the folder of the capture's request

Phase: TypeAlias = Literal["forward", "backward", "optimizer", "other"]


class Work(msgspec.Struct, frozen=True):
    """Some calls of ATen ops that the script made for one purpose. Views and bookkeeping are not counted.

    They are covered if the suite has one of ``cases``. Such a case makes these calls, or the same on other values.
    """

    phase: Phase
    name: str  # the function that the script called, such as "softmax"
    place: str  # the module or optimizer that called it, if any
    cases: tuple[str, ...]
    reason: str  # why they are not covered, if the suite has none of the cases
    count: int
