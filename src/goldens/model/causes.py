"""A likely cause of failures, as reports show it. The package runs/causes/ finds them."""

import msgspec


class Cause(msgspec.Struct, omit_defaults=True):
    """Failing results that probably have one cause."""

    id: str  # a digest of `mode` and `cases`, for `excuse --cause`
    claim: str  # what goes wrong and where, with no counts
    evidence: str  # the counts, in `mode`
    mode: str
    cases: list[str]  # the smallest first
    repro: str  # the command that writes a repro folder for the smallest case
    is_explained: bool  # False if nothing is known that sets these cases apart
    also: dict[str, list[str]] = {}  # for each later mode, those of `cases` that fail there in the same way

    @property
    def sentence(self) -> str:
        """The claim with its evidence."""
        return f"{self.claim}: {self.evidence}"

    @property
    def results(self) -> list[tuple[str, str]]:
        """The case and the mode of each failing result."""
        return [(case, mode) for mode, cases in {self.mode: self.cases, **self.also}.items() for case in cases]

    def as_json(self) -> list[dict[str, object]]:
        """Return the lines of `goldens report --json` for this cause, one for each mode."""
        common = {"id": self.id, "explained": self.is_explained, "repro": self.repro}
        sentences = {
            mode: f"{self.claim}: {len(cases):,} of the cases that fail in {self.mode} mode fail in {mode} mode too"
            for mode, cases in self.also.items()
        }
        return [
            {"cause": sentences.get(mode, self.sentence), "mode": mode, "count": len(cases), "smallest": cases[0]}
            | common
            | {"cases": cases}
            for mode, cases in {self.mode: self.cases, **self.also}.items()
        ]
