"""Time `goldens report --json` on 100,000 results, which are made from copies of a smaller run's.

The copies have their own names and hashes. They keep their ops in one run, and in another each copy has ops of its own,
so that there are hundreds of ops and causes. The script exits 3 if a report takes 30 s of CPU time or more.

Run it as `python -m tools.speed.grouping RUN`. `tools.accuracy.causes --keep FOLDER` leaves suitable runs.
"""

import argparse
import hashlib
import json
import resource
import sys
import tempfile
from collections import Counter
from pathlib import Path

from tools.support import exit_status, likely_causes, print_table, results

MAX_SECONDS = 30


def write_copies(source, target, count, has_own_ops):
    """Write a run of ``count`` results to ``target``, from copies of those in ``source``. Return the failures."""
    header, originals, lines = json.loads(source.read_text().partition("\n")[0]), results(source), []
    for number in range(count):
        copy, index = divmod(number, len(originals))
        result = originals[index]
        name = f"{result['case']}.{copy}"
        op = result["op"] + str(copy) * has_own_ops
        lines.append(result | {"case": name, "hash": hashlib.sha256(name.encode()).hexdigest(), "op": op})
    header |= {"planned": {lines[0]["mode"]: [line["case"] for line in lines]}, "impl": {}}
    footer = {"type": "footer", "counts": Counter(line["status"] for line in lines), "seconds": 0}
    with target.open("w") as file:
        file.writelines(json.dumps(line) + "\n" for line in [header, *lines, footer])
    return sum(line["status"] not in ("pass", "skip") for line in lines)


def children_seconds():
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a run file of one mode, with failures")
    parser.add_argument("--results", type=int, default=100_000)
    options = parser.parse_args()
    rows, is_correct = [], True
    with tempfile.TemporaryDirectory() as scratch:
        for label, has_own_ops in (("the same ops", False), ("ops of their own", True)):
            failures = write_copies(options.run, big := Path(scratch, "big.jsonl"), options.results, has_own_ops)
            started = children_seconds()
            groups = likely_causes(big)
            rows.append([label, failures, len(groups), round(children_seconds() - started, 1)])
            is_correct &= sum(len(group["cases"]) for group in groups) == failures > 0
    print_table(["Copies with", "Failures", "Groups", "CPU seconds"], rows)
    return exit_status(is_correct, [f"{row[0]} took {row[-1]} s" for row in rows if row[-1] >= MAX_SECONDS])


if __name__ == "__main__":
    sys.exit(main())
