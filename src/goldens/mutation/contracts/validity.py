"""Deciding whether a changed call is still valid, where a dry run on the CPU cannot tell.

This applies to a call that has an ``original``: the call as its case has it. With a contract, the changed call must
meet it, and keep all that the contract does not name. Without one, the change must be one that ``safety`` allows.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from goldens.arrays import dtypes
from goldens.errors import GoldensError
from goldens.model import rejections
from goldens.model.contract import ArgumentRule
from goldens.model.tasks import DryRunResult
from goldens.mutation.contracts import data, resizing, safety
from goldens.mutation.mutable_call import MutableCall, Place, is_sequence, position_of
from goldens.mutation.operand import Operand


def rejection_of(call: MutableCall) -> DryRunResult | None:
    """Return why ``call`` may be invalid although the CPU might accept it, or None if there is no such reason."""
    if not (original := call.original):
        return None
    further = _breaches(call, original) if call.contract else safety.unsafe_changes(call, original)
    reason = next(_changes_of_form(call, original), "") or next(further, "")
    kind = rejections.BREAKS_CONTRACT if call.contract else rejections.NEEDS_CONTRACT
    return DryRunResult(kind, reason) if reason else None


def data_dtype(call: MutableCall) -> str:
    """Return the dtype that ``generate --dtype`` replaces: the first floating-point one, or "" if there is none."""
    return next(filter(dtypes.is_inexact, (operand.dtype for operand in call.inputs.values())), "")


def _changes_of_form(call: MutableCall, original: MutableCall) -> Iterator[str]:
    """Yield a phrase for each change of the op, the set of arguments, a rank, or a dtype other than the data's."""
    if (call.op, call.raises) != (original.op, original.raises) or not set(call.grad) <= set(original.grad):
        yield "it has another op, gradient or error than the case"
    if call.arguments.keys() != original.arguments.keys() or call.operands.keys() != original.operands.keys():
        yield "it has other arguments than the case"
        return
    old_dtype, new_dtype = data_dtype(original), data_dtype(call)
    for place, old in original.operands.items():
        allowed = {new_dtype if old.dtype == old_dtype else old.dtype}
        if not call.contract and new_dtype != old_dtype and dtypes.is_inexact(old.dtype):
            allowed.add(new_dtype)
        if call.operands[place].dtype not in allowed or len(call.operands[place].shape) != len(old.shape):
            yield f"{position_of(place)} has another dtype or rank than in the case"


def _breaches(call: MutableCall, original: MutableCall) -> Iterator[str]:
    """Yield a phrase for each way in which ``call`` breaks its contract, or changes what that does not name."""
    assert call.contract
    rules = {place: rule for place, rule, _ in resizing.ruled_arguments(original)}
    for key, value in original.arguments.items():
        for place in _changed_places((key,), call.arguments[key], value, rules):
            yield f"{position_of(place)} differs from the case in a way that takes does not name"
            return
    owners = {position_of(place): (call.operands[place], old) for place, old in original.operands.items()}
    for place, operand in call.operands.items():
        if (owner := operand.shares_with or (place in rules and operand.same_as)) and owner in owners:
            new_owner, old_owner = owners[owner]
            if new_owner.fill is not old_owner.fill:
                yield f"{position_of(place)} shares its memory with {owner}, which has changed"
    try:
        sizes = resizing.sizes_of(call)
        for name, size in sizes.items():
            if size < 1 and not call.contract.dim(name) and size != resizing.sizes_of(original)[name]:
                yield f"{name} is {size}, which dims does not name"
    except GoldensError as error:
        yield str(error)


def _changed_places(place: Place, new: Any, old: Any, rules: dict[Place, ArgumentRule]) -> Iterator[Place]:
    """Yield each place at or under ``place`` whose value has changed from ``old`` in a way that no rule covers."""
    rule = rules.get(place, ArgumentRule(""))
    if isinstance(old, Operand):
        is_covered = _is_covered(new, old, rule)
    elif rule.integers or rule.equals:
        items = new if is_sequence(new) else [new]
        is_covered = type(new) is type(old) and all(type(item) is int and abs(item) < 2**63 for item in items)
        is_covered = is_covered and (bool(rule.named_axes) or resizing.shape_of(new) == resizing.shape_of(old))
    elif "values" in rule.vary:
        is_covered = type(new) is type(old)
    elif type(new) is type(old) and (is_sequence(old) or isinstance(old, dict)):
        keys, new_keys = (list(value) if isinstance(value, dict) else list(range(len(value))) for value in (old, new))
        is_covered = keys == new_keys
        for key in keys if is_covered else ():
            yield from _changed_places((*place, key), new[key], old[key], rules)
    else:
        is_covered = repr(new) == repr(old)
    if not is_covered:
        yield place


def _is_covered(new: Operand, old: Operand, rule: ArgumentRule) -> bool:
    """Return whether ``rule`` allows the differences between two tensors, apart from named sizes and integers."""
    if old.same_as and not rule.position:  # it stays the same tensor as the other argument, and so changes with it
        return new.same_as == old.same_as
    named = dict(rule.named_axes)
    if any(size != new.shape[axis] for axis, size in enumerate(old.shape) if axis not in named):
        return False
    is_newly_shared = new.same_as not in ("", old.same_as) or new.shares_with not in ("", old.shares_with)
    keeps_layout = new.layout == old.layout or (new.layout.is_plain and resizing.may_overlap(old.layout))
    if is_newly_shared or not ("layout" in rule.vary or (keeps_layout and new.options == old.options)):
        return False
    if "values" in rule.vary:
        return True
    if rule.shape is not None and not rule.integers:
        return data.is_like(new, old)
    if not isinstance(new.fill, np.ndarray) or new.structure:
        return False
    is_same = new.fill is old.fill or (
        new.shape == old.shape and new.fill.tobytes() == old.cast(new.dtype).values("").tobytes()
    )
    if resizing.may_overlap(new.layout):
        return is_same and new.layout == old.layout
    return is_same or bool(rule.integers)
