"""Rewrites the shipped suite `corners` from what `generate` gives for the five shipped ops, and records it.

All 5,000 cases would not fit the store. It takes each op's first small ones, and for each reported bug in those ops the
smallest that catch it.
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
FIRST, FOR_EACH_BUG = 60, 3
MOST_BYTES = 32_000  # of one golden
HEADING = "# Generated cases, chosen by tools/ship_generated.py.\n\n"


def chosen_tables(store, op):
    goldens("init", "--empty", "--store", store)
    goldens("generate", "--store", store, f"--suite={SUITE}", f"--op={op}", f"--dtype={DTYPES[op]}")
    goldens("record", "--store", store)
    cases = listed(store)
    texts = (store / f"cases/{SUITE}.toml").read_text().split("[[case]]")[1:]
    tables = {case["case"]: f"[[case]]{text}" for case, text in zip(cases, texts, strict=True)}
    sizes = {case["case"]: (store / case["file"]).stat().st_size for case in cases}
    # `init` copies case files and no stored inputs. Another op's name would put a case outside `--impl torch.OP`.
    fit = [it["case"] for it in cases if it["op"] == f"torch.{op}" and "stored =" not in tables[it["case"]]]
    fit = [name for name in fit if sizes[name] <= MOST_BYTES]
    chosen = set(fit[:FIRST])
    for bug in (it for it in runpy.run_path(str(BUGS))["BUGS"] if it.op == f"torch.{op}"):
        flags = "--device=cpu", "--mode=eager", "--keep-outputs=0", f"--impl={bug.op}={BUGS}:{bug.kernel}"
        failing = {it["case"] for it in replay(store, store / f"{bug.kernel}.jsonl", *flags) if it["status"] == "fail"}
        if not (catching := sorted((name for name in fit if name in failing), key=sizes.get)):
            sys.exit(f"no small case catches {bug.kernel}")
        chosen.update(catching[:FOR_EACH_BUG])
    return [table for name, table in tables.items() if name in chosen]


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        tables = [table for op in DTYPES for table in chosen_tables(Path(scratch) / op, op)]
    (STORE / f"cases/{SUITE}.toml").write_text(HEADING + "".join(tables))
    print(goldens("record", "--store", STORE, SUITE), goldens("gc", "--store", STORE), sep="", end="")


if __name__ == "__main__":
    main()
