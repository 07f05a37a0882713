"""Placeholders, which a test gets in place of values that only an NPU could compute.

``goldens adopt`` runs tests on the CPU, so a *custom op* (an op of torch_npu) cannot run. It returns a ``Placeholder``,
which accepts almost any operation and records what the test does with it. If the test asserts that the placeholder
equals known values, those values become the reference of the op's case.

- A value's ``origins`` are the calls of custom ops (``CustomCall``) that it depends on.
- An ``Expression`` says how a value follows from one such call, by indexing, reshaping and casting only.
- A call is *lost* (``is_unreliable``) once the test has written to its result or branched on it. Later comparisons then
  give no reference.

``placeholder_calls.py`` decides what each operation on a placeholder returns.
"""

import dis
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from goldens.errors import Unrecordable
from goldens.execution.sources.adopt.expressions import (
    MISSING,
    VALUE_PRESERVING_CALLS,
    CustomCall,
    Expression,
    NpuOnlyValue,
    call_of,
)
from goldens.execution.sources.adopt.source import (
    answer_that_avoids_checks,
    asserted_truth,
    is_in_conftest,
    unpacked_count,
)
from goldens.execution.sources.common.trees import leaves

# A placeholder's length is unknown, so a loop over it gets a fixed number of items.
MAX_PARTS = 1024  # if the items can give a case
_FEW_PARTS = 8  # if they cannot
_OPERATORS = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split()  # noqa: SIM905


def _assumed_truth(origins: set[CustomCall], confirm: Callable[[], None]) -> bool:
    """Return a truth value for something that depends on the custom calls in ``origins``, so that the test continues.

    The answer is the one that the test's current statement asserts. If that is True, ``confirm`` is called. If it is
    False, the calls are marked as having a check that their cases will lack. If the statement only branches, the answer
    True is a guess, and so is all that follows, so the calls are marked as lost.

    There are two exceptions. A branch that only checks or prints is not taken, since nothing depends on it. And a
    question to a missing package gets the answer that does not skip the test, or any answer inside a ``conftest.py``.
    """
    is_about_machine = origins == {MISSING}
    asserted = asserted_truth(may_skip=not is_about_machine)
    if asserted == "true":
        confirm()
    elif asserted == "unknown" and (answer := answer_that_avoids_checks()) is not None:
        note_other_check(Placeholder(origins=origins))
        return answer
    elif asserted == "unknown" and is_about_machine and is_in_conftest():
        return True
    for call in origins:
        call.is_unreliable |= asserted == "unknown"
        call.has_other_checks |= asserted == "false"
    return asserted != "false"


