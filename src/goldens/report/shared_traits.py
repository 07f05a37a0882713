"""What the failing cases of an op have in common that its passing ones do not."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from goldens.model.results import WRONG, Result

_CHANCE = 0.05


def what_failures_share(results: Iterable[Result]) -> list[str]:
    # By op and mode: a case that fails in two modes is no second piece of evidence.
    failing: dict[tuple[str, str], Counter[tuple[str, str]]] = defaultdict(Counter)
    judged: dict[tuple[str, str], Counter[tuple[str, str]]] = defaultdict(Counter)
    for result in results:
        if result.status in ("pass", *WRONG[:4]):
            traits = [("", ""), *result.traits.items()]
            judged[result.op, result.mode].update(traits)
            if result.status != "pass":
                failing[result.op, result.mode].update(traits)
    findings = []
    for (op, mode), counts in sorted(failing.items()):
        failed, total = counts["", ""], judged[op, mode]["", ""]
        shared = [
            f"{trait} {value}"
            for (trait, value), count in counts.items()
            if count == failed > 1 and _by_chance(failed, judged[op, mode][trait, value], total) < _CHANCE
        ]
        if shared:
            findings.append(f"all {failed} failing cases of {op} ({mode}) have {' and '.join(shared)}")
    return findings


def _by_chance(drawn: int, marked: int, total: int) -> float:
    """The probability that cases drawn at random would all have the trait."""
    probability = 1.0
    for index in range(min(drawn, 200)):
        probability *= (marked - index) / (total - index)
    return probability
