"""Writes a ``Table`` (a run or a diff; see table.py) as a JUnit, Markdown, CSV or HTML file.

To add a format, write a function that takes a table and yields pieces of text, and add a line to ``FORMATS``. Reports
are often sent to other people, so secrets and the user's home folder are removed from their text.
"""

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

from goldens.model.causes import Cause
from goldens.model.redaction import redact
from goldens.model.results import HISTOGRAM_EDGES
from goldens.report.table import Row, Table, cause_details, causes_heading, printable
from goldens.store.writer import atomic_write, check_replaceable, lock_output

_MAX_MARKDOWN_ROWS, _MAX_MARKDOWN_CAUSES = 500, 50
_BEGINNING_BYTES = 1024  # how much of an existing file is read, to check that it is a report
# A regular expression for the start of the HTML pages, including the page of `goldens history`.
PAGE_BEGINNING = rb"<!doctype html>.*<title>goldens( history)?</title>\s+<style>"
_PAGE_FOLDER = Path(__file__).with_name("page")


def _sanitized(text: str) -> str:
    """Return ``text`` with secrets and the home folder removed, and with control characters escaped."""
    return printable(redact(text))


def _sentences(table: Table) -> dict[tuple[str, str], str]:
    """Return the sentence about the likely cause of each failure in ``table``, by its case and mode."""
    sentences: dict[tuple[str, str], str] = {}
    for cause in table.causes:
        sentences |= dict.fromkeys(cause.results, cause.sentence)
    return sentences


def _cause_parts(cause: Cause) -> tuple[str, str, str]:
    """Return what a report says about ``cause``: its sentence, its counts and smallest case, and its command."""
    return cause.sentence, cause_details(cause), cause.repro


def _heading(table: Table) -> str:
    """Return the heading of the causes in ``table``. Those of a diff are of its new failures."""
    return causes_heading(table.causes, "new" * (table.heading == "change"))


def junit(table: Table) -> Iterator[str]:
    """Yield ``table`` as JUnit XML, with one test case for each row.

    Each problem of the run as a whole becomes a test case with an error, so that no viewer shows such a run as passing.
    """
    problem_rows = [
        Row(f"run/problem {number}", "error", "unchecked", message=text)
        for number, text in enumerate(table.problems, 1)
    ]
    kinds = Counter(map(_junit_element, table.rows())) + Counter(error=len(problem_rows))
    totals = (
        f'tests="{kinds.total()}" failures="{kinds["failure"]}" errors="{kinds["error"]}" skipped="{kinds["skipped"]}"'
    )
    yield f'<?xml version="1.0" encoding="UTF-8"?>\n<testsuites {totals}>\n<testsuite name="{table.title}" {totals}>\n'
    properties = (
        f"<property name={_xml_attribute(key)} value={_xml_attribute(value)}/>" for key, value in table.facts.items()
    )
    causes = (
        f'<property name="cause {number}" value={_xml_attribute("; ".join(_cause_parts(cause)))}/>'
        for number, cause in enumerate(table.causes, 1)
    )
    yield f"<properties>{''.join(causes)}{''.join(properties)}</properties>\n"
    sentences = _sentences(table)
    for row in (row for rows in (table.rows(), problem_rows) for row in rows):
        name = row.case + f" ({row.mode})" * bool(row.mode)
        suite = row.case.partition("/")[0]
        yield f'<testcase classname={_xml_attribute(suite)} name={_xml_attribute(name)} time="{row.seconds}">'
        if row.catches is not None:
            yield f'<properties><property name="catches" value="{row.catches}"/></properties>'
        if element := _junit_element(row):
            cause = [f"likely cause: {sentence}"] if (sentence := sentences.get((row.case, row.mode))) else []
            first_line = row.message.partition("\n")[0]
            text = "\n".join([row.message, *cause, *row.notes, row.log]).strip()
            yield f'<{element} type="{row.label}" message={_xml_attribute(first_line or row.label)}>'
            yield f"{escape(_sanitized(text))}</{element}>"
        yield "</testcase>\n"
    yield "</testsuite>\n</testsuites>\n"


