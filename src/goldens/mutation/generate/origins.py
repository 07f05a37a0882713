"""Finding the ops that ``goldens generate`` works on, and the valid calls from which each op's cases start.

The calls come from OpInfo (PyTorch's database of ops and sample inputs), from the cases in a store, or from guesses by
an op's schema.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from goldens.errors import GoldensError, Unrecordable, suggestion_for
from goldens.model import rejections
from goldens.model.aliases import find_replacement
from goldens.model.case import CaseData
from goldens.model.ops import UNUSABLE_OP, short_name
from goldens.model.patterns import compile_wildcard
from goldens.model.tasks import Blob, Died, Evaluated, MatchedNames, NamesTask, Refused, SamplesTask, Source
from goldens.model.traits import GENERATED_TAG
from goldens.mutation.generate.guesses import guess_calls
from goldens.mutation.generate.model_sizes import MAX_MODEL_ELEMENTS
from goldens.mutation.mutable_call import MutableCall, mutable_call_of
from goldens.mutation.validator import Validator
from goldens.store.golden_file import read_input
from goldens.store.store import Store, input_file
from goldens.suites.catalog import load_suite, suite_files
from goldens.suites.selection import Selection
from goldens.workers.clients import WorkerClient

_MAX_CASES_READ = 200  # for each op; the smallest cases are read first
_MAX_BYTES_READ = 1 << 30


@dataclass
class Origin:
    """One op to generate cases for, and the source of its valid calls."""

    name: str  # the start of the generated cases' names
    load_calls: Callable[[WorkerClient], list[MutableCall]]  # loads the valid calls, with a worker if it needs one
    only_in_place: bool = False  # the calls must be changed to the op's in-place version
    code: Source | None = None  # the Python suite that defines the functions that the calls use
    suites: frozenset[str] = frozenset()  # the store's suites that the calls come from
    is_guessed: bool = False  # the calls are guessed from the op's schema


def find_in_opinfo(client: WorkerClient, store: Store, patterns: Sequence[str]) -> list[Origin]:
    """Return an origin for each op that ``patterns`` match in OpInfo, sorted by name. No patterns means every op.

    For a name such as ``add_``, OpInfo's ``add`` is used in place if OpInfo has only that. An op that OpInfo lacks is
    looked up in ``store``, and then among all ops that have a schema. Raise ``GoldensError`` if a pattern matches
    nothing, or if OpInfo cannot be loaded.
    """
    out_of_place = {
        pattern: pattern.removesuffix("_")
        for pattern in patterns
        if pattern.endswith("_") and not pattern.endswith("__")
    }
    answer = client.ask(NamesTask([*(patterns or ["*"]), *out_of_place.values()]))
    if not isinstance(answer, MatchedNames):
        assert isinstance(answer, (Refused, Died))
        raise GoldensError(answer.message)
    found: dict[str, Origin] = {}
    for pattern in patterns or ["*"]:
        new = [Origin(name, partial(_opinfo_calls, name)) for name in answer.names[pattern]]
        if not new and pattern in out_of_place:
            new = [
                Origin(f"{name}_", partial(_opinfo_calls, name), True) for name in answer.names[out_of_place[pattern]]
            ]
        new = new or _origins_from_cases(store, Selection(), [pattern], uses_generated=not answer.with_schema[pattern])
        new = new or [
            Origin(_label(op), partial(_guessed_calls, op), is_guessed=True) for op in answer.with_schema[pattern]
        ]
        if not new:
            raise GoldensError(
                f"neither torch nor the store has an op '{pattern}'; {suggestion_for(pattern, answer.known)} "
                "(load an extension's ops with --import)"
            )
        found |= {origin.name: origin for origin in new}
    return [found[name] for name in sorted(found)]


def _opinfo_calls(name: str, client: WorkerClient) -> list[MutableCall]:
    """Return OpInfo's sample calls of the op ``name``. Raise ``Unrecordable`` if it has none that can be used."""
    answer = client.ask(SamplesTask(name))
    if not isinstance(answer, Evaluated):
        assert isinstance(answer, (Refused, Died))
        raise Unrecordable(rejections.UNRECORDABLE, answer.message)
    if not answer.cases:
        raise Unrecordable(rejections.UNRECORDABLE, "OpInfo has no sample of it that is a plain call on plain data")
    files = answer.inputs
    return [
        mutable_call_of(case, lambda digest: read_input(Blob(input_file(digest), data=files[digest]), digest))
        for case in answer.cases
    ]


