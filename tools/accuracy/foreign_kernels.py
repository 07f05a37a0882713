"""Count the false alarms on other people's kernels: torch's scalar ones, JAX, ONNX Runtime, OpenVINO and inductor.

It replays realistic cases, and judges them by the rules of goldens, by `assert_close` and by Ascend's
`assertRtolEqual`. It exits 1 if any of torch's scalar kernels or more than 30 of JAX's are rejected. It also exits 1 if
a golden is uninformative or fails its own recording, or if a failure names a precision profile that does not make it
pass. OpenVINO's cast to bfloat16 has a real bug. `report` must give it as one cause, of at least 56 cases. That must
be every bfloat16 failure but those that name `fast_math`. At most 10 bfloat16 failures may name a profile.

Run it as `python -m tools.accuracy.foreign_kernels`. It needs `pip install jax==0.10.2 onnx onnxruntime
openvino==2026.5.1`.
"""

import argparse
import importlib
import json
import shutil
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from tools.support import GOLDENS, ROOT, SCALAR_KERNELS, goldens, likely_causes, listed, print_table, replay

FOREIGN = ROOT / "tests" / "inputs" / "foreign"
MAX_REJECTED = {"scalar": 0, "jax": 30, "openvino": 67}
MIN_FAULTY_CASTS, MAX_MISLEADING_PROFILES = 56, 10  # among OpenVINO's bfloat16 cases
MAX_ERRORS = {"jax": 6, "old": 4}  # for kernels that a library lacks, such as JAX's float16 attention
LIBRARIES = ("scalar", "jax", "onnx", "openvino", "inductor")
# The default (rtol, atol) of torch.testing.assert_close.
TOLERANCES = {"float32": (1.3e-6, 1e-5), "float16": (1e-3, 1e-5), "bfloat16": (1.6e-2, 1e-5)}
POLICIES = {
    "goldens": "",
    "assert_close": "".join(
        f'[[tolerance]]\ncases = "*dtype={dtype},*"\nrtol = {rtol}\natol = {atol}\nreason = "to compare"\n'
        for dtype, (rtol, atol) in TOLERANCES.items()
    ),
    "assertRtolEqual": '[[tolerance]]\nrule = "assertRtolEqual"\nreason = "to compare"\n',
}


def replayer(library, store, old_python):
    """Return a function that replays ``store`` with the kernels of ``library``.

    The function takes the text of a policy, and optionally the names of some cases. It returns the results of the cases
    that the library can compute. The library "old" is the torch of the interpreter ``old_python``.
    """
    cases, flags = {case["case"]: case["op"] for case in listed(store)}, ["--mode=eager"]
    kernels = {}
    if library in ("jax", "onnx", "openvino"):
        sys.path.insert(0, str(FOREIGN))
        adapter = importlib.import_module(f"{library}_kernels")
        kernels, supports = adapter.KERNELS, getattr(adapter, "supports", lambda case: True)
        cases = {case: op for case, op in cases.items() if op in kernels and supports(case)}
    elif library == "inductor":
        flags = ["--mode=compiled", f"--compile-cache={store.parent / 'cache'}"]
    command = [old_python, "-m", "goldens"] if library == "old" else GOLDENS

    def replay_under(policy, names=cases):
        (store / "policy.toml").write_text(policy)
        run, env = store.parent / "run.jsonl", SCALAR_KERNELS if library == "scalar" else None
        run.unlink(missing_ok=True)
        ops = sorted(kernels.keys() & map(cases.get, names))
        impl = [f"--impl={op}={FOREIGN}/{library}_kernels.py:{kernels[op]}" for op in ops]
        found = replay(store, run, "--device=cpu", *flags, *impl, *names, env=env, command=command)
        judged = [result for result in found if result["status"] != "error"]
        allowed_errors = MAX_ERRORS.get(library, 0) if names is cases else 0
        if len(names) - len(judged) > allowed_errors:
            sys.exit(f"{library}: only {len(judged)} of {len(names)} cases were judged; replay them to see the errors")
        return judged

    return replay_under


def rejected(found):
    """Return the results that are not a pass, sorted by case."""
    return sorted((result for result in found if result["status"] != "pass"), key=lambda result: result["case"])


def named_profiles_pass(replay_under, failures):
    """Print ``failures``. Return whether each failure that names a precision profile passes under that profile."""
    by_profile = defaultdict(list)
    for result in failures:
        by_profile[result.get("profile")].append(result["case"])
        print(f"  {result['case']}: {result.get('profile') or result['message'][:160]}")
    by_profile.pop(None, None)
    policy = "".join(
        f'[[profile]]\ncases = {json.dumps(names)}\nallow = "{profile}"\nreason = "named"\n'
        for profile, names in by_profile.items()
    )
    return not by_profile or not rejected(replay_under(policy, sum(by_profile.values(), [])))


def shows_faulty_cast(failures, causes):
    """Print how many of OpenVINO's ``failures`` blame its cast to bfloat16. Return whether the bug is reported well.

    ``causes`` has the lines of `report --json` for the same run.
    """
    in_bfloat16 = [result for result in failures if "bfloat16" in result["case"]]
    blamed = sum(
        any("cast" in failure.get("explanations", {}) for failure in result["failures"]) for result in in_bfloat16
    )
    named = sum("profile" in result for result in in_bfloat16)
    print(f"  of {len(in_bfloat16)} failures in bfloat16, {blamed} blame the cast and {named} name a profile")
    print(f"  the largest cause: {causes[0]['cause']}")
    of_the_cast = {result["case"] for result in in_bfloat16 if result.get("profile") != "fast_math"}
    is_one_group = set(causes[0]["cases"]) == of_the_cast
    return is_one_group and len(of_the_cast) >= MIN_FAULTY_CASTS and named <= MAX_MISLEADING_PROFILES


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("libraries", nargs="*", default=LIBRARIES, help=f"some of {', '.join(LIBRARIES)}")
    parser.add_argument(
        "--old-python", help="also the kernels of another torch, such as tools/platforms/oldest_versions sets up"
    )
    options = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        store = Path(scratch) / "store"
        goldens("init", "--empty", "--store", store)
        shutil.copy(FOREIGN / "realistic.toml", store / "cases")
        print(recorded := goldens("record", "--store", store), end="")
        is_met = "note:" not in recorded
        for library in [*options.libraries, *["old"] * bool(options.old_python)]:
            print(library, flush=True)
            replay_under = replayer(library, store, options.old_python)
            own = replay_under(POLICIES["goldens"])
            causes = likely_causes(store.parent / "run.jsonl")
            customary = [replay_under(POLICIES[name]) for name in ("assert_close", "assertRtolEqual")]
            failures = rejected(own)
            is_met &= named_profiles_pass(replay_under, failures) and len(failures) <= MAX_REJECTED.get(
                library, len(own)
            )
            is_met &= library != "openvino" or shows_faulty_cast(failures, causes)
            sys.stdout.flush()
            named = sum("profile" in result for result in failures)
            rows.append([library, len(own), len(failures), named, *(len(rejected(found)) for found in customary)])
    print_table(["rejected", "cases", "goldens", "naming a profile", "assert_close", "assertRtolEqual"], rows)
    return int(not is_met)


if __name__ == "__main__":
    sys.exit(main())
