"""What the commands share: printing, and reading their arguments."""

from __future__ import annotations

import sys
from argparse import Namespace
from collections.abc import Iterable
from typing import Any

from goldens.report import table
from goldens.store.store import Store

_MAX_LINES = 30


def print_lines(lines: Iterable[str], errors: bool = False) -> None:
    """Print ``lines`` with control characters escaped: to standard error if ``errors``, else to standard output."""
    for line in lines:
        print(table.printable(line), file=sys.stderr if errors else sys.stdout)
    sys.stdout.flush()


def truncated(lines: list[str], show_all: bool) -> list[str]:
    """Return the first ``_MAX_LINES`` of ``lines`` and a count of the rest, or all of them if ``show_all``."""
    hidden = 0 if show_all else len(lines) - _MAX_LINES
    return [*lines[:_MAX_LINES], f"... and {hidden:,} more; --all shows each"] if hidden > 0 else lines


def open_store(args: Namespace) -> Store:
    return Store(args.store, args.baseline)


def pick_arguments(args: Namespace, names: str) -> dict[str, Any]:
    """Return the arguments with these space-separated ``names``, as keyword arguments for a workflow."""
    return {name: getattr(args, name) for name in names.split()}
