"""Every command and flag. Once released, each stays."""

import argparse
from collections.abc import Callable
from typing import Any

from goldens.cli import commands
from goldens.engine import options
from goldens.errors import GoldensError, suggest
from goldens.report.files import FORMATS
from goldens.version import __version__

Parser = argparse.ArgumentParser
Argument = Callable[[Parser], object]
_EXITS = "exit status: 0 checked and right; 1 checked and wrong, or a difference found; 2 could not check"


def parse(arguments: list[str]) -> argparse.Namespace:
    parser, parsers = build()
    if not arguments or arguments[0] not in parsers:
        if arguments and not arguments[0].startswith("-"):
            raise GoldensError(f"unknown command '{arguments[0]}'; {suggest(arguments[0], parsers)}")
        parser.parse_args(arguments)
        parser.error("put the command first, and its flags after it")
    name, rest = arguments[0], arguments[1:]
    return parsers[name].parse_args(rest) if name == "capture" else parsers[name].parse_intermixed_args(rest)


def build() -> tuple[Parser, dict[str, Parser]]:
    summary = "Record PyTorch operators on a CPU; replay and judge them on an Ascend NPU."
    parser = Parser(prog="goldens", description=summary, epilog=_EXITS, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"goldens {__version__}")
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True)
    for run, arguments in _COMMANDS.items():
        name = run.__name__.removesuffix("_cases")
        command = subparsers.add_parser(name, help=run.__doc__, description=run.__doc__, allow_abbrev=False)
        command.set_defaults(run=run)
        for add in arguments:
            add(command)
    return parser, subparsers.choices


def _flag(*names: str, **settings: Any) -> Argument:
    return lambda parser: parser.add_argument(*names, **settings)


def _switch(name: str, text: str) -> Argument:
    return _flag(name, action="store_true", help=text)


def _repeated(name: str, value: str, text: str, **settings: Any) -> Argument:
    return _flag(name, action="append", default=[], metavar=value, help=f"{text} (repeatable)", **settings)


def _number(name: str, unit: str, default: float, text: str) -> Argument:
    return _flag(name, type=type(default), default=default, metavar=unit, help=f"{text} (default {default:g})")


_STORE = (
    _flag("--store", metavar="PATH", help="a folder, or a bundle to read (default $GOLDENS_STORE, ./golden_store)"),
    _flag("--baseline", metavar="NAME", help="default main"),
)
_SELECT = (
    _flag("select", nargs="*", metavar="SELECT", help="suites, case names (* is the wildcard) or hash prefixes"),
    _repeated("--tag", "TAG", "only cases with this tag"),
)
_CASE = _flag("case", metavar="CASE", help="a case's name or hash prefix")
_IMPORT = _repeated("--import", "MODULE", "load an extension in each worker", dest="imports")
_JOBS = _flag("-j", "--jobs", type=int, metavar="N", help="workers (default: what cores, cards and memory allow)")
_RAY = _flag("--ray", nargs="?", const="", metavar="ADDRESS", help="run on a Ray cluster, or start one on loopback")
_DEVICE = _flag("--device", default="npu", help="npu (default), npu:0,1, cuda, cpu, or one that a package adds")
_BACKEND = _flag("--backend", default="inductor", metavar="NAME", help="a torch.compile backend (default inductor)")
_IMPL = _repeated("--impl", "OP=FILE.py:FUNCTION", "run this kernel in place of that op")
_ALLOW_CODE = _switch("--allow-code", "let a bundle's Python run")
_JSON = _switch("--json", "a JSON line for each case")
_ALL = _switch("--all", "fold nothing away")
_REPORTS = tuple(_flag(f"--{name}", metavar="FILE", help=f"write {it.label} report") for name, it in FORMATS.items())
_NEW_SUITE = (
    _flag("--suite", required=True, metavar="NAME", help="the suite to write"),
    _switch("--force", "replace the suite if it exists"),
)
_ANY_SOC = _switch("--any-soc", "run cases that are meant for other chips too")
_COMPILE_CACHE = _flag(
    "--compile-cache", metavar="DIR", help="keep compiled code here (default $GOLDENS_COMPILE_CACHE)"
)
_AS_RUN = (
    _flag("--run", dest="run_file", metavar="RUN", help="take the device, mode, kernel and imports from this run"),
    _flag("--device", help="default npu"),
    _flag("--backend", metavar="NAME", help="default inductor"),
    *(_IMPL, _IMPORT, _ALLOW_CODE),
)
_RUN_FILES = _flag("runs", nargs="+", metavar="RUN", help="a run file, or all its shards")
_OP = _repeated("--op", "NAME", "only this op; * is the wildcard")