def _junit_element(row: Row) -> str:
    """Return the JUnit element for the outcome of ``row``: "error", "failure", "skipped", or "" for a pass."""
    if row.is_problem:
        return "error" if row.level == "unchecked" or row.label in ("error", "crash", "timeout") else "failure"
    return "skipped" if row.label in ("skip", "xfail") else ""


def _xml_attribute(text: str) -> str:
    """Return ``text`` as a quoted XML attribute value, with secrets removed."""
    return quoteattr(_sanitized(text))


def markdown(table: Table) -> Iterator[str]:
    """Yield ``table`` as Markdown: the verdict, the likely causes, the findings, the environment, and then the rows.

    Rows that passed or did not change are left out. Problems come first, and at most 500 rows are listed.
    """
    yield f"# {table.title}\n\n**{table.verdict}**\n\n"
    if table.causes:
        yield f"{_heading(table)}\n\n"
    for number, cause in enumerate(table.causes[:_MAX_MARKDOWN_CAUSES], 1):
        sentence, details, command = _cause_parts(cause)
        yield f"{number}. {_escape_markdown(sentence)}<br>{_escape_markdown(details)}\n\n"
        # Four more spaces make a block of code, which needs no escaping. Not every renderer sees that, so a command
        # that could be read as HTML is written as escaped text.
        text = _escape_markdown(command) if "<" in command else "    " + _sanitized(command).replace("\n", " ")
        yield f"{' ' * len(f'{number}. ')}{text}\n\n"
    if (rest := len(table.causes) - _MAX_MARKDOWN_CAUSES) > 0:
        yield f"And {rest:,} smaller groups, which the HTML report lists.\n\n"
    yield from (f"- {_escape_markdown(text)}\n" for text in table.problems + table.findings)
    if table.policy_lines:  # a code block needs no escaping, and none of these lines can close the block
        yield "\n```toml\n" + "".join(f"{_sanitized(line)}\n" for line in table.policy_lines.splitlines()) + "```\n"
    yield "\n| | |\n|---|---|\n"
    yield from (f"| {_escape_markdown(key)} | {_escape_markdown(value)} |\n" for key, value in table.facts.items())
    listed = 0
    for wants_problems in (True, False):
        for row in table.rows():
            if row.is_problem == wants_problems and row.label not in ("pass", "identical", "unchanged"):
                listed += 1
                if listed == 1:
                    yield f"\n| {table.heading} | case | mode | details |\n|---|---|---|---|\n"
                if listed <= _MAX_MARKDOWN_ROWS:
                    details = "<br>".join(map(_escape_markdown, [*row.message.splitlines(), *row.notes]))
                    yield f"| {row.label} | {_escape_markdown(row.case)} | {row.mode} | {details} |\n"
    if listed > _MAX_MARKDOWN_ROWS:
        yield f"\nAnd {listed - _MAX_MARKDOWN_ROWS:,} more, which the HTML and CSV reports list.\n"


def _escape_markdown(text: str) -> str:
    """Return ``text`` on one line, with secrets removed, and escaped so that it forms no Markdown, HTML or link."""
    return re.sub(r"[\\`*_\[\]|~$!@#]|(?<=\w):(?=//)", r"\\\g<0>", escape(_sanitized(text))).replace("\n", " ")


def comma_separated(table: Table) -> Iterator[str]:
    """Yield the lines of ``table`` as CSV: a header, each row, and an "error" line for each problem of the run."""

    def line(*cells: object) -> str:
        """Return ``cells`` as one line of CSV."""
        buffer = io.StringIO()
        # A spreadsheet would run a cell that starts like a formula. A leading apostrophe prevents that.
        safe = (
            "'" * cell.lstrip(" ").startswith(tuple("=+-@\t")) + _sanitized(cell) if isinstance(cell, str) else cell
            for cell in cells
        )
        csv.writer(buffer).writerow(safe)
        return buffer.getvalue()

    sentences, last_columns = _sentences(table), ("message", "notes", "catches", "time", "cause")
    yield line("case", "mode", "op", "dtype", table.heading, "score", "seconds", *last_columns)
    for row in table.rows():
        details = row.message, "\n".join(row.notes), row.catches, row.time, sentences.get((row.case, row.mode), "")
        yield line(row.case, row.mode, row.op, row.dtype, row.label, row.score, row.seconds, *details)
    yield from (line("", "", "", "", "error", None, None, problem, "", None, None, "") for problem in table.problems)


