"""Defines every command and flag of `goldens`, and the text of `goldens --help`.

To add a command, write its function in commands/, list its arguments in ``_COMMANDS``, and put its name in one of the
``GROUPS``. Never remove or rename a command or flag that has been released.
"""

import argparse
from collections.abc import Callable
from typing import Any

from goldens.cli.commands import cases, runs, stores
from goldens.engine import options
from goldens.errors import GoldensError, suggestion_for
from goldens.report.files import FORMATS
from goldens.version import __version__

Parser = argparse.ArgumentParser
Argument = Callable[[Parser], object]  # adds one flag or positional argument to a parser

# The commands by task, as `goldens --help` lists them.
GROUPS = {
    "start here": ("init", "doctor"),
    "make cases": ("capture", "opinfo", "adopt", "generate"),
    "record and manage goldens": ("record", "list", "show", "verify", "baselines", "gc"),
    "replay on a device": ("pack", "replay", "excuse"),
    "understand results": ("report", "diff", "history", "shrink", "repro"),
}
_INTRODUCTION = """\
Record PyTorch operators on a CPU; replay and judge them on an Ascend NPU.

A case is one call of an operator, and a suite is a file of cases.
A golden is the recorded result of a case, with the error that is allowed.

how to begin:
  goldens init                            # create ./golden_store, with cases
  goldens record --tag core               # record their goldens on the CPU
  goldens replay --tag core               # check the NPU against the goldens
  goldens replay --tag core --device cpu  # or try this, if you have no NPU"""
_EPILOG = """\
exit status:
  0  checked and right
  1  checked and wrong, or a difference was found
  2  could not check

Run `goldens COMMAND --help` to see the flags of a command."""


def parse(arguments: list[str]) -> argparse.Namespace:
    """Parse a command line, given without the program's name. The result's ``run`` is the command's function.

    Raises ``GoldensError`` for an unknown command. Raises ``SystemExit`` after `--help` or `--version`, and with status
    2 for other bad usage. With no arguments it prints the help on standard error, and exits 2.
    """
    parser, parsers = build()
    if not arguments:
        parser.exit(2, parser.format_help())
    if arguments[0] not in parsers:
        if not arguments[0].startswith("-"):
            raise GoldensError(f"unknown command '{arguments[0]}'; {suggestion_for(arguments[0], parsers)}")
        parser.parse_args(arguments)  # exits for --help and --version
        parser.error("put the command first, and its flags after it")
    name, rest = arguments[0], arguments[1:]
    if name == "show":
        rest = _join_split_index(rest)
    # Flags and positional arguments may come in any order, except in `capture`, which ends with a script's arguments.
    return parsers[name].parse_args(rest) if name == "capture" else parsers[name].parse_intermixed_args(rest)


def _join_split_index(arguments: list[str]) -> list[str]:
    """Return ``arguments`` with the value of `--index` in one piece. A shell splits `--index [2, 40]` at each space."""
    joined: list[str] = []
    for argument in arguments:
        is_after_index = joined[-2:-1] == ["--index"] or (joined and joined[-1].startswith("--index="))
        if is_after_index and joined[-1].endswith(",") and argument[:1].isdigit():
            joined[-1] += argument
        else:
            joined.append(argument)
    return joined


def build() -> tuple[Parser, dict[str, Parser]]:
    """Return the top-level parser, and the parser of each command by the command's name."""
    parser = Parser(
        prog="goldens",
        usage="goldens [-h] [--version] COMMAND ...",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"goldens {__version__}")
    # argparse can list the commands only as one flat list. So that list is hidden, and the description has the groups.
    subparsers = parser.add_subparsers(prog="goldens", metavar="COMMAND", required=True, help=argparse.SUPPRESS)
    for run, arguments in _COMMANDS.items():
        name = run.__name__.removesuffix("_cases")  # the function of `list` is `list_cases`
        command = subparsers.add_parser(name, description=run.__doc__, allow_abbrev=False)
        command.set_defaults(run=run)
        for add in arguments:
            add(command)
    parser.description = f"{_INTRODUCTION}\n\n{_grouped_commands(subparsers.choices)}"
    return parser, subparsers.choices


