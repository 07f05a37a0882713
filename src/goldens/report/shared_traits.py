"""Finds what the failing cases of an op have in common, and its passing cases mostly do not, for a run's summary.

A *trait* is a (name, value) pair that describes a case, such as ("dtype", "float16") or ("layout", "strided"). The tags
of a generated case are traits too, with an empty value.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from goldens.model.results import FAILING_STATUSES, Result
from goldens.report.naming import op_title

Trait = tuple[str, str]

_ANY = ("", "")  # a trait that every case has, so its count is the total
_SIGNIFICANCE = 0.05  # a trait of all the failures is reported only if chance would give that less often than this
# A tag of only some failures is reported if at least 4 failures have it, and at least a quarter of the failures, and
# if its cases fail at least 3 times as often as the op's cases do overall.
_MIN_FAILURES, _MIN_SHARE, _MIN_RATE_RATIO = 4, 0.25, 3
_MAX_TAGS = 3  # such tags for each op and mode


def what_failures_share(results: Iterable[Result]) -> list[str]:
    """Return sentences about the traits that go with failure, for each op and mode that has failures.

    Only passes and unexpected failures (fail, error, crash and timeout) are counted.
    """
    # Count each mode separately. A case that fails in two modes must not count as two independent failures.
    failing: dict[tuple[str, str], Counter[Trait]] = defaultdict(Counter)
    judged: dict[tuple[str, str], Counter[Trait]] = defaultdict(Counter)
    for result in results:
        if result.status in ("pass", *FAILING_STATUSES[:4]):
            traits = [_ANY, *result.traits.items()]
            key = op_title(result.op, result.inner_ops, result.module), result.mode
            judged[key].update(traits)
            if result.status != "pass":
                failing[key].update(traits)
    return [line for key, counts in sorted(failing.items()) for line in _findings(*key, counts, judged[key])]


def _findings(op: str, mode: str, failing: Counter[Trait], judged: Counter[Trait]) -> Iterator[str]:
    """Yield one sentence for the traits that all failures have, and one for each tag that many failures have.

    ``failing`` counts the failing cases with each trait, and ``judged`` the passing and failing cases together.
    """
    failed, total = failing[_ANY], judged[_ANY]
    shared = [
        trait
        for trait, count in failing.items()
        if count == failed > 1 and _chance_all_have_trait(failed, judged[trait], total) < _SIGNIFICANCE
    ]
    # A generated case has its dtype both as a trait and as a tag. Name it only once.
    named = [trait for trait in shared if not (trait[0] == "dtype" and (f"dtype:{trait[1]}", "") in shared)]
    if named:
        yield f"all {failed} failing cases of {op} ({mode}) have {' and '.join(map(_trait_text, named))}"
    frequent_tags = [
        trait
        for trait, count in failing.most_common()
        if not trait[1]
        and _MIN_FAILURES <= count < failed
        and count / failed >= _MIN_SHARE
        and count / judged[trait] >= _MIN_RATE_RATIO * failed / total
    ]
    for trait in frequent_tags[:_MAX_TAGS]:
        passed = judged[trait] - failing[trait]
        yield (
            f"{failing[trait]} of {failed} failing cases of {op} ({mode}) have {_trait_text(trait)}, "
            f"and {passed} of {total - failed} passing ones"
        )


def _trait_text(trait: Trait) -> str:
    """Return a trait as text: its name and value, or only the name for a tag."""
    return " ".join(filter(None, trait))


def _chance_all_have_trait(drawn: int, marked: int, total: int) -> float:
    """Return the probability that ``drawn`` cases, chosen at random from ``total``, all have a trait.

    ``marked`` of the cases have the trait. This is a hypergeometric probability (drawing without replacement). Only the
    first 200 draws are multiplied, so for more draws the result is an upper bound.
    """
    probability = 1.0
    for index in range(min(drawn, 200)):
        probability *= (marked - index) / (total - index)
    return probability
