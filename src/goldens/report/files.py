"""Report files. A new format is a function from a table to text, and a line in FORMATS."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple
from xml.sax.saxutils import escape, quoteattr

import msgspec

from goldens.model.redaction import redact
from goldens.model.results import HISTOGRAM_EDGES
from goldens.report.table import Row, Table, printable
from goldens.store.writer import check_replaceable, claiming, replacing

_MOST_MARKDOWN_ROWS = 500
_BEGINNING_BYTES = 1024
PAGE_BEGINNING = rb"<!doctype html>.*<title>goldens( history)?</title>\s+<style>"
_PAGE = Path(__file__).with_name("page")


def _public(text: str) -> str:
    return printable(redact(text))


def junit(table: Table) -> Iterator[str]:
    """What is wrong with the run as a whole is a test case too, so that no viewer shows such a run as green."""
    whole = [
        Row(f"run/problem {number}", "error", "unchecked", message=text)
        for number, text in enumerate(table.problems, 1)
    ]
    kinds = Counter(map(_junit_element, table.rows())) + Counter(error=len(whole))
    totals = (
        f'tests="{kinds.total()}" failures="{kinds["failure"]}" errors="{kinds["error"]}" skipped="{kinds["skipped"]}"'
    )
    yield f'<?xml version="1.0" encoding="UTF-8"?>\n<testsuites {totals}>\n<testsuite name="{table.title}" {totals}>\n'
    properties = (f"<property name={_quoted(key)} value={_quoted(value)}/>" for key, value in table.facts.items())
    yield f"<properties>{''.join(properties)}</properties>\n"
    for row in (row for rows in (table.rows(), whole) for row in rows):
        name = row.case + f" ({row.mode})" * bool(row.mode)
        yield f'<testcase classname={_quoted(row.case.partition("/")[0])} name={_quoted(name)} time="{row.seconds}">'
        if row.catches is not None:
            yield f'<properties><property name="catches" value="{row.catches}"/></properties>'
        if element := _junit_element(row):
            first, text = row.message.partition("\n")[0], "\n".join([row.message, *row.notes, row.log]).strip()
            yield f'<{element} type="{row.label}" message={_quoted(first or row.label)}>'
            yield f"{escape(_public(text))}</{element}>"
        yield "</testcase>\n"
    yield "</testsuite>\n</testsuites>\n"


def _junit_element(row: Row) -> str:
    if row.is_problem:
        return "error" if row.level == "unchecked" or row.label in ("error", "crash", "timeout") else "failure"
    return "skipped" if row.label in ("skip", "xfail") else ""


def _quoted(text: str) -> str:
    return quoteattr(_public(text))


def markdown(table: Table) -> Iterator[str]:
    yield f"# {table.title}\n\n**{table.verdict}**\n\n"
    yield from (f"- {_plain(text)}\n" for text in table.problems + table.findings)
    if table.policy_lines:  # inside a fence nothing is markup, and no line of these can close it
        yield "\n```toml\n" + "".join(f"{_public(line)}\n" for line in table.policy_lines.splitlines()) + "```\n"
    yield "\n| | |\n|---|---|\n"
    yield from (f"| {_plain(key)} | {_plain(value)} |\n" for key, value in table.facts.items())
    listed = 0
    for problems in (True, False):
        for row in table.rows():
            if row.is_problem == problems and row.label not in ("pass", "identical", "unchanged"):
                listed += 1
                if listed == 1:
                    yield f"\n| {table.heading} | case | mode | details |\n|---|---|---|---|\n"
                if listed <= _MOST_MARKDOWN_ROWS:
                    details = "<br>".join(map(_plain, [*row.message.splitlines(), *row.notes]))
                    yield f"| {row.label} | {_plain(row.case)} | {row.mode} | {details} |\n"
    if listed > _MOST_MARKDOWN_ROWS:
        yield f"\nAnd {listed - _MOST_MARKDOWN_ROWS:,} more, which the HTML and CSV reports list.\n"


def _plain(text: str) -> str:
    return re.sub(r"[\\`*_\[\]|~$!@#]|(?<=\w):(?=//)", r"\\\g<0>", escape(_public(text))).replace("\n", " ")


def comma_separated(table: Table) -> Iterator[str]:
    def line(*cells: object) -> str:
        buffer = io.StringIO()
        # A spreadsheet would run a cell that starts like a formula.
        safe = (
            "'" * it.lstrip(" ").startswith(tuple("=+-@\t")) + _public(it) if isinstance(it, str) else it
            for it in cells
        )
        csv.writer(buffer).writerow(safe)
        return buffer.getvalue()

    yield line("case", "mode", "op", "dtype", table.heading, "score", "seconds", "message", "notes", "catches", "time")
    for row in table.rows():
        details = row.message, "\n".join(row.notes), row.catches, row.time
        yield line(row.case, row.mode, row.op, row.dtype, row.label, row.score, row.seconds, *details)
    yield from (line("", "", "", "", "error", None, None, problem, "", None, None) for problem in table.problems)


def page_around_data(page: str, styles: Sequence[str], scripts: Sequence[str]) -> list[str]:
    """One of the files in `page/` with its styles and scripts inside, cut in two where its data goes."""

    def joined(names: Sequence[str]) -> str:
        return "".join((_PAGE / name).read_text(encoding="utf-8") for name in names)

    return joined([page]).replace("/*STYLE*/", joined(styles)).replace("/*SCRIPT*/", joined(scripts)).split("/*DATA*/")


def as_data(value: object) -> str:
    """JSON that cannot end the element that it stands in."""
    return redact(msgspec.json.encode(value).decode()).replace("<", "\\u003c")


def html(table: Table) -> Iterator[str]:
    before, after = page_around_data("page.html", ["page.css"], ["common.js", "page.js", "tree.js"])
    summary = {key: value for key, value in vars(table).items() if key != "rows"}
    yield f'{before}{{"summary":{as_data(summary)},"edges":{as_data(HISTOGRAM_EDGES)},"rows":['
    yield from (",\n" * bool(index) + as_data(row) for index, row in enumerate(table.rows()))
    yield f"]}}{after}"


class ReportFormat(NamedTuple):
    render: Callable[[Table], Iterator[str]]
    label: str  # for the help of its flag
    beginning: bytes  # a regular expression for how every such report starts


# Each key is a flag of `replay`, `report` and `diff`.
FORMATS = {
    "junit": ReportFormat(junit, "a JUnit XML", rb'<\?xml [^>]*>\s+<testsuites [^>]*>\s+<testsuite name="goldens '),
    "html": ReportFormat(html, "an HTML", PAGE_BEGINNING),
    "markdown": ReportFormat(markdown, "a Markdown", rb"# goldens (replay|diff)\s+\*\*[A-Z ]+: "),
    "csv": ReportFormat(comma_separated, "a CSV", rb"case,mode,op,dtype,(status|change),score,seconds,"),
}


@contextmanager
def reporting(paths: Mapping[str, str | None]) -> Iterator[Callable[[Table], None]]:
    """Claims each report's file before the work starts, and gives what writes them."""
    wanted = {name: Path(path) for name, path in paths.items() if path}

    def write(table: Table) -> None:
        for name, path in wanted.items():
            write_text(path, FORMATS[name].render(table))

    with ExitStack() as stack:
        for name, path in wanted.items():
            stack.enter_context(claimed(path, FORMATS[name].beginning))
        yield write


def claimed(path: Path, beginning: bytes) -> AbstractContextManager[None]:
    """Be the only writer of a report. A file at that path is replaced only if it starts as such a report does."""

    def is_report(file: Path) -> bool:
        with file.open("rb") as opened:
            return bool(re.match(beginning, opened.read(_BEGINNING_BYTES), re.DOTALL))

    check_replaceable(path, is_report, "a report of that format")
    return claiming(path)


def write_text(path: Path, parts: Iterable[str]) -> None:
    with replacing(path) as file:
        file.writelines(part.encode() for part in parts)
