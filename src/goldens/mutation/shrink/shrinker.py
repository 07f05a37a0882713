"""The main loop of ``goldens shrink``: run every simplification pass until none makes progress.

This is greedy test-case reduction, in the style of delta debugging (Zeller and Hildebrandt, "Simplifying and Isolating
Failure-Inducing Input", 2002). The result is a local minimum: no single step of any pass gives a call that still fails.
"""

from goldens.mutation.shrink import arguments, extents, named_sizes, operands, statements
from goldens.mutation.shrink.search import OutOfTime, Search

# The passes that make later attempts cheaper come first. Values are simplified only when nothing else helps, because
# uniform values hide where a wrong element came from.
_PASSES = (
    statements.drop_statements,
    arguments.drop_options,
    extents.collapse_axes,
    extents.shorten_axes,
    named_sizes.lower_sizes,
    named_sizes.lower_integers,
    operands.simplify_layouts,
    arguments.drop_arguments,
    extents.drop_axes,
    operands.simplify_dtype,
    arguments.simplify_numbers,
)
_LAST_PASS = operands.simplify_values


def shrink_fully(search: Search) -> bool:
    """Simplify ``search.best`` as far as possible. Return True when done, or False if the time ran out first."""
    try:
        while True:
            before = search.best
            for simplify in _PASSES:
                simplify(search)
            if search.best is before:
                _LAST_PASS(search)
            if search.best is before:
                return True
    except OutOfTime:
        return False