_COMMANDS: dict[Callable[[argparse.Namespace], int], tuple[Argument, ...]] = {
    commands.init: (*_STORE, _switch("--empty", "leave out the shipped suites")),
    commands.record: (
        *(*_SELECT, *_STORE),
        _switch("--refresh", "recompute what exists too"),
        _switch("--accept", "let changed results replace old ones"),
        _switch("--check", "write nothing; exit 1 if anything is missing, stale or changed"),
        _number("--timeout", "SECONDS", options.RECORD_TIMEOUT, "for each case"),
        *(_IMPORT, _JOBS, _RAY, _ALL),
    ),
    commands.replay: (
        *(*_SELECT, *_STORE, _DEVICE),
        _repeated("--mode", "MODES", "eager, compiled or dynamic, joined by commas; default eager,compiled"),
        _BACKEND,
        _flag("--out", metavar="RUN.jsonl", help="the run file (default: a new one in goldens-runs/)"),
        _number("--timeout", "SECONDS", options.REPLAY_TIMEOUT, "for each case"),
        *(*_REPORTS, _IMPL, _IMPORT, _ALLOW_CODE),
        _ANY_SOC,
        _number("--repeat", "N", 1, "make and judge each call so many times"),
        _switch("--time", "time each call that passes, with one worker on each card"),
        _switch("--resume", "continue the run in --out, or the latest in goldens-runs/"),
        _flag("--shard", default="1/1", metavar="I/N", help="run part I of N, split by cost"),
        _COMPILE_CACHE,
        _number("--keep-outputs", "MB", options.KEEP_MEGABYTES, "save failing outputs beside the run, up to this"),
        *(_JOBS, _RAY, _ALL),
    ),
    commands.list_cases: (*_SELECT, *_STORE, _JSON),
    commands.show: (_CASE, *_STORE),
    commands.verify: _STORE,
    commands.diff: (
        _flag("sides", nargs="+", metavar="A B", help="two of STORE, STORE@BASELINE or a bundle; or two runs"),
        _switch("--fail-slower", "exit 1 if a kernel is slower, and 2 if no times can be compared"),
        *(*_STORE, _JSON, *_REPORTS, _ALL),
    ),
    commands.report: (_RUN_FILES, *_REPORTS, _ALL),
    commands.history: (
        _flag("runs", nargs="+", metavar="RUN", help="run files, oldest first, or a folder of them"),
        _flag("--html", metavar="FILE", help="write a page with a grid of cases by runs"),
        *(_JSON, _ALL),
    ),
    commands.excuse: (
        *(_RUN_FILES, *_STORE),
        _flag("--reason", metavar="TEXT", help="why the team accepts these failures"),
        _switch("--prune", "remove the excuses that no longer apply"),
        _switch("--dry-run", "only show what would change"),
        _ALL,
    ),
    commands.repro: (
        *(_CASE, *_STORE),
        _flag("-o", "--out", metavar="DIR", help="the folder to write (default repro-HASH)"),
        *_AS_RUN,
        _flag("--mode", help="eager (default), compiled or dynamic"),
    ),
    commands.pack: (
        *(*_SELECT, *_STORE),
        _flag("-o", "--out", required=True, metavar="FILE", help="the bundle to write"),
        _flag("--since", metavar="OLD", help="write an update: only what this bundle or update lacks"),
    ),
    commands.doctor: (_DEVICE, _BACKEND, _IMPORT),
    commands.baselines: (*_STORE, _flag("--remove", metavar="NAME", help="remove it; `gc` then frees its goldens")),
    commands.gc: (*_STORE, _switch("--dry-run", "only show what would be deleted")),
    commands.capture: (
        *(*_STORE, *_NEW_SUITE, _OP),
        _flag("--level", choices=options.CAPTURE_LIMITS, default="op", help="a case for each op (default) or module"),
        _repeated("--module", "PATH", "only this module, and those inside it; * is the wildcard", dest="modules"),
        _flag("--limit", type=int, metavar="N", help="cases for each op (default 64) or module (default 4)"),
        _flag("--max-stored", type=float, metavar="MB", help="a larger tensor becomes a recipe (default 256 for ops)"),
        _number("--max-size", "MB", options.CAPTURE_MEGABYTES, "write nothing if the inputs and results are larger"),
        _flag("script", nargs=argparse.REMAINDER, metavar="-- SCRIPT.py [ARGS]", help="or -- -m MODULE [ARGS]"),
    ),
    commands.opinfo: (
        *(*_STORE, *_NEW_SUITE, _OP),
        _repeated("--dtype", "NAME", "default float32"),
        _switch("--grad", "ask for gradients too, where the op has them"),
        _flag("--limit", type=int, metavar="N", help="cases for each op and dtype (default all)"),
        *(_JOBS, _ALL),
    ),
    commands.adopt: (
        _flag("paths", nargs="+", metavar="PATH", help="test files, or folders of them"),
        *(*_STORE, *_NEW_SUITE),
        _switch("--json", "a JSON line for each test"),
        _number("--timeout", "SECONDS", options.ADOPT_TIMEOUT, "for each test"),
        *(_JOBS, _ALL),
    ),
    commands.generate: (
        *(*_STORE, *_NEW_SUITE, _OP),
        _repeated("--from", "SELECT", "start from these cases, and not from OpInfo's", dest="selects"),
        _repeated("--dtype", "NAME", "default all that the op takes"),
        _number("--limit", "N", options.GENERATE_LIMIT, "cases for each op"),
        _number("--seed", "N", 0, "for other cases"),
        _number("--timeout", "SECONDS", options.GENERATE_TIMEOUT, "for trying each variation"),
        *(_IMPORT, _JOBS, _ALL),
    ),
    commands.shrink: (
        *(_CASE, *_STORE, *_NEW_SUITE, *_AS_RUN),
        _repeated("--mode", "MODES", "it shrinks in the first of these that fails; default eager,compiled"),
        _flag("--into", metavar="PATH", help="the store for the new suite, if --store is a bundle"),
        _number("--time-limit", "SECONDS", options.SHRINK_SECONDS, "then it keeps the smallest so far"),
        _number("--timeout", "SECONDS", options.REPLAY_TIMEOUT, "for each trial"),
        *(_ANY_SOC, _COMPILE_CACHE),
        _flag("-j", "--jobs", type=int, metavar="N", help="ignored: each trial depends on the one before"),
    ),
}