def _guessed_calls(op: str, client: WorkerClient) -> list[MutableCall]:
    """Return calls of ``op`` that are guessed from its schema. Raise ``Unrecordable`` if none is valid."""
    return guess_calls(op, Validator(client, None, MAX_MODEL_ELEMENTS))


def find_in_store(store: Store, selects: Sequence[str], patterns: Sequence[str]) -> list[Origin]:
    """Return an origin for each op among the store's cases that ``selects`` (the ``--from`` terms) choose.

    ``patterns``, if any, limit the ops. Raise ``GoldensError`` if a term or a pattern matches nothing.
    """
    selection = Selection(selects)
    found = _origins_from_cases(store, selection, patterns)
    selection.check()
    for pattern in patterns:
        if not _origins_from_cases(store, Selection(selects), [pattern]):
            raise GoldensError(f"no case that --from selects has the op '{pattern}'; see `goldens list`")
    return found


def _origins_from_cases(
    store: Store, selection: Selection, patterns: Sequence[str], uses_generated: bool = True
) -> list[Origin]:
    """Group the selected cases by op, and return an origin for each op that matches ``patterns`` (all, if empty).

    Without ``uses_generated``, the cases that ``generate`` wrote earlier are ignored.
    """
    by_op: dict[str, list[CaseData]] = defaultdict(list)
    code: dict[str, Source | None] = {}
    for name, file in suite_files(store).items():
        if not selection.may_select_from(name):
            continue
        suite = load_suite(store, name, file)
        if suite.stale and selection.terms:
            raise GoldensError(
                f"{suite.label} is new or has changed, so its cases are not known; run `goldens record {name}`"
            )
        for case in selection.pick(suite.cases):
            if GENERATED_TAG in case.tags and not uses_generated:
                continue
            if case.op != UNUSABLE_OP and (not patterns or any(matches_op(pattern, case.op) for pattern in patterns)):
                by_op[case.op].append(case)
                code |= {case.op: suite.source} if case.uses_code else {}
    return [
        Origin(
            _label(op),
            partial(_calls_from_cases, store, cases),
            False,
            code.get(op),
            frozenset(case.suite for case in cases),
        )
        for op, cases in sorted(by_op.items())
    ]


def _label(op: str) -> str:
    """Return the name of ``op`` as it appears in the names of generated cases."""
    return op.replace(":", ".").removeprefix("torch.")


def matches_op(pattern: str, op: str) -> bool:
    """Return whether the wildcard ``pattern`` matches ``op`` by its full name, a shorter name or an alias."""
    names = (op, op.removeprefix("torch."), short_name(op))
    return any(map(compile_wildcard(pattern).fullmatch, names)) or (
        "." in pattern and bool(find_replacement(op, [pattern]))
    )


def _calls_from_cases(store: Store, cases: list[CaseData], client: WorkerClient) -> list[MutableCall]:
    """Load the smallest valid ``cases`` as calls: at least one, and more up to the limits on their count and bytes.

    The calls lose their ``batch``, since a variation may make the rows depend on each other.
    ``client`` is not used. It is there because ``Origin.load_calls`` takes it.
    """
    calls: list[MutableCall] = []
    total_bytes = 0
    valid = (case for case in cases if not case.call.raises)
    for case in sorted(valid, key=lambda case: (case.input_bytes, case.hash))[:_MAX_CASES_READ]:
        total_bytes += case.input_bytes
        if not calls or total_bytes <= _MAX_BYTES_READ:
            call = mutable_call_of(case, lambda digest: read_input(store.files.blob(input_file(digest)), digest))
            calls.append(replace(call, batch=None))
    return calls


def code_of(origins: Sequence[Origin]) -> Source | None:
    """Return the Python suite whose functions the origins use, or None. Raise ``GoldensError`` if there are several."""
    sources = sorted({origin.code for origin in origins if origin.code}, key=lambda source: source.path)
    if len(sources) > 1:
        raise GoldensError(
            f"the cases use functions of both {sources[0].path} and {sources[1].path}; generate from one at a time"
        )
    return next(iter(sources), None)
