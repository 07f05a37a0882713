"""What the scripts in this folder share."""

import json
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
STORE = ROOT / "golden_store"
GOLDENS = [sys.executable, "-m", "goldens"]
ANY_EXIT = (0, 1, 2)
UNCHECKED = ("missing", "stale", "corrupt")
SCALAR_KERNELS = {"ATEN_CPU_CAPABILITY": "default"}


def goldens(*arguments, allow=(0,), env=None, command=GOLDENS):
    """Run a command and give its output. Any exit status outside `allow` ends the script."""
    line = [*command, *map(str, arguments)]
    done = subprocess.run(line, env={**os.environ, **(env or {})}, capture_output=True, text=True)
    if done.returncode not in allow:
        sys.exit(f"{' '.join(line)} exited {done.returncode}\n{done.stdout[-4000:]}{done.stderr[-4000:]}")
    return done.stdout


def results(run_file):
    with open(run_file, encoding="utf-8") as file:
        return [line for line in map(json.loads, file) if line["type"] == "result"]


def replay(store, run_file, *arguments, env=None, command=GOLDENS, may_lack_goldens=False):
    """Replay, and give the results. An unfinished run ends the script, and so does a case with no usable golden.

    The exit status cannot tell, since one blind case makes it 2.
    """
    shown = goldens("replay", "--store", store, "--out", run_file, *arguments, allow=ANY_EXIT, env=env, command=command)
    if not Path(run_file).exists() or json.loads(Path(run_file).read_bytes().splitlines()[-1])["type"] != "footer":
        sys.exit(f"replaying {store} with {' '.join(map(str, arguments[:20]))} did not finish\n{shown[-4000:]}")
    found = results(run_file)
    if not may_lack_goldens and (lacking := [it["case"] for it in found if it["status"] in UNCHECKED]):
        sys.exit(f"{len(lacking)} cases of {store} have no usable golden, such as {lacking[0]}")
    return found


def listed(store, *arguments):
    return [json.loads(line) for line in goldens("list", "--json", "--store", store, *arguments).splitlines()]


def print_alarms(found):
    """Lists the results that are neither a pass nor blind, and counts them. Any other skip checked nothing."""
    alarms = sorted((it for it in found if it["status"] != "pass" and not it.get("blind")), key=lambda it: it["case"])
    for result in alarms:
        print(f"  {result['status']} {result['case']}: {result['message'].splitlines()[0][:220]}", flush=True)
    return len(alarms)


def print_table(heading, rows):
    for row in (heading, ["---"] * len(heading), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
