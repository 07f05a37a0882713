"""Choosing the comparison rule for each result tensor of a call. Recording enters the budgets package here.

The rule follows from the call's trace, which is the list of ATen ops that it ran. The rules are tried in the order of
compare/rule_table.py, and each tensor goes to the first rule that takes it. That rule gives the tensor's record, which
is what the golden stores about it. ``Expected`` is the base class of records, and ``Exact`` is the record that accepts
only equal values. A step is one op in the trace, and a ``Ref`` is a tensor in it.
"""

from collections.abc import Mapping

from goldens.arrays.content import Array
from goldens.compare.rule_table import derive_functions
from goldens.compare.rules import Expected
from goldens.compare.rules.base import TwoSided
from goldens.compare.rules.exact import Exact
from goldens.compare.rules.random import Random
from goldens.execution.budgets.ambiguity import literals, routing, selections, sides, tie_orders, undefined
from goldens.execution.budgets.context import DerivationContext
from goldens.execution.budgets.rules import factors
from goldens.execution.calling.calls import COMPARED
from goldens.execution.tracing.trace import NARROWER_THAN_DOUBLE, Ref, Trace
from goldens.model.case import Call
from goldens.model.ops import is_function_or_program

_SEED_DIGITS = 15  # hexadecimal digits of the case hash. They make 60 bits, which fit in a torch seed.


def choose_rules(
    as_run: Trace,
    all_refs: Mapping[str, Ref],
    native_results: Mapping[str, Array],
    call: Call,
    case_hash: str,
    is_rough: bool = False,
) -> tuple[list[Expected], list[str]]:
    """Return a record for each tensor in ``native_results``, and any notes that the user should see.

    Args:
        as_run: The trace of the call.
        all_refs: Where each tensor is in the trace, by name. A returned Python number has no entry, except for a float
            from a call that was traced as one single step.
        native_results: The values that the ordinary CPU call gave for each tensor that is to be judged.
        call: The call as data. Only its ``reference`` is used: the case's setting for how to compute the output.
        case_hash: Hexadecimal digits, from which the random seed is taken.
        is_rough: Estimate the budgets quickly and widely, only to learn whether the call would be a sound case.

    Raises:
        Unrecordable: The call has no unique result, because it depends on an order of ties or on arbitrary signs.
            Or it is random in a way that the ``random`` rule cannot describe.
    """
    refs = {name: all_refs[name] for name in native_results if name in all_refs}
    trace, seed = _in_required_precision(as_run, all_refs, call), int(case_hash[:_SEED_DIGITS], 16)
    routing.pin_routers(trace)
    context = DerivationContext(trace, refs, native_results, call.reference, seed, trace is not as_run, is_rough)
    # Start with the ``exact`` rule for all. Empty tensors keep it, and so do Python numbers that have no ``Ref``.
    chosen: dict[str, Expected] = {
        name: Exact(name=name, dtype=context.dtype_of(name), values=values) for name, values in native_results.items()
    }
    remaining = [name for name in refs if native_results[name].size]
    for derive in derive_functions():
        taken = {expected.name: expected for expected in derive(context, remaining)}
        chosen |= taken
        remaining = [name for name in remaining if name not in taken]
    # Then let each record accept the other correct values: for other orders of ties, for literals that are not rounded,
    # near a discontinuity, for other routings, and where PyTorch defines no result.
    fixed = {name: record for name, record in chosen.items() if not isinstance(record, Random)}
    context.refs = {name: ref for name, ref in refs.items() if name in fixed}
    alternatives = {name: sides.Alternatives(chosen[name]) for name in refs if name in context.may_flip}
    tie_orders.allow_tie_orders(context, fixed, alternatives)
    literals.allow_unrounded_literals(context, fixed, alternatives)
    sides.allow_flips(context, alternatives)
    _free_rerouted_elements(context, fixed)
    undefined.allow_undefined(context, fixed)
    return list((chosen | fixed).values()), context.notes


def _free_rerouted_elements(context: DerivationContext, chosen: Mapping[str, Expected]) -> None:
    """Let any value pass in each element of an exact tensor that another routing of a near tie changes.

    A tensor with an error budget has a wider budget there instead (monte_carlo/flip_errors.py). Only its elements that
    may become infinite or NaN are freed.
    """
    refs = {name: context.refs[name] for name in chosen if isinstance(chosen[name], Exact) and name in context.may_flip}
    changes = routing.rerouted_changes(context.trace, refs, context.precision, context.seed)
    context.rerouted |= {name: (change > 0).numpy() for name, change in changes.items() if change.any()}
    for name, elements in context.rerouted.items():
        if isinstance(record := chosen[name], TwoSided):
            record.is_open = elements


def may_lack_unique_result(trace: Trace) -> bool:
    """Return whether ``choose_rules`` could find that the traced call has no unique result.

    It could if some step is a decomposition such as ``svd``, or may break ties in any order. This check runs nothing.
    """
    return factors.has_arbitrary_signs(trace) or any(map(selections.has_open_tie_order, trace.steps))


def _in_required_precision(trace: Trace, refs: Mapping[str, Ref], call: Call) -> Trace:
    """Return ``trace``, with float32 in place of float64 if the case does not ask a backend to work in float64.

    That is so if the case's reference is a user's function or a program (a list of calls in a case file), and none of
    the inputs and results ``refs`` is float64 or complex128. Such a reference may widen to float64 inside. That defines
    the result, but not how precisely a backend must compute it. In any other case, ``trace`` itself is returned.

    The results that count are the call's own. If the case's ``compare`` widens them, its steps stay in float64.
    """
    dtypes = {ref.dtype for name, ref in refs.items() if not name.startswith(COMPARED)} | trace.raw_dtypes
    if not is_function_or_program(call.reference) or not dtypes.isdisjoint(NARROWER_THAN_DOUBLE):
        return trace
    return trace.lowered_to_float32(kept=refs.values())
