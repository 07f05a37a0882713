"""How long work tells its caller where it stands."""


class Progress:
    """Says nothing. Commands show a bar on a terminal, and plain lines in a log."""

    def begin(self, label: str, total: int) -> None:
        pass

    def advance(self, count: int = 1) -> None:
        pass

    def say(self, line: str) -> None:
        pass


SILENT = Progress()
