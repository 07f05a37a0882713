"""Check `goldens adopt` on the real test files of Ascend/op-plugin, Ascend/pytorch and vllm-project/vllm-ascend.

It adopts the tests, records the cases, and replays those that a CPU can run. Base and inductor cases are replayed with
torch's scalar kernels. Custom ops are replayed with the correct and the wrong kernels of custom_kernels.py and
plugin_kernels.py in tools/kernels. It exits 1 on a false alarm, if too few files or tests give a case, or if too few
custom ops get the correct verdicts.

Run it as `python -m tools.accuracy.adopt_upstream OP_PLUGIN PYTORCH`, or with `--vllm-ascend FOLDER`, or with all
three. The arguments are checkouts of the repositories. Some test files need scipy and einops. A full run takes hours,
and tens of gigabytes.
"""

import argparse
import ast
import json
import random
import re
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

from goldens.model.ops import is_plugin_op
from goldens.store.store import Store
from goldens.suites.catalog import load_suite
from tools.kernels import custom_kernels, plugin_kernels
from tools.support import SCALAR_KERNELS, goldens, listed, print_alarms, print_table, results

MIN_FILE_SHARES = {"base": 0.9, "custom": 0.6, "inductor": 0.8}  # of the test files that must give a case
MIN_PLUGIN_SHARE = 0.5  # of vllm-ascend's test functions that compare values, which must give a case of a custom op
KERNEL_FILES = {"custom": custom_kernels, "plugin": plugin_kernels}
MIN_CUSTOM_OPS = {"custom": 20, "plugin": len(plugin_kernels.KERNELS)}
COMPARISON = re.compile(r"assert_\w*(close|equal)\w*\(|\bassert (\w+\.)(allclose|equal)\(")
COMPILER_INTERNALS = re.compile(
    r"^\s*(from|import) +(torch\.(_inductor|_dynamo|fx)|torch_npu\._inductor(\.| import)|triton)", re.MULTILINE
)


def files_of(options):
    """Yield the name of each suite and its test files. Leave out inductor tests that import compiler internals."""
    folders = {
        "base": (options.op_plugin, "test/test_base_ops"),
        "custom": (options.op_plugin, "test/test_custom_ops"),
        "inductor": (options.pytorch, "test/_inductor"),
        "plugin": (options.vllm_ascend, "tests/e2e/nightly/single_node/ops/singlecard_ops"),
    }
    for suite in options.suite or [suite for suite, (checkout, _) in folders.items() if checkout] or folders:
        checkout, folder = folders[suite]
        files = sorted((checkout / folder).rglob("test_*.py")) if checkout else []
        if not files:
            sys.exit(f"found no tests in {folder}; name the checkouts as --help shows")
        files = [
            file for file in files if suite != "inductor" or not COMPILER_INTERNALS.search(file.read_text("utf-8"))
        ]
        yield suite, sorted(random.Random(0).sample(files, min(options.sample or len(files), len(files))))


def adopt_files(folder, suite, files, limit):
    """Adopt ``files`` into a store of their own, unless ``folder`` has that store from an earlier run.

    Return the store, and the JSON line that `adopt` printed for each test.
    """
    store, lines = folder / suite, folder / f"{suite}.jsonl"
    if not lines.exists():
        goldens("init", "--empty", "--store", store)
        flags = [f"--limit={limit}"] if limit else []
        lines.write_text(goldens("adopt", "--store", store, "--suite", suite, "--json", *flags, *files))
    return store, [json.loads(line) for line in lines.read_text().splitlines()]


def covers_enough_files(store, suite, files, tests):
    """Print how many tests and files gave cases, and return whether enough of the files did."""
    cases = listed(store)

    def files_with(wanted):
        return len({case["case"].partition("::")[0] for case in cases if wanted(case["tags"])})

    with_cases = files_with(lambda tags: True)
    print(f"\n{suite}: {len(cases):,} cases from {sum(test['cases'] > 0 for test in tests):,} of {len(tests):,} tests")
    print(f"  in {with_cases} of {len(files)} files, or {with_cases / len(files):.0%}")
    print(f"  {files_with(lambda tags: 'put-off' not in tags)} files without the tests that are put off")
    print(f"  {files_with(lambda tags: 'custom' in tags)} files with a case of a custom op")
    print(f"  {files_with(lambda tags: 'compiled' in tags)} files with a case of a compiled function")
    print("  tests by reason:", dict(Counter(kind for test in tests for kind in test.get("kinds", ())).most_common()))
    print(
        "  weak:", dict(Counter(weak.partition(":")[0] for test in tests for weak in test.get("weak", ()))), flush=True
    )
    return with_cases >= MIN_FILE_SHARES[suite] * len(files)


def comparing_functions(file):
    """Return the names of the functions in ``file`` that assert that two values agree, or call one that does.

    This is judged by the text alone. So it includes tests whose reference is NumPy, or another kernel.
    """
    functions = [node for node in ast.walk(ast.parse(file.read_bytes())) if isinstance(node, ast.FunctionDef)]
    texts = {function.name: "\n".join(map(ast.unparse, function.body)) for function in functions}
    found = {name for name, text in texts.items() if COMPARISON.search(text)}
    while callers := {name for name in texts.keys() - found if any(f"{other}(" in texts[name] for other in found)}:
        found |= callers
    return found


