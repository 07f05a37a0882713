"""Which parts of a call ``generate`` and ``shrink`` may change, when the expected result does not come from the op.

Usually the CPU runs the op under test to get the expected result, so any change is allowed. A custom op has its *own
reference* instead: a Python function, a program (a list of torch calls), or supplied values (results that were computed
elsewhere). A change is then allowed only if the reference still gives the right result after it. In the same way, a
program that is the case's ``compare`` must still fit the call.

A call that has a contract, or integers that the CPU does not check, is limited further by contracts/validity.py.
"""

import math

from goldens.model.program import ARG, Program, links, links_of
from goldens.model.values import Json
from goldens.mutation.mutable_call import Key, MutableCall, position_of


def has_given_results(call: MutableCall) -> bool:
    """Return whether the reference is supplied values. These fit only the present inputs, so only layouts may vary."""
    return isinstance(call.reference, dict)


def has_own_reference(call: MutableCall) -> bool:
    """Return whether the reference is a function, a program or supplied values, or accepts more than the op does.

    The last holds for a call that has an ``original``. In each case, the CPU cannot tell which dtypes, keywords or
    forms (in place, ``out=``) the op accepts.
    """
    return isinstance(call.reference, (dict, Program)) or ":" in (call.reference or "") or bool(call.original)


def may_change(call: MutableCall, key: Key) -> bool:
    """Return whether the value of the argument ``key`` may change.

    It may not if the reference is supplied values. Nor may it if a reference program does not read the argument,
    because the program may contain that value as a constant. The same holds for a ``compare`` program, unless the
    argument has tensors. With a contract, only data that it names may change freely.
    """
    if call.contract:
        rules = [rule for rule in call.contract.takes if f"{rule.position}[".startswith(f"{position_of((key,))}[")]
        if not any("values" in rule.vary or (rule.shape is not None and not rule.integers) for rule in rules):
            return False
    has_tensors = any(place[0] == key for place in call.operands)
    compare_key = key + 1 if isinstance(key, int) else key  # its first argument is the result
    if isinstance(call.compare, Program) and not has_tensors and not _reads(call.compare, compare_key):
        return False
    return _reads(call.reference, key) if isinstance(call.reference, Program) else not has_given_results(call)


def _reads(program: Program, key: Key) -> bool:
    """Return whether ``program`` uses its argument ``key``."""
    used_links = [link for statement in program.statements for link in links_of(statement)]
    return any(kind == ARG and path[0] == key for kind, path in [*used_links, *links(program.returns)])


def may_resize(call: MutableCall, size: int) -> bool:
    """Return whether an axis of length ``size`` may be resized.

    It may not if the reference is supplied values, or if the size ``is_built_in``. With a contract, sizes change only
    through its names.
    """
    return not (has_given_results(call) or call.contract or is_built_in(call, size))


def is_built_in(call: MutableCall, size: int) -> bool:
    """Return whether a reference program or a ``compare`` program has a constant that may come from ``size``.

    That is a constant within 1% of the size, its square root, or the inverse of either. A mean or a scaled product has
    such a constant.
    """
    programs = [program for program in (call.reference, call.compare) if isinstance(program, Program)]
    statements = [statement for program in programs for statement in program.statements]
    derived = [size**power for power in (1, -1, 0.5, -0.5)] if size > 1 else []
    constants = _numbers([[statement.args, list(statement.kwargs.values())] for statement in statements])
    return any(math.isclose(abs(number), value, rel_tol=1e-2) for number in constants for value in derived)


def _numbers(value: Json) -> list[float]:
    """Return the ints and floats in a JSON value, including those inside lists, tuples and slices."""
    if isinstance(value, list):
        return [number for item in value for number in _numbers(item)]
    if isinstance(value, dict):
        return _numbers(value.get("tuple", value.get("slice", [])))
    return [value] if type(value) in (int, float) else []
