"""Rewrite the shipped suite `corners` from the cases that `goldens generate` gives for the five shipped ops.

All 5,000 cases would make the store too large. So it takes the first small cases of each op, and for each reported bug
in those ops the smallest cases that catch it. It then records the suite.

Run it as `python tools/ship_generated.py`. It changes golden_store/.
"""

import argparse
import runpy
import sys
import tempfile
from pathlib import Path

from support import ROOT, STORE, goldens, listed, replay

SUITE = "corners"
BUGS = ROOT / "tests/inputs/kernel_bugs.py"
# Of the dtypes that torch_npu documents for each op, those that every chip has.
DTYPES = {
    "sum": "float32,float16,int8,uint8,int32,int64,bool",
    "addmm": "float32,float16",
    "cummin": "float32,float16,int8,uint8",
    "argsort": "float32,float16,int8,uint8,int32,int64",
    "fill_": "float32,float16,int8,uint8,int32,int64,bool",
}
WITHOUT = "--without=gradients,model-sizes,far-offsets,errors,neighbours"  # the suite is of small, plain calls
FIRST_CASES, CASES_PER_BUG = 60, 3
MAX_GOLDEN_BYTES = 32_000
HEADING = "# Generated cases, chosen by tools/ship_generated.py.\n\n"


def chosen_tables(store, op):
    """Generate cases for ``op`` in the new ``store``, and return the TOML text of each case to ship."""
    goldens("init", "--empty", "--store", store)
    goldens("generate", "--store", store, f"--suite={SUITE}", f"--op={op}", f"--dtype={DTYPES[op]}", WITHOUT)
    goldens("record", "--store", store)
    cases = listed(store)
    texts = (store / f"cases/{SUITE}.toml").read_text().split("[[case]]")[1:]
    tables = {case["case"]: f"[[case]]{text}" for case, text in zip(cases, texts, strict=True)}
    sizes = {case["case"]: (store / case["file"]).stat().st_size for case in cases}
    # `init` copies case files and no stored inputs. Another op's name would put a case outside `--impl torch.OP`.
    eligible = [
        case["case"] for case in cases if case["op"] == f"torch.{op}" and "stored =" not in tables[case["case"]]
    ]
    eligible = [name for name in eligible if sizes[name] <= MAX_GOLDEN_BYTES]
    chosen = set(eligible[:FIRST_CASES])
    for bug in (bug for bug in runpy.run_path(str(BUGS))["BUGS"] if bug.op == f"torch.{op}"):
        flags = "--device=cpu", "--mode=eager", "--keep-outputs=0", f"--impl={bug.op}={BUGS}:{bug.kernel}"
        failing = {
            result["case"]
            for result in replay(store, store / f"{bug.kernel}.jsonl", *flags)
            if result["status"] == "fail"
        }
        if not (catching := sorted((name for name in eligible if name in failing), key=sizes.get)):
            sys.exit(f"no small case catches {bug.kernel}")
        chosen.update(catching[:CASES_PER_BUG])
    return [table for name, table in tables.items() if name in chosen]


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        tables = [table for op in DTYPES for table in chosen_tables(Path(scratch) / op, op)]
    (STORE / f"cases/{SUITE}.toml").write_text(HEADING + "".join(tables))
    print(goldens("record", "--store", STORE, SUITE), goldens("gc", "--store", STORE), sep="", end="")


if __name__ == "__main__":
    main()