def covers_enough_tests(files, tests):
    """Print how many of a plugin's comparing test functions gave a case of a custom op, and why the rest did not.

    Return whether enough of them did. A function that its authors skip does not count, since it compares nothing.
    """
    lines = defaultdict(list)  # by file and function; the function is empty for a file that did not load
    for test in tests:
        file, *names = test["test"].split("::")
        lines[file, names[-1].partition("[")[0] if names else ""].append(test)
    outcomes = {}
    for file in files:
        for name in sorted(name for name in comparing_functions(file) if name.startswith("test")):
            found = lines.get((str(file), name)) or lines[str(file), ""]
            kinds = [kind for test in found for kind in test.get("kinds", ()) if kind != "too many parameter sets"]
            has_case = any("custom_ops" in test for test in found)
            outcomes[f"{file.name}::{name}"] = "gives a case" if has_case else next(iter(kinds), "calls no custom op")
    counts = Counter(outcomes.values())
    ops = sum((Counter(test.get("custom_ops", {})) for test in tests), Counter())
    print(f"\nplugin: {sum(test['cases'] for test in tests):,} cases, {ops.total():,} of them of {len(ops)} custom ops")
    print(f"  {len(outcomes)} of {len(lines)} test functions compare values:", dict(counts.most_common()))
    for name, outcome in outcomes.items():
        if outcome != "gives a case":
            print(f"    {outcome}: {name}", flush=True)
    return counts["gives a case"] >= max(1, MIN_PLUGIN_SHARE * (len(outcomes) - counts["skipped"]))


def replay_results(store, run_file, *arguments, env=None):
    """Replay eagerly on the CPU, and return the results, whatever the exit status is."""
    run_file.unlink(missing_ok=True)
    flags = "--store", store, "--out", run_file, "--device=cpu", "--mode=eager", "--keep-outputs=0"
    goldens("replay", *flags, *arguments, allow=(0, 1, 2), env=env)
    return results(run_file)


def passes_with_scalar_kernels(store, folder):
    """Return whether the cases without a custom op replay on the scalar kernels with no false alarm."""
    wanted = {case["case"] for case in listed(store) if "custom" not in case["tags"]}  # the CPU has no custom op
    found = replay_results(store, folder / f"{store.name}-scalar.jsonl", env=SCALAR_KERNELS)
    found = [result for result in found if result["case"] in wanted]
    counts = Counter(result["status"] for result in found)
    print(f"  scalar kernels, of {len(wanted):,} cases:", dict(counts))
    alarms = print_alarms(found)
    return not alarms and len(found) == len(wanted) and counts["pass"] > 0


def distinguishes_kernels(store, folder):
    """Return whether, for enough custom ops, the correct kernel passes and the wrong kernel fails."""
    suite, op_of = store.name, {}
    file, functions = KERNEL_FILES[suite].__file__, KERNEL_FILES[suite].KERNELS
    for case in load_suite(Store(store, None), suite, f"cases/{suite}.toml").cases:
        if len(ops := {op for op in case.ops if "npu" in op or is_plugin_op(op)}) == 1 and ops <= functions.keys():
            op_of[case.name] = ops.pop()
    if suite == "plugin":  # its other cases are large, and no kernel here could replay them
        print(" ", goldens("record", "--store", store, *op_of).splitlines()[-1], flush=True)
    kernels = [f"--impl={op}={file}:{functions[op]}" for op in set(op_of.values())]
    statuses = defaultdict(lambda: (Counter(), Counter()))
    for number, variables in enumerate([{}, {"WRONG_KERNELS": "1"}]):
        for result in replay_results(store, folder / f"{suite}-{number}.jsonl", *op_of, *kernels, env=variables):
            statuses[op_of[result["case"]]][number][result["status"]] += 1
    print_table(
        ["Op", "Right kernel", "Wrong kernel"], [[op, *map(dict, counts)] for op, counts in sorted(statuses.items())]
    )
    distinguished = sum(
        correct["pass"] > 0 and set(correct) <= {"pass", "skip"} and wrong["fail"] > 0
        for correct, wrong in statuses.values()
    )
    print(f"  for {distinguished} of {len(functions)} ops the right kernel passes and the wrong one fails")
    return distinguished >= MIN_CUSTOM_OPS[suite]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("op_plugin", type=Path, nargs="?")
    parser.add_argument("pytorch", type=Path, nargs="?")
    parser.add_argument("--vllm-ascend", type=Path, metavar="FOLDER")
    parser.add_argument("--limit", type=int, metavar="N", help="only so many parameter sets of each pytest test")
    parser.add_argument(
        "--suite", action="append", choices=[*MIN_FILE_SHARES, "plugin"], help="only this folder (repeatable)"
    )
    parser.add_argument("--sample", type=int, metavar="N", help="only so many files of each folder")
    parser.add_argument("--adopt-only", action="store_true")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="work here, and reuse what is here already")
    options = parser.parse_args()
    checks = []
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        for suite, files in files_of(options):
            store, tests = adopt_files(folder, suite, files, options.limit)
            if suite == "plugin":
                checks.append(covers_enough_tests(files, tests))
                checks.append(options.adopt_only or distinguishes_kernels(store, folder))
                continue
            checks.append(covers_enough_files(store, suite, files, tests))
            if not options.adopt_only:
                print(" ", goldens("record", "--store", store).splitlines()[-1], flush=True)
                checks.append(
                    (distinguishes_kernels if suite == "custom" else passes_with_scalar_kernels)(store, folder)
                )
    return int(not all(checks))


if __name__ == "__main__":
    sys.exit(main())