def _grouped_commands(parsers: dict[str, Parser]) -> str:
    """Return the list of commands for `goldens --help`: each group's heading, then one line for each command."""
    sections = []
    for heading, names in GROUPS.items():
        lines = [f"{heading}:"]
        for name in names:
            summary = (parsers[name].description or "").partition("\n")[0]
            lines.append(f"  {name:10} {summary}")
        sections.append("\n".join(lines))
    return "\n\n".join(sections)


def _flag(*names: str, **settings: Any) -> Argument:
    """Return a function that calls ``add_argument`` with these arguments on the parser that it is given."""
    return lambda parser: parser.add_argument(*names, **settings)


def _switch(name: str, help_text: str) -> Argument:
    """Define a flag that takes no value."""
    return _flag(name, action="store_true", help=help_text)


def _repeated(name: str, metavar: str, help_text: str, **settings: Any) -> Argument:
    """Define a flag that may be given many times. Its values are collected in a list."""
    return _flag(name, action="append", default=[], metavar=metavar, help=f"{help_text} (repeatable)", **settings)


def _number(name: str, metavar: str, default: float, help_text: str) -> Argument:
    """Define a flag that takes a number of the same type as ``default``."""
    return _flag(name, type=type(default), default=default, metavar=metavar, help=f"{help_text} (default {default:g})")


# Arguments that several commands share.
_STORE = (
    _flag(
        "--store",
        metavar="PATH",
        help="the store's folder, or a bundle to read (default $GOLDENS_STORE, or else ./golden_store)",
    ),
    _flag("--baseline", metavar="NAME", help="the named set of goldens to use (default main)"),
)
_SELECT = (
    _flag("select", nargs="*", metavar="SELECT", help="suite names, case names (* is a wildcard) or hash prefixes"),
    _repeated("--tag", "TAG", "take only the cases that have this tag"),
)
_CASE = _flag("case", metavar="CASE", help="a case's name or hash prefix")
_IMPORT = _repeated("--import", "MODULE", "first import this module, such as a library of custom ops", dest="imports")
_JOBS = _flag("-j", "--jobs", type=int, metavar="N", help="the number of worker processes (default: as many as fit)")
_RAY = _flag(
    "--ray",
    nargs="?",
    const="",
    metavar="ADDRESS",
    help="run on this Ray cluster; with no address, use $RAY_ADDRESS or start a local cluster",
)
_DEVICE = _flag(
    "--device",
    default="npu",
    help="npu (default), cuda, cpu, or a device that another package adds; choose cards as in npu:0,1",
)
_BACKEND = _flag("--backend", default="inductor", metavar="NAME", help="a torch.compile backend (default inductor)")
_IMPL = _repeated("--impl", "OP=FILE.py:FUNCTION", "run your own FUNCTION in place of OP")
_ALLOW_CODE = _switch("--allow-code", "allow the Python code in a bundle to run; only for a bundle that you trust")
_JSON = _switch("--json", "print one line of JSON for each case")
_ALL = _switch("--all", "print everything; do not shorten long lists")
_REPORTS = tuple(
    _flag(f"--{name}", metavar="FILE", help=f"write {report.label} report") for name, report in FORMATS.items()
)
_NEW_SUITE = (
    _flag("--suite", required=True, metavar="NAME", help="the name of the suite to write"),
    _switch("--force", "replace the suite if it exists"),
)
_ANY_SOC = _switch("--any-soc", "also run the cases that are marked for other chips")
_COMPILE_CACHE = _flag(
    "--compile-cache",
    metavar="DIR",
    help="keep compiled code here for later runs, or 'off' (default $GOLDENS_COMPILE_CACHE, or ~/.cache/goldens)",
)
# For `repro` and `shrink`. These flags have no defaults here, so that `--run` can supply the values.
_RUN_SETTINGS = (
    _flag("--run", dest="run_file", metavar="RUN", help="use the device, mode, kernel and imports of this run file"),
    _flag("--device", help="the device to run on (default npu, or that of --run)"),
    _flag("--backend", metavar="NAME", help="a torch.compile backend (default inductor, or that of --run)"),
    _flag("--repeat", type=int, metavar="N", help="run and check the call N times (default 1, or that of --run)"),
    *(_IMPL, _IMPORT, _ALLOW_CODE),
)
_RUN_FILES = _flag(
    "runs", nargs="+", metavar="RUN", help="a run file that `replay` wrote, or the files of all its shards"
)
_OP = _repeated("--op", "NAME", "take only this op; * is a wildcard")

