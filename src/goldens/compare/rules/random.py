"""The record of the ``random`` rule, for a tensor that depends on the draws of a random op.

The record holds what is true of every correct result, and no draw. Its ``values`` are zeros. Each element is
``offset + slope * draw``. That describes the draws themselves, dropout and its gradient, and ``rrelu``.

One result shows little, so this record has no ``judge``. compare/draws/ judges the results of several calls together.
"""

from dataclasses import dataclass
from typing import Any

from .base import Expected, stored_array, stored_param
from .formats import Array


@dataclass(kw_only=True)
class Random(Expected):
    """The record of the ``random`` rule. A complex element counts as two elements, and a complex draw as two draws."""

    # These are the same in all the tensors that depend on one random op.
    source: int = stored_param("source")  # the number of that op among the call's random ops, from 0
    distribution: str = stored_param("distribution")  # a name in compare/draws/distributions.py
    parameters: list[Any] = stored_param("parameters")  # its two parameters, with None for one that is an array
    first: Array | None = stored_array("first", None)  # the first parameter, flat, if it is an array
    second: Array | None = stored_array("second", None)
    draws_shape: list[int] = stored_param("draws_shape")
    draws_dtype: str = stored_param("draws_dtype")
    coarsest_dtype: str = stored_param("coarsest_dtype")  # the least precise floating-point dtype of the op
    calls: int = stored_param("calls", 0)  # how many calls a replay judges together
    is_too_small: bool = stored_param("too_small", False)  # even those calls have too few draws for the tests

    # These arrays are flat. One with a single value applies to every element.
    draw_index: Array | None = stored_array("draw_index", None)  # each element's draw, or -1. None: the same position.
    # The next four are None if each element is its draw.
    offset: Array | None = stored_array("offset", None)
    slope: Array | None = stored_array("slope", None)  # 0 in an element that does not show its draw
    absolute_error: Array | None = stored_array("absolute_error", None)  # allowed in the element
    relative_error: Array | None = stored_array("relative_error", None)  # allowed in slope * draw
    is_open: Array | None = stored_array("open", None)  # the elements that may not be finite, and are not judged
    arrays_digest: str = stored_param("arrays_digest", "")  # of all these arrays, so that ``diff`` sees a change
