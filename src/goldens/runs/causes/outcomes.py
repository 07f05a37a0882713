"""Reduces a result to what grouping needs: its arguments by name, and how its failure looks."""

import math
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from goldens.model.excuses import mismatch_of_message
from goldens.model.facts import AXIS_NAMES, OUTPUT
from goldens.model.frames import frames_of
from goldens.model.ops import is_function, is_program, short_name
from goldens.model.results import Argument, Failure, Result, TensorFacts
from goldens.model.values import is_out_argument

PROGRAMS = "programs"  # the family of every program
VALUES, GRADIENTS = "values", "gradients"  # two values of `Symptom.problem`
PROFILE = "profile "  # starts a `Symptom.pattern` that names a precision profile
_HINTS = ("unwritten", "swapped_ties", "zeros", "large_values", "half_precision", "cast", "factor")  # see explain.py
_MAX_MESSAGE = 2000  # characters that are compared
_SLIGHT_ERROR = 2.0**-6
# The parts of a message that differ between the cases of one fault.
_DETAILS = re.compile(
    r"""\(\*\(.*\}\)(?=:\ got)                                                     # the arguments that dynamo prints
    | \b(torch\.|c10::|at::k?|DT_|ACL_)?((b?float|u?int|complex|fp|bf)\d+\w*|bool|half|float|double|int|long)\b
    | (?-i:\b(Byte|Char|Short|Complex(Half|Float|Double)|True|False|None)\b)
    | \b0x[0-9a-f]+ | \b(?=\w*\d)[a-z0-9]{20,}\b                                   # an address or a digest
    | -?\b(nan|inf)\b | (?<![a-z\d])[-+]?\d+([.,]\d+)*(e[-+]?\d+)?j? | (?<=[a-z])\d+\b
    """,
    re.IGNORECASE | re.VERBOSE,
)
_LIST_OF_DETAILS = re.compile(r"(torch\.Size)?[\[(][#, x]*[\])]|#([, x]+#)+")
# What a message says before the exception, in a case that must raise another one.
_BEFORE_EXCEPTION = re.compile(r"^(the call must raise .*?, but raised |.*?, which is no refusal of the arguments: )")
_NOT_RAISED = re.compile(r"the call must raise .*, but returned a value")


class Ending(NamedTuple):
    """How a call ended, if it failed and gave no result to compare."""

    kind: str  # "error", "crash", "timeout", "xpass", or "accepted" for an invalid call that did not raise
    text: str  # the start of the message, without its numbers, shapes and dtypes
    frames: tuple[str, ...]  # in the user's code, innermost first


class Symptom(NamedTuple):
    """How a wrong result looks. Results of one fault tend to agree in each field."""

    problem: str  # VALUES, GRADIENTS, or the message of a failure of another kind, without its details
    pattern: str  # what the wrong elements hold: a kind of explanation, "profile NAME", a word from the worst, or ""
    extent: str  # "all", "most", "tail", "row", "stride" or "some"; "" if the tensor is too small to tell
    tensors: str  # the names of the tensors that are wrong


@dataclass(slots=True, eq=False)
class Outcome:
    """One passing or failing result. A failure has either an ``ending`` or a ``symptom``."""

    result: Result
    family: str
    tensors: dict[str, TensorFacts]  # by the parameter's name if that is known, and otherwise by position
    arguments: dict[str, Argument]
    inputs: list[TensorFacts]  # the tensors apart from `out` and the result
    axes: tuple[int, ...] | None = None  # of the first input, that the call works along; None if the op has none
    ending: Ending | None = None
    symptom: Symptom | None = None

    @property
    def has_values(self) -> bool:
        """Whether the kinds of value in the inputs are known. A worker that died did not report them."""
        return not self.inputs or self.inputs[0].values is not None

    @property
    def size(self) -> int:
        """The number of input elements. In a run file with no facts, the number of elements that were compared."""
        if self.result.tensors:
            return sum(math.prod(tensor.shape) for tensor in self.inputs)
        return sum(failure.total for failure in self.result.failures)


@cache
def family_of(op: str) -> str:
    """Return a name that all the ways to call ``op`` share, such as "add" for torch.add and torch.Tensor.add_."""
    return PROGRAMS if is_program(op) else op if is_function(op) else short_name(op).strip("_")


def outcome_of(result: Result, parameters: str) -> Outcome:
    """Return the outcome of a passing or failing ``result``. ``parameters`` is as in ``Result.parameters``."""
    tensors = {_name(position, parameters): tensor for position, tensor in result.tensors.items()}
    arguments = {_name(position, parameters): value for position, value in result.arguments.items()}
    inputs = [tensor for key, tensor in result.tensors.items() if key != OUTPUT and not is_out_argument(key)]
    outcome = Outcome(result, family_of(result.op), tensors, arguments, inputs)
    if inputs:
        outcome.axes = _axes(arguments, parameters, len(inputs[0].shape))
    if result.status == "fail" and result.failures:
        outcome.symptom = _symptom(result)
    elif result.status != "pass":
        outcome.ending = _ending(result)
    return outcome