# Each command's function, and its arguments in the order of its help.
_COMMANDS: dict[Callable[[argparse.Namespace], int], tuple[Argument, ...]] = {
    stores.init: (*_STORE, _switch("--empty", "create the store with no suites")),
    stores.record: (
        *(*_SELECT, *_STORE),
        _switch("--refresh", "also recompute the existing goldens, and report any that changed"),
        _switch("--accept", "replace a golden even if its result has changed"),
        _switch("--check", "write nothing; exit 1 if a golden is missing, stale or changed"),
        _number("--timeout", "SECONDS", options.RECORD_TIMEOUT, "the time limit for each case"),
        *(_IMPORT, _JOBS, _RAY, _ALL),
    ),
    runs.replay: (
        *(*_SELECT, *_STORE, _DEVICE),
        _repeated("--mode", "MODES", "eager, compiled or dynamic, joined by commas; default eager,compiled"),
        _BACKEND,
        _flag("--out", metavar="RUN.jsonl", help="the run file to write (default: a new file in goldens-runs/)"),
        _number("--timeout", "SECONDS", options.REPLAY_TIMEOUT, "the time limit for each case"),
        *(*_REPORTS, _IMPL, _IMPORT, _ALLOW_CODE),
        _ANY_SOC,
        _flag("--dump", metavar="PATH", help="run nothing, and judge the results in this folder from msprobe"),
        _number("--repeat", "N", 1, "run and check each call N times, to find races"),
        _switch("--time", "measure the time of each call that passes; uses one worker for each card"),
        _switch("--resume", "continue the interrupted run in --out, or else the latest run in goldens-runs/"),
        _flag(
            "--shard", default="1/1", metavar="I/N", help="split the cases into N parts of similar cost, and run part I"
        ),
        _COMPILE_CACHE,
        _number(
            "--keep-outputs",
            "MB",
            options.KEEP_MEGABYTES,
            "save up to this many MB of failing outputs beside the run file",
        ),
        *(_JOBS, _RAY, _ALL),
    ),
    stores.list_cases: (*_SELECT, *_STORE, _JSON),
    stores.show: (
        *(_CASE, *_STORE),
        _flag("--index", metavar="I,J,...", help="show the error bound of this element, such as 2,40 or '[2, 40]'"),
    ),
    stores.verify: _STORE,
    runs.diff: (
        _flag(
            "sides",
            nargs="+",
            metavar="A B",
            help="the old side and the new side: two run files, or two of STORE, STORE@BASELINE or a bundle",
        ),
        _switch("--fail-slower", "exit 1 if a kernel is slower, and 2 if no times can be compared"),
        *(*_STORE, _JSON, *_REPORTS, _ALL),
    ),
    runs.report: (_RUN_FILES, _switch("--json", "print one line of JSON for each likely cause"), *_REPORTS, _ALL),
    runs.history: (
        _flag("runs", nargs="+", metavar="RUN", help="run files, oldest first, or a folder of them"),
        _flag("--html", metavar="FILE", help="write an HTML page that shows each case in each run"),
        *(_JSON, _ALL),
    ),
    runs.excuse: (
        *(_RUN_FILES, *_STORE),
        _flag("--reason", metavar="TEXT", help="why the team accepts these failures"),
        _repeated("--cause", "ID", "excuse only the failures of this cause, which `report` shows", dest="causes"),
        _switch("--prune", "remove the rules that `excuse` added earlier and that no longer apply"),
        _switch("--dry-run", "only show what would change"),
        _ALL,
    ),
    runs.repro: (
        *(_CASE, *_STORE),
        _flag("-o", "--out", metavar="DIR", help="the folder to write (default repro-HASH)"),
        *_RUN_SETTINGS,
        _flag("--mode", help="eager (default), compiled or dynamic"),
    ),
    stores.pack: (
        *(*_SELECT, *_STORE),
        _flag("-o", "--out", required=True, metavar="FILE", help="the bundle to write"),
        _flag(
            "--since",
            metavar="OLD",
            help="write a smaller update, with only what the earlier bundle or update OLD does not have",
        ),
    ),
    runs.doctor: (_DEVICE, _BACKEND, _IMPORT),
    stores.baselines: (
        *_STORE,
        _flag("--remove", metavar="NAME", help="remove this baseline; `goldens gc` then deletes its unused goldens"),
    ),
    stores.gc: (*_STORE, _switch("--dry-run", "only show what would be deleted")),
    cases.capture: (
        *(*_STORE, *_NEW_SUITE, _OP),
        _flag("--dump", metavar="PATH", help="take every call in this folder from msprobe, in place of a script"),
        _flag(
            "--level",
            choices=options.CAPTURE_LIMITS,
            default="op",
            help="make cases from op calls (default) or from module calls",
        ),
        _repeated(
            "--module", "PATH", "take only this module and the modules inside it; * is a wildcard", dest="modules"
        ),
        _flag(
            "--limit",
            type=int,
            metavar="N",
            help="the most cases for each op (default 64), or calls for each module (default 4)",
        ),
        _flag(
            "--max-stored",
            type=float,
            metavar="MB",
            help="use random values in place of a floating-point tensor larger than this "
            "(default 256 at op level, no limit at module level)",
        ),
        _number(
            "--max-size",
            "MB",
            options.CAPTURE_MEGABYTES,
            "write nothing if all the inputs and results together are larger than this",
        ),
        _flag(
            "script",
            nargs=argparse.REMAINDER,
            metavar="-- SCRIPT.py [ARGS]",
            help="the script to run; for a module, write -- -m MODULE [ARGS]",
        ),
    ),
    cases.opinfo: (
        *(*_STORE, *_NEW_SUITE, _OP),
        _repeated("--dtype", "NAME", "make cases of this dtype; default float32"),
        _switch("--grad", "also check gradients, for the ops that have them"),
        _flag("--limit", type=int, metavar="N", help="the most cases for each op and dtype (default: no limit)"),
        *(_JOBS, _ALL),
    ),
    cases.adopt: (
        _flag("paths", nargs="+", metavar="PATH", help="test files, or folders of them"),
        *(*_STORE, *_NEW_SUITE),
        _switch("--json", "print one line of JSON for each test"),
        _number("--timeout", "SECONDS", options.ADOPT_TIMEOUT, "the time limit for each test"),
        _number("--limit", "N", options.ADOPT_LIMIT, "the most parameter sets to run for each pytest test"),
        *(_JOBS, _ALL),
    ),
    cases.generate: (
        *(*_STORE, *_NEW_SUITE, _OP),
        _repeated("--from", "SELECT", "vary these cases of the store, instead of OpInfo's samples", dest="selects"),
        _repeated("--dtype", "NAME", "make cases of this dtype; default: every dtype that the op takes"),
        _repeated("--without", "KIND", "make no such cases: gradients, model-sizes, far-offsets, errors or neighbours"),
        _number("--limit", "N", options.GENERATE_LIMIT, "the most cases for each op"),
        _flag("--programs", type=int, metavar="N", help="write N programs of several ops each, to test a compiler"),
        _number("--seed", "N", 0, "the random seed; another seed gives other cases"),
        _number("--timeout", "SECONDS", options.GENERATE_TIMEOUT, "the time limit for trying each varied call"),
        *(_IMPORT, _JOBS, _ALL),
    ),
    cases.shrink: (
        *(_CASE, *_STORE, *_NEW_SUITE, *_RUN_SETTINGS),
        _repeated("--mode", "MODES", "use the first of these modes in which the case fails; default eager,compiled"),
        _flag("--into", metavar="PATH", help="the store for the new suite, if --store is a bundle"),
        _number(
            "--time-limit", "SECONDS", options.SHRINK_SECONDS, "stop after this time, and keep the smallest case so far"
        ),
        _number("--timeout", "SECONDS", options.REPLAY_TIMEOUT, "the time limit for each attempt"),
        *(_ANY_SOC, _COMPILE_CACHE),
        _flag(
            "-j", "--jobs", type=int, metavar="N", help="ignored, because each attempt depends on the previous attempt"
        ),
    ),
}
