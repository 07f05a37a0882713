"""The summary that ``goldens generate`` prints: what each op's cases cover, and which calls were left out.

A *variation* is one change that was applied to a valid call. Its *kind* is what it changes, such as the dtype or the
layout. Its *family* groups the variations that probably take the same branch in a kernel.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import NamedTuple

from goldens.model import rejections
from goldens.mutation.generate.generator import GenerationResult

# The kinds of variation that each column counts.
_COLUMNS = {
    "dtypes": ("dtype",),
    "sizes": ("size", "shape", "list"),
    "layouts": ("layout",),
    "forms": ("form",),
    "values": ("values",),
    "arguments": ("argument",),
}
# These columns count the cases that have a variation of that kind.
_CASE_COLUMNS = {"gradients": "gradient", "errors": "error", "neighbours": "neighbour"}
# The search expects these rejections, since they are how it learns what is valid. By default they get no examples.
_ROUTINE_REJECTIONS = (
    rejections.RAISES_ON_CPU,
    rejections.TOO_LARGE,
    rejections.OVERLAPS,
    rejections.BREAKS_CONTRACT,
    rejections.NEEDS_CONTRACT,
)
_MAX_OPS_NAMED = 8


class CoverageSummary(NamedTuple):
    """The counts for one op: its row of the table, and its rejected calls."""

    op: str
    cases: int
    variations: dict[str, int]  # by column: the number of distinct variations, or of cases
    pairs: int  # the number of pairs of families, of different kinds, that occur together in some case
    left_out: Counter[str]  # the number of rejected calls, by rejection reason
    examples: dict[str, str]  # the first message for each rejection reason
    advice: str = ""  # what a contract would add


def summarize_coverage(op: str, generated: GenerationResult) -> CoverageSummary:
    """Count the cases, variations and pairs that were generated for ``op``."""
    variations = (variation for case in generated.cases for variation in case.variations)
    distinct = {(variation.kind, variation.family, variation.target, variation.detail) for variation in variations}
    pairs = {
        (first.kind, first.family, second.kind, second.family)
        for case in generated.cases
        for first, second in combinations(sorted(case.variations, key=lambda variation: variation.kind), 2)
        if first.kind != second.kind
    }
    counts = {column: sum(key[0] in kinds for key in distinct) for column, kinds in _COLUMNS.items()}
    for column, kind in _CASE_COLUMNS.items():
        counts[column] = sum(any(variation.kind == kind for variation in case.variations) for case in generated.cases)
    return CoverageSummary(
        op, len(generated.cases), counts, len(pairs), generated.left_out, generated.examples, generated.advice
    )


def summary_lines(covered: Sequence[CoverageSummary], everything: bool) -> Iterator[str]:
    """Yield the lines of the summary: the table, the ops that got no case, and the rejected calls by reason.

    With ``everything``, each reason has an example from every op. Otherwise it has examples from the few ops with the
    most rejections, and routine reasons have none.
    """
    heading = ["op", "cases", *_COLUMNS, *_CASE_COLUMNS, "pairs"]
    rows = [
        [entry.op, *(f"{count:,}" for count in (entry.cases, *entry.variations.values(), entry.pairs))]
        for entry in covered
        if entry.cases
    ]
    widths = [max(map(len, column)) for column in zip(heading, *rows)]
    for op, *counts in [heading, *rows] if rows else []:
        yield "  ".join([op.ljust(widths[0]), *(count.rjust(width) for count, width in zip(counts, widths[1:]))])
    for entry in covered:
        if not entry.cases:
            kind = max(entry.left_out, key=entry.left_out.__getitem__, default="")
            yield f"no case of {entry.op}: {entry.examples.get(kind, 'it has no valid call in those dtypes')}"
    yield from (f"note: {entry.op}: {entry.advice}" for entry in covered if entry.advice)
    for kind in sorted({kind for entry in covered if entry.cases for kind in entry.left_out}):
        ops = sorted(
            (entry for entry in covered if entry.cases and entry.left_out[kind]),
            key=lambda entry: -entry.left_out[kind],
        )
        yield f"left out, {kind}: {sum(entry.left_out[kind] for entry in ops):,}"
        if not everything:
            ops = [] if kind in _ROUTINE_REJECTIONS else ops[:_MAX_OPS_NAMED]
        for entry in ops:
            yield f"  {entry.op} ({entry.left_out[kind]:,}), such as: {entry.examples[kind]}"
