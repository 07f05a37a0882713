"""Helpers that the Python scripts in tools/ share: running goldens commands, reading their output, and printing."""

import json
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
STORE = ROOT / "golden_store"
GOLDENS = [sys.executable, "-m", "goldens"]
ANY_EXIT = (0, 1, 2)
NO_USABLE_GOLDEN = ("missing", "stale", "corrupt")
SCALAR_KERNELS = {"ATEN_CPU_CAPABILITY": "default"}  # makes torch use its CPU kernels without vector instructions


def goldens(*arguments, allow=(0,), env=None, command=GOLDENS):
    """Run a goldens command, and return its stdout. End the script if the exit status is not in ``allow``.

    ``env`` adds environment variables. ``command`` is the start of the command line, to run another installation.
    """
    line = [*command, *map(str, arguments)]
    done = subprocess.run(line, env={**os.environ, **(env or {})}, capture_output=True, text=True)
    if done.returncode not in allow:
        sys.exit(f"{' '.join(line)} exited {done.returncode}\n{done.stdout[-4000:]}{done.stderr[-4000:]}")
    return done.stdout


def results(run_file):
    """Return the result lines of ``run_file``, as dicts."""
    with open(run_file, encoding="utf-8") as file:
        return [line for line in map(json.loads, file) if line["type"] == "result"]


def replay(store, run_file, *arguments, env=None, command=GOLDENS, may_lack_goldens=False):
    """Replay ``store`` into ``run_file``, and return the results.

    End the script if the run is unfinished. Also end it if a case has no usable golden, unless ``may_lack_goldens`` is
    set. The exit status of `replay` cannot show these two problems, because a single uninformative case also gives 2.
    """
    output = goldens(
        "replay", "--store", store, "--out", run_file, *arguments, allow=ANY_EXIT, env=env, command=command
    )
    if not Path(run_file).exists() or json.loads(Path(run_file).read_bytes().splitlines()[-1])["type"] != "footer":
        sys.exit(f"replaying {store} with {' '.join(map(str, arguments[:20]))} did not finish\n{output[-4000:]}")
    found = results(run_file)
    if not may_lack_goldens and (
        lacking := [result["case"] for result in found if result["status"] in NO_USABLE_GOLDEN]
    ):
        sys.exit(f"{len(lacking)} cases of {store} have no usable golden, such as {lacking[0]}")
    return found


def listed(store, *arguments):
    """Return the lines of `goldens list --json` for ``store``, as dicts."""
    return [json.loads(line) for line in goldens("list", "--json", "--store", store, *arguments).splitlines()]


def likely_causes(run_file):
    """Return the lines of `goldens report --json` for ``run_file``, as dicts."""
    return [json.loads(line) for line in goldens("report", run_file, "--json", allow=ANY_EXIT).splitlines()]


def print_alarms(found):
    """Print each result in ``found`` that is neither a pass nor uninformative, and return their number.

    Other skips are counted too, because they checked nothing.
    """
    alarms = sorted(
        (result for result in found if result["status"] != "pass" and not result.get("blind")),
        key=lambda result: result["case"],
    )
    for result in alarms:
        print(f"  {result['status']} {result['case']}: {result['message'].splitlines()[0][:220]}", flush=True)
    return len(alarms)


def print_table(heading, rows):
    """Print a Markdown table."""
    for row in (heading, ["---"] * len(heading), *rows):
        print("| " + " | ".join(map(str, row)) + " |")


def exit_status(is_correct, missed_targets):
    """Print a line for each of the ``missed_targets`` for speed or size, and return the script's exit status.

    The status is 1 unless ``is_correct``, which says that all the verdicts are correct. Otherwise it is 3 if a target
    is missed, and 0 if none is.
    """
    for target in missed_targets:
        print(f"missed target: {target}")
    if not is_correct:
        return 1
    return 3 if missed_targets else 0