@cache
def _name(position: str, parameters: str) -> str:
    """Return ``position`` with the parameter's name in place of "args[N]", if ``parameters`` has that many."""
    match, names = re.match(r"args\[(\d{1,4})\]", position), parameters.split()
    if not match or int(match[1]) >= len(names):
        return position
    return names[int(match[1])].partition("=")[0] + position[match.end() :]


@cache
def _default_axes(parameters: str) -> tuple[int, ...] | None:
    """Return the axes that an op takes if it is given none: () for all, and None if it has no such parameter."""
    match = re.search(rf"\b(?:{'|'.join(AXIS_NAMES)})\b(?:=(-?\d{{1,4}}))?", parameters)
    return None if not match else (int(match[1]),) if match[1] else ()


def _axes(arguments: dict[str, Argument], parameters: str, rank: int) -> tuple[int, ...] | None:
    """Return the axes that a call works along, counted from 0. Return None if it has none, or they are not valid."""
    given = next((arguments[name] for name in AXIS_NAMES if name in arguments), None)
    axes = (given,) if type(given) is int else given if isinstance(given, tuple) else _default_axes(parameters)
    if axes is None or not all(-max(rank, 1) <= axis < max(rank, 1) for axis in axes):
        return None
    return tuple(axis % rank for axis in axes) if axes and rank else tuple(range(rank))


def first_lines(message: str) -> str:
    """Return the start of an error ``message`` on one line, without paths, addresses and dates."""
    text = _BEFORE_EXCEPTION.sub("", mismatch_of_message(message).problem.replace("\n", " ")).removesuffix(":")
    return shortened(text, _MAX_MESSAGE)


def shortened(text: str, limit: int) -> str:
    """Return about ``limit`` characters from the start and the end of ``text``. Either end may tell messages apart."""
    return text if len(text) <= limit + 5 else f"{text[: limit // 2]} ... {text[-limit // 2 :]}"


def without_details(text: str) -> str:
    """Return ``text`` with "#" in place of each number, dtype and shape."""
    text = _DETAILS.sub("#", text)
    while (shorter := _LIST_OF_DETAILS.sub("#", text)) != text:
        text = shorter
    return text


def _ending(result: Result) -> Ending:
    if result.status in ("xpass", "timeout"):
        return Ending(result.status, "", ())
    if _NOT_RAISED.match(result.message):
        return Ending("accepted", "", ())
    kind = "crash" if result.status == "crash" else "error"
    return Ending(kind, without_details(first_lines(result.message)), frames_of(result))


def _symptom(result: Result) -> Symptom:
    """Return the symptom of a wrong ``result``, mostly from its first failure."""
    failure, tensors = result.failures[0], " ".join(other.tensor for other in result.failures)
    if not failure.histogram:
        text = re.sub(r"^[\d,]+ of [\d,]+ ", "some ", failure.message.partition(";")[0])
        return Symptom(without_details(text), "", "", tensors)
    hint = next((kind for kind in _HINTS if kind in failure.explanations), "")
    if result.profile and hint in ("", "half_precision"):
        hint = PROFILE + result.profile
    problem = GRADIENTS if failure.tensor.startswith("grad(") else VALUES
    return Symptom(problem, hint or _worst_element(failure), _extent(failure), tensors)


def worst_values(failure: Failure) -> tuple[complex, complex] | None:
    """Return the expected and the found value of the worst element of ``failure``, if both are numbers."""
    with suppress(ValueError):
        expected, found = ({"True": "1", "False": "0"}.get(text, text) for text in (failure.expected, failure.found))
        return complex(expected), complex(found)
    return None


def _worst_element(failure: Failure) -> str:
    """Return a word for how the worst element is wrong, or "" if it is in no notable way."""
    if not (values := worst_values(failure)):
        return ""
    expected, found = (max(abs(value.real), abs(value.imag), key=lambda part: (part != part, part)) for value in values)
    if not math.isfinite(expected):
        return "lost"
    if not math.isfinite(found):
        return "not_finite"
    if not found:
        return "zeros"
    return "slight" if abs((values[1] - values[0]) / 4) <= _SLIGHT_ERROR * expected / 4 else ""


def _extent(failure: Failure) -> str:
    if location := next((kind for kind in ("tail", "row", "stride") if kind in failure.explanations), ""):
        return location
    if failure.total < 4:
        return ""
    return "all" if failure.count == failure.total else "most" if failure.count > failure.total / 2 else "some"
