"""Says how much of a script's work the cases of a capture cover, and names the rest."""

from collections import Counter, defaultdict
from collections.abc import Sequence, Set
from typing import get_args

from goldens.errors import first_and_more
from goldens.model.coverage import Phase, Work


def describe_coverage(work: Sequence[Work], cases: Set[str]) -> str:
    """Return the account of the script's ``work``, for a suite that has the cases with the names ``cases``.

    The first line has the counts. Then each reason has a line, and below it are the functions that it applies to.
    """
    total: Counter[str] = Counter()
    covered: Counter[str] = Counter()
    rest: dict[str, list[Work]] = defaultdict(list)
    for item in work:
        total[item.phase] += item.count
        if cases.isdisjoint(item.cases):
            rest[item.reason].append(item)
        else:
            covered[item.phase] += item.count
    if not total:
        return "the script made no op call in this process"
    phases = ", ".join(f"{phase} {covered[phase]:,} of {total[phase]:,}" for phase in get_args(Phase) if total[phase])
    percent = 100 * covered.total() // total.total()  # rounded down, so that 100% means all
    lines = [f"the cases cover {covered.total():,} of the script's {total.total():,} op calls ({percent}%): {phases}"]
    for reason, items in sorted(rest.items(), key=lambda pair: -sum(item.count for item in pair[1])):
        counts: Counter[str] = Counter()
        for item in items:
            counts[item.name] += item.count
        places = list(dict.fromkeys(item.place for item in items if item.place))
        names = ", ".join(f"{name} ({count:,})" for name, count in counts.most_common())
        lines += [f"  not covered, {reason}:", f"    {names}" + (f"; in {first_and_more(places)}" if places else "")]
    return "\n".join(lines)