class DeferredComparison(NpuOnlyValue):
    """The unknown answer of a comparison with a custom op's result, such as ``torch.allclose(result, expected)``.

    The comparison counts only when the test asserts that it is true. Then ``confirm`` is called, which reports it to
    the watcher. ``all``, ``item``, ``cpu`` and ``numpy`` return the same object. Any other method or function gives a
    placeholder with no expression.
    """

    def __init__(self, confirm: Callable[[], None], origins: set[CustomCall]) -> None:
        self.confirm, self.origins = confirm, origins

    def __bool__(self) -> bool:
        return _assumed_truth(self.origins, self.confirm)

    def __getattr__(self, name: str) -> Any:
        keeps_answer = name in ("all", "item", "cpu", "numpy")
        return (lambda: self) if keeps_answer else getattr(Placeholder(origins=self.origins), name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        keeps_answer = function.__name__ == "all" and len(args) == 1 and not kwargs
        return args[0] if keeps_answer else Placeholder(origins=origins_of(args))

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return self.__torch_function__(function, types, args, kwargs)


class Placeholder(NpuOnlyValue):
    """An unknown value, which a test can use like a tensor, a NumPy array, a function or a context manager.

    With an ``expression``, it is a custom op's result, or a part, view or cast of that result. With none, it can be
    anything and gives no case. The stubs also return such a placeholder for each part of torch_npu that they lack.
    ``is_numpy`` says that the test has converted the value to NumPy.
    """

    # Handles an operation on a placeholder, given its name, args and kwargs. The watcher sets this, because handling
    # an operation needs the state of the running test.
    on_call: Callable[[str, Sequence[Any], dict[str, Any]], Any]

    def __init__(
        self, expression: Expression | None = None, is_numpy: bool = False, origins: Iterable[CustomCall] = ()
    ) -> None:
        # Attributes need names that tensors do not have, because a tensor's attributes must reach `__getattr__`.
        self.expression, self.is_numpy = expression, is_numpy
        self.origins = {call_of(expression)} if expression else set(origins)
        self.bound: tuple[Placeholder, str] | None = None  # if this is `owner.name`: the owner and the name

    def __getattr__(self, name: str) -> Any:
        """Return a placeholder for the attribute ``name``, which can then be called as a method."""
        if name.startswith("__") and name.endswith("__"):
            raise AttributeError(name)
        if name == "dtype" and self.note_dtype_use():
            # In `array.astype(result.dtype)`, NumPy reads `result.dtype.dtype`. A cast to float64 loses nothing.
            return np.dtype(np.float64)
        attribute = Placeholder(origins=self.origins)
        attribute.bound = self, name
        return self if name == "data" else attribute

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Handle a method call on a custom op's result. Otherwise, act as a function or decorator that does nothing."""
        if self.bound and self.bound[0].origins:
            return Placeholder.on_call(self.bound[1], [self.bound[0], *args], kwargs)
        is_decorating = len(args) == 1 and (inspect.isfunction(args[0]) or inspect.isclass(args[0]))
        return args[0] if is_decorating else Placeholder()

    @property
    def result(self) -> Expression | None:
        """The expression for this value, or None if it has none or its call is lost."""
        return None if any(call.is_unreliable for call in self.origins) else self.expression

    def __getitem__(self, index: Any) -> Any:
        return Placeholder.on_call("__getitem__", [self, index], {})

    def __setitem__(self, index: Any, value: Any) -> None:
        self.note_written()

    def note_dtype_use(self) -> bool:
        """Return whether this is the ``dtype`` of another placeholder, and if so note that on its calls.

        Call this when the test casts something to this placeholder, as in ``expected.to(result.dtype)``.
        """
        if not self.bound or self.bound[1] != "dtype":
            return False
        for call in self.bound[0].origins:
            call.test_uses_result_dtype = True
        return True

    def note_equal(self, value: Any) -> None:
        """Record that the test asserts that this equals ``value``. A result's dtype or shape is then known."""
        if self.bound and isinstance(value, {"dtype": torch.dtype, "shape": torch.Size}.get(self.bound[1], ())):
            vars(self.bound[0])[self.bound[1]] = value

    def note_written(self) -> None:
        """Record that the test has written to this value. If it has an expression, its call is then lost."""
        if self.expression:
            call_of(self.expression).is_unreliable = True

    def __iter__(self) -> Iterator[Any]:
        """Return placeholders for ``self[0]``, ``self[1]`` and so on.

        In ``a, b = result``, the caller's bytecode shows how many items it needs. For a custom op's whole result, that
        is also recorded as the op's number of results. The source shows it for ``a, b = (x.cpu() for x in result)``.
        Any other loop gets a fixed number of items.
        """
        frame = getattr(inspect.currentframe(), "f_back", None)
        opcode, count = frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 2] if frame else (0, 0)
        is_unpacking = dis.opname[opcode] == "UNPACK_SEQUENCE"
        if is_unpacking and isinstance(self.result, CustomCall):
            self.result.result_count = count
        if not is_unpacking:
            count = unpacked_count() or (MAX_PARTS if self.result else _FEW_PARTS)
        return (self[index] for index in range(count))

    def __bool__(self) -> bool:
        """Return what the test's statement asserts. This is not a comparison, so it never gives a reference."""
        return _assumed_truth(self.origins, lambda: note_other_check(self)) if self.origins else True

    def __eq__(self, other: Any) -> Any:
        return Placeholder.on_call("eq", [self, other], {})

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return Placeholder.on_call(getattr(function, "__name__", ""), args, kwargs or {})

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return Placeholder.on_call(f"numpy.{function.__name__}", args, kwargs)

    def __array_ufunc__(self, function: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        return Placeholder.on_call(f"numpy.{function.__name__}", args, kwargs)

    def __index__(self, *args: Any, **kwargs: Any) -> Any:
        """Raise ``Unrecordable``, which ends the test: an index or an array would need the real values."""
        raise Unrecordable("needs the NPU's result", "the test cannot go on without values that only an NPU has")

    __array__ = __index__

    def __float__(self) -> float:
        MISSING.is_unreliable |= MISSING in self.origins
        return float("nan")

    def __format__(self, form: str) -> str:
        return "(from the NPU)"

    def __enter__(self) -> "Placeholder":
        return self

    def __exit__(self, *error: Any) -> None:
        pass

    def __mro_entries__(self, bases: Any) -> tuple[type, ...]:
        """Let a test define a class that has a placeholder as a base class. That base is left out."""
        return ()

    __hash__ = object.__hash__


def origins_of(value: Any) -> set[CustomCall]:
    """Return the calls of custom ops that the unknown values in ``value``, which may be nested, depend on."""
    return {call for unknown in leaves(value, NpuOnlyValue) for call in unknown.origins}


def note_other_check(value: Any) -> None:
    """Record that the test asserts something about ``value`` that no case will check.

    The custom calls that ``value`` depends on are marked, and their cases are later reported as weaker than the test.
    """
    for call in origins_of(value):
        call.has_other_checks = True


def _operator(name: str) -> Callable[..., Any]:
    """Return a method for a Python operator, which passes the operation to ``Placeholder.on_call`` as ``name``."""
    return lambda *operands: Placeholder.on_call(name, operands, {})


# Give placeholders Python's operators, with their reflected and in-place forms.
for _name in ("neg", "abs", "invert", "ne", "lt", "le", "gt", "ge", *_OPERATORS, *(f"r{op}" for op in _OPERATORS)):
    setattr(Placeholder, f"__{_name}__", _operator(_name))
for _name in _OPERATORS:
    setattr(Placeholder, f"__i{_name}__", _operator(f"{_name}_"))


class Difference(Placeholder):
    """A placeholder for ``a - b``, where ``sides`` is ``(a, b)`` and one side is an output of a custom op.

    It lets ``abs(a - b).max() <= bound`` and ``(abs(a - b) <= bound).all()`` count as comparisons of the two sides.
    ``is_absolute`` says that ``abs`` has been applied.
    """

    def __init__(self, sides: Sequence[Any], origins: set[CustomCall], is_absolute: bool = False) -> None:
        super().__init__(origins=origins)
        self.sides, self.is_absolute = sides, is_absolute

    def __int__(self) -> int:
        return 0  # this gives no case, but lets the test continue

    def after_call(self, name: str, has_no_arguments: bool) -> Placeholder:
        """Return the result of calling the function or method ``name`` on this difference.

        The result is still a difference if a bound on it would bound every element: after ``abs``, after ``max`` of
        absolute values, and after a call that keeps the values. ``has_no_arguments`` says that the call takes nothing
        but the difference. Any other call gives a placeholder with no expression.
        """
        if name in ("abs", "absolute"):
            return Difference(self.sides, self.origins, is_absolute=True)
        is_max_error = name in ("max", "amax") and self.is_absolute
        is_kept = has_no_arguments and (is_max_error or name in (*VALUE_PRESERVING_CALLS, "item", "float"))
        return self if is_kept else Placeholder(origins=self.origins)