def split_template(page: str, styles: Sequence[str], scripts: Sequence[str]) -> list[str]:
    """Return the text before and the text after the place for the data in an HTML template.

    ``page``, ``styles`` and ``scripts`` name files in the folder page/. The styles and scripts are put inside the
    template, so that the report is one file that works offline.
    """

    def joined(names: Sequence[str]) -> str:
        return "".join((_PAGE_FOLDER / name).read_text(encoding="utf-8") for name in names)

    return joined([page]).replace("/*STYLE*/", joined(styles)).replace("/*SCRIPT*/", joined(scripts)).split("/*DATA*/")


def embedded_json(value: object) -> str:
    """Return ``value`` as JSON for a ``<script>`` element.

    Secrets are removed, and "<" is escaped so that the data cannot end the element.
    """
    return redact(msgspec.json.encode(value).decode()).replace("<", "\\u003c")


def page_causes(causes: Sequence[Cause], heading: str, has_ids: bool = False) -> dict[str, object]:
    """Return ``causes`` as page/causes.js reads them. ``has_ids`` says that `excuse` takes their ids."""
    items = [
        {"sentence": cause.sentence, "details": f"cause {cause.id}: " * has_ids + cause_details(cause)}
        | {"repro": cause.repro, "explained": cause.is_explained, "results": cause.results}
        for cause in causes
    ]
    return {"heading": heading, "items": items}


def html(table: Table) -> Iterator[str]:
    """Yield ``table`` as one HTML page. The table is embedded as JSON, and page/page.js draws it in the browser."""
    before, after = split_template("page.html", ["page.css"], ["common.js", "causes.js", "page.js", "tree.js"])
    summary = {key: value for key, value in vars(table).items() if key != "rows"}
    summary["causes"] = page_causes(table.causes, _heading(table), has_ids=table.heading == "status")
    yield f'{before}{{"summary":{embedded_json(summary)},"edges":{embedded_json(HISTOGRAM_EDGES)},"rows":['
    yield from (",\n" * bool(index) + embedded_json(row) for index, row in enumerate(table.rows()))
    yield f"]}}{after}"


class ReportFormat(NamedTuple):
    """One format of report file."""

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
def lock_reports(paths: Mapping[str, str | None]) -> Iterator[Callable[[Table], None]]:
    """Lock the report files for the ``with`` block, and give a function that writes a table to all of them.

    ``paths`` maps a key of ``FORMATS`` to a path, or to None if that report is not wanted. Enter the block before the
    work starts, so that a bad path is reported early. Raises ``GoldensError`` as ``lock_report`` does.
    """
    wanted = {name: Path(path) for name, path in paths.items() if path}

    def write(table: Table) -> None:
        for name, path in wanted.items():
            write_text(path, FORMATS[name].render(table))

    with ExitStack() as stack:
        for name, path in wanted.items():
            stack.enter_context(lock_report(path, FORMATS[name].beginning))
        yield write


def lock_report(path: Path, beginning: bytes) -> AbstractContextManager[None]:
    """Return a context manager that makes this command the only writer of the report at ``path``.

    Raises ``GoldensError`` if ``path`` has content that does not start with the regular expression ``beginning``. So
    only an earlier report of the same format is ever replaced. Entering the context raises if another writer has the
    file.
    """

    def is_report(file: Path) -> bool:
        with file.open("rb") as opened:
            return bool(re.match(beginning, opened.read(_BEGINNING_BYTES), re.DOTALL))

    check_replaceable(path, is_report, "a report of that format")
    return lock_output(path)


def write_text(path: Path, parts: Iterable[str]) -> None:
    """Write the joined ``parts`` to ``path`` as UTF-8. The file is replaced atomically."""
    with atomic_write(path) as file:
        file.writelines(part.encode() for part in parts)
