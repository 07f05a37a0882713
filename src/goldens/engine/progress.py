"""The interface through which a long task reports its progress. cli/progress.py has the versions that print."""

from goldens.model.case import CaseData

_BYTES_OF_OVERHEAD = 50_000  # an empty case takes about as long to record as this many more bytes of inputs do


class Progress:
    """Receives a task's progress. This base class ignores it. Subclasses show a bar, or write lines to a log."""

    def begin(self, label: str, total: int, work: int | None = None) -> None:
        """Start a stage that is called ``label`` and has ``total`` steps.

        If some steps take much longer than others, ``work`` is the size of them all, in any unit.
        """

    def advance(self, count: int = 1, work: int | None = None) -> None:
        """Note that ``count`` more steps of the stage are done. ``work`` is their size, if the stage has one."""

    def say(self, line: str) -> None:
        """Show a one-line message at once, such as the name of a case that has just failed."""


SILENT = Progress()


def work_of(case: CaseData) -> int:
    """Return a rough size of the work of recording ``case``, for estimating the time that is left."""
    return case.input_bytes + _BYTES_OF_OVERHEAD
