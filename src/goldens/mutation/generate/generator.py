"""``Generator``: the main loop of ``goldens generate``, which makes the cases of one op.

Each case is a *seed* (a valid call of the op) with a few *variations* (single changes, such as another dtype). The CPU
then checks that the call makes a good case. A *plan* (plans.py) says which variations one kind of case gets. The most
useful cases come first, so a lower limit gives the first cases of a higher limit.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from random import Random
from typing import Any, NamedTuple

from goldens.errors import Unrecordable
from goldens.model import rejections
from goldens.model.ops import is_function_or_program, short_name
from goldens.model.signatures import Signature
from goldens.model.tasks import DryRunResult
from goldens.model.traits import EAGER_ONLY_TAG, GENERATED_TAG, NEIGHBOUR_TAG, SKIP_IF_UNINFORMATIVE_TAG
from goldens.mutation import axes, constraints
from goldens.mutation.contracts.safety import advice
from goldens.mutation.contracts.variations import seed_versions
from goldens.mutation.generate import (
    agreements,
    bounds,
    dtypes,
    gradients,
    guesses,
    layouts,
    neighbours,
    plans,
    refusals,
    seeds,
    sizes,
)
from goldens.mutation.generate.composer import Composer
from goldens.mutation.generate.covering import Coverage
from goldens.mutation.generate.origins import Origin
from goldens.mutation.generate.plans import Plan
from goldens.mutation.generate.variation import Context, Seed, Variation
from goldens.mutation.mutable_call import MutableCall
from goldens.mutation.parameters import parameters_of
from goldens.mutation.roles import main_dtype
from goldens.mutation.validator import SerializedCase, Validator

_TRIVIAL_WEIGHT = 0.05  # for a seed with an empty input, or with only single elements
_LOW_RANK_WEIGHT = 0.12  # in a plan that aims at a model's dtypes, for a seed with fewer axes than others
_TRIES_PER_CASE = 8
_MAX_FAILED_TRIES = 300  # in a row
_MAX_LOST_WORKERS = 40
_MIN_COST_LIMIT = 1000  # costly cases end an op early only if they count as more ordinary cases than this
_TRIES_PER_TURN = 8  # of a plan other than the ordinary one
_MAX_FAILED_TURNS = 3  # in a row; after these, the op gets no more cases of that plan
_MAX_NEIGHBOURS = 6  # that follow one call
_TRIES_TO_BREAK = 8  # changes that are tried on one call, to find one that must be refused
# A call that reads stray memory gets one of these rejection reasons by chance, so all must affect the search alike.
_NONDETERMINISTIC = ("random", "uninitialised", rejections.OVERREADS)
# These rejections are the same on every machine. The others may depend on the last bit of a result, so they must not
# affect the choice of later cases.
_REPRODUCIBLE_REJECTIONS = (
    rejections.RAISES_ON_CPU,
    rejections.TOO_LARGE,
    rejections.OVERLAPS,
    "no unique result",
    *_NONDETERMINISTIC,
)
_MAX_ALWAYS_FAST_SIZE = 256  # an axis up to this size is never blamed for a timeout
_SLOW_SIZE_DIVISOR = 8  # after a timeout, the blamed axis stays below its size divided by this
_MAX_SEED_AXIS = 64
_TAG_BY_KIND = {"error": EAGER_ONLY_TAG, "neighbour": NEIGHBOUR_TAG}


class GeneratedCase(NamedTuple):
    """One generated case, and the variations that were applied to make it."""

    serialized: SerializedCase
    variations: list[Variation]  # without the choice of the seed

    @property
    def tags(self) -> list[str]:
        """The case's tags: those of its variations, and those that tell a replay how to run it.

        The golden was informative here. On another CPU it may just fail to be, and ``record`` then sets it aside.
        """
        kinds = {variation.kind for variation in self.variations}
        marks = [
            GENERATED_TAG,
            SKIP_IF_UNINFORMATIVE_TAG,
            *(tag for kind, tag in _TAG_BY_KIND.items() if kind in kinds),
        ]
        return [*marks, *(tag for variation in self.variations for tag in variation.tags)]


@dataclass
class GenerationResult:
    """The cases that were generated for one op, and a count of the calls that were rejected."""

    cases: list[GeneratedCase] = field(default_factory=list)
    left_out: Counter[str] = field(default_factory=Counter)  # the number of rejected calls, by rejection reason
    examples: dict[str, str] = field(default_factory=dict)  # the first message for each rejection reason
    advice: str = ""  # what a contract would add, if the lack of one limited the cases

    def note_rejection(self, outcome: DryRunResult, chosen: Sequence[Variation] = ()) -> None:
        """Count a rejected call. ``chosen`` is the choice of its seed, followed by its variations."""
        tags = [variation.tags[-1] for variation in chosen[1:]]
        self.left_out[outcome.kind] += 1
        self.examples.setdefault(outcome.kind, outcome.reason.partition("\n")[0] + f" ({' '.join(tags)})" * bool(tags))


class Generator:
    """Generates the cases of one op. Use each instance for one call of ``generate``."""

    def __init__(
        self, validator: Validator, origin: Origin, dtype_names: Sequence[str], without: Sequence[str], random: Random
    ) -> None:
        """Prepare to generate cases of ``origin`` in ``dtype_names``, or in all dtypes if that is empty.

        ``validator`` runs calls on the CPU, and every random choice comes from ``random``. ``without`` lists the kinds
        of case to leave out, from ``plans.KINDS``.
        """
        self._validator, self._origin, self._dtypes, self._random = validator, origin, dtype_names, random
        wanted = [plan for plan in (plans.ORDINARY, *plans.OCCASIONAL) if plan.kind not in without]
        self._has_gradients = plans.GRADIENTS not in without
        self._ordinary, *self._occasional = (
            plan if self._has_gradients else plan.without_gradients() for plan in wanted
        )
        self._coverages: dict[Plan, Coverage] = defaultdict(partial(Coverage, random))
        self._hashes: set[str] = set()
        self._cost = 0.0  # of the cases so far, where an ordinary case costs 1
        self._error_samples: list[MutableCall] = []  # the samples that must raise, and that have no case yet
        self._seeds: list[MutableCall] = []
        self._analysed_seeds: dict[int, Seed] = {}  # by index in `_seeds`
        self._sample_values: dict[str, list[Any]] = defaultdict(list)  # strings and floats, by parameter name
        self._always_equal_axes: set[agreements.AxisPair] = set()
        self._size_limits: dict[str, int] = {}  # by axis label: the least size that would be too slow
        self._result = GenerationResult()

    def generate(self, find_calls: Callable[[], list[MutableCall]], limit: int) -> GenerationResult:
        """Generate up to ``limit`` different cases from the valid calls that ``find_calls`` returns.

        There are fewer if they are costly, if too many tries give no new case, or if too many calls crash or time out.
        There are none if ``find_calls`` raises ``Unrecordable``, which is counted as a rejection.
        """
        try:
            calls = find_calls()
        except Unrecordable as error:
            self._result.note_rejection(DryRunResult(error.kind, str(error)))
            return self._result
        calls = [
            guesses.with_roles_from_names(call, self._validator.signature(call.op)) if self._trusts(call) else call
            for call in calls
        ]
        self._always_equal_axes = agreements.always_equal_axes([call for call in calls if not call.raises])
        self._error_samples = [call for call in calls if call.raises and not self._origin.only_in_place]
        for candidates in seeds.choose_seeds(calls):
            self._add_seed(seed_versions(candidates))
        self._result.advice = next(filter(None, map(advice, calls)), "")
        self._seeds = bounds.mark_unchecked_indices(self._seeds, self._validator)
        cases, failed_tries = self._result.cases, 0
        next_turns, failed_turns = {plan: plan.first for plan in self._occasional}, Counter[Plan]()
        for _ in range(_TRIES_PER_CASE * limit + _MAX_FAILED_TRIES if self._seeds else 0):
            if plan := next((plan for plan, turn in next_turns.items() if turn <= len(cases)), None):
                has_case = self._take_turn(plan)
                failed_turns[plan] = 0 if has_case else failed_turns[plan] + 1
                next_turns[plan] += plan.period
                if failed_turns[plan] == _MAX_FAILED_TURNS:
                    del next_turns[plan]
            else:
                failed_tries = 0 if self._try_plan(self._ordinary) else failed_tries + 1
            lost_workers = sum(self._result.left_out[kind] for kind in rejections.NEED_WORKER_RESTART)
            is_full = len(cases) >= limit or self._cost >= max(limit, _MIN_COST_LIMIT)
            if is_full or failed_tries == _MAX_FAILED_TRIES or lost_workers >= _MAX_LOST_WORKERS:
                break
        del cases[limit:]
        return self._result

    def _trusts(self, call: MutableCall) -> bool:
        """Return whether the op of ``call`` may trust its caller and check very little, as torch's private ops do."""
        is_private = re.match("_[a-z]", short_name(call.op)) and not is_function_or_program(call.op)
        return self._origin.is_guessed or bool(is_private)

    def _add_seed(self, candidates: Sequence[MutableCall]) -> None:
        """Add the first of ``candidates`` that the CPU accepts as a seed, or else count a rejection.

        The candidates are versions of one sample call. Each is tried with shortened axes first. The seed's string and
        float arguments are kept, as values to try in other calls.
        """
        for call in (version for candidate in candidates for version in (*_with_short_axes(candidate), candidate)):
            call = call if self._has_gradients else replace(call, grad=())
            if self._origin.only_in_place:
                call = replace(call, op=self._validator.signature(call.op).in_place or call.op)
            outcome = self._validator.dry_run(call)
            if not outcome.kind and (checked := self._validator.validate(call)[0]).kind == "random":
                outcome = checked  # no variation is likely to make its draws ones that can be judged
            if not outcome.kind:
                self._seeds.append(call)
                for key, parameter in parameters_of(call, self._validator.signature(call.op)).items():
                    value = call.arguments.get(key)
                    if isinstance(value, (str, float)):
                        known_values = self._sample_values[parameter.name]
                        if repr(value) not in map(repr, known_values):
                            known_values.append(value)
                return
        self._result.note_rejection(outcome)

    def _analysed_seed(self, index: int) -> Seed:
        """Return the seed at ``index`` with its analysis, which is done on first use."""
        if index not in self._analysed_seeds:
            self._analysed_seeds[index] = self._analyse(self._seeds[index])
        return self._analysed_seeds[index]

    def _analyse(self, seed: MutableCall) -> Seed:
        """Find by dry runs which axes of ``seed`` resize together and how small they can be, and its inputs' roles."""
        validator = self._validator
        parameters = parameters_of(seed, validator.signature(seed.op))
        equal = agreements.equal_axes(seed) if self._trusts(seed) else self._always_equal_axes
        unchecked = agreements.unchecked_pairs(seed, equal, validator.accepts)
        groups = axes.find_groups(
            seed, parameters, lambda call: agreements.are_equal(unchecked, call) and validator.accepts(call)
        )
        groups += axes.find_counts(seed, parameters, groups, validator.dry_run)
        small_sizes, divisors = sizes.smallest_sizes(seed, groups, validator), dtypes.divisors_of(seed, validator)
        differentiable = gradients.differentiable_inputs(seed, validator) if self._has_gradients else []
        needs_dense = self._trusts(seed) and layouts.ignores_strides(seed, validator)
        return Seed(seed, parameters, groups, small_sizes, divisors, unchecked, differentiable, needs_dense)

    def _take_turn(self, plan: Plan) -> bool:
        """Try a few times to make a case by ``plan``, and return whether one was added."""
        attempts = (self._try_plan(plan) for _ in range(_TRIES_PER_TURN))
        return any(islice((is_added for is_added in attempts if is_added is not None), plan.checks_per_turn))

    def _try_plan(self, plan: Plan) -> bool | None:
        """Try once to make a case by ``plan``, with any neighbours.

        Return whether a new case was added, or None if no call came as far as the full check.
        """
        coverage = self._coverages[plan]
        if plan.kind == plans.ERRORS and self._error_samples and self._random.random() < 0.5:
            return self._try_error_sample(self._error_samples.pop(0), coverage)
        seed_choice = self._choose_seed(plan)
        seed = self._analysed_seed(int(seed_choice.family))
        validator, wanted = self._validator.with_limit(plan.max_elements), self._dtypes_for(seed.call, plan)
        signature = validator.signature(seed.call.op)
        context = Context(seed, signature, validator, wanted, self._sample_values, self._random, self._size_limits)
        composer = Composer(seed_choice, context, coverage, self._note_rejection)
        is_composed = composer.compose(plan)
        if is_composed and plan.kind == plans.ERRORS:
            is_composed = composer.vary(refusals.breaking_variations, refusals.is_documented_refusal, _TRIES_TO_BREAK)
            composer.call = refusals.as_raising(composer.call)
        if not is_composed:
            coverage.note_rejected(seed_choice, [], is_fatal=False)
            return None
        if not self._add_case(composer.call, composer.chosen, validator, coverage):
            return False
        if plan.kind == plans.NEIGHBOURS:
            self._add_neighbours(composer, validator, coverage)
        return True

    def _try_error_sample(self, sample: MutableCall, coverage: Coverage) -> bool:
        """Add the case for one of OpInfo's error inputs, if every device should refuse it. Return whether it was."""
        if self._dtypes and main_dtype(sample) not in ("", *self._dtypes):
            return False
        choices = [Variation(kind, "sample", "", "", partial(sample.with_changes, {})) for kind in ("seed", "error")]
        is_refused = refusals.is_documented_refusal(self._validator.dry_run(replace(sample, raises=None)))
        return is_refused and self._add_case(sample, choices, self._validator, coverage)

    def _add_neighbours(self, composer: Composer, validator: Validator, coverage: Coverage) -> None:
        """Add a chain of cases after the call of ``composer``. Each differs in one thing from the one before it."""
        first_variations = list(composer.chosen)
        for _ in range(_MAX_NEIGHBOURS):
            last_call, composer.chosen = composer.call, list(first_variations)
            last_digest = validator.dry_run(last_call).digest
            # If a change leaves the results as they were, a cache that ignores it does no harm.
            is_varied = composer.vary(
                neighbours.neighbour_variations,
                lambda outcome, last=last_digest: not outcome.kind and (not last or outcome.digest != last),  # type: ignore[misc]
                _TRIES_TO_BREAK,
            )
            if not is_varied or not self._add_case(composer.call, composer.chosen, validator, coverage):
                composer.call = last_call

    def _add_case(self, call: MutableCall, chosen: list[Variation], validator: Validator, coverage: Coverage) -> bool:
        """Check ``call`` fully, and update ``coverage`` with its ``chosen`` variations.

        Add the case and return True, unless the call is rejected or is a case already.
        """
        outcome, serialized = validator.validate(call)
        if outcome.kind in (*_REPRODUCIBLE_REJECTIONS, *rejections.NEED_WORKER_RESTART):
            for index, variation in enumerate(chosen):
                coverage.note_rejected(variation, chosen[:index], outcome.kind == rejections.CRASHES)
        else:  # accepted, or rejected for a reason that may differ between machines
            coverage.note_case(chosen)
        if not serialized:
            self._note_rejection(outcome, chosen)
        elif serialized.case.hash not in self._hashes:
            self._hashes.add(serialized.case.hash)
            self._cost += outcome.cost
            self._result.cases.append(GeneratedCase(serialized, chosen[1:]))
            return True
        return False

    def _note_rejection(self, outcome: DryRunResult, chosen: Sequence[Variation]) -> None:
        """Count a rejected call. If it timed out, keep its long axes shorter in later cases."""
        self._result.note_rejection(outcome, chosen)
        if outcome.kind != rejections.TOO_SLOW:
            return
        for variation in chosen:
            if (
                variation.kind == "size"
                and variation.detail.isdecimal()
                and int(variation.detail) > _MAX_ALWAYS_FAST_SIZE
            ):
                # The work may grow with the square of the size.
                self._size_limits[variation.target] = int(variation.detail) // _SLOW_SIZE_DIVISOR

    def _choose_seed(self, plan: Plan) -> Variation:
        """Choose a seed for ``plan``, and return the choice as a variation whose family is the seed's index.

        That is the first variation of the case, so that pairs of a seed and another variation are covered too.
        """
        highest_rank = max(map(_rank_of, self._seeds))
        options = [
            Variation("seed", str(index), "", "", partial(seed.with_changes, {}), _weight_of(seed, plan, highest_rank))
            for index, seed in enumerate(self._seeds)
        ]
        return self._coverages[plan].best(options, []) or options[0]

    def _dtypes_for(self, seed: MutableCall, plan: Plan) -> Sequence[str]:
        """Return the dtypes to try: the user's, or else all (only the seed's dtype, if it has its own reference).

        Of these, only the plan's are kept, if the seed has one of the plan's dtypes or has no data.
        """
        seed_dtypes = list(filter(None, [main_dtype(seed)]))
        wanted = self._dtypes or (
            seed_dtypes
            if constraints.has_own_reference(seed)
            else list(dict.fromkeys([*dtypes.DTYPE_WEIGHTS, *seed_dtypes]))
        )
        preferred = [dtype for dtype in wanted if dtype in plan.dtypes]
        is_usual = set(seed_dtypes) <= {*plan.dtypes, *dtypes.MODEL_DTYPES}
        return preferred if plan.needs_its_dtypes or (preferred and is_usual) else wanted


def _rank_of(seed: MutableCall) -> int:
    """Return the rank of the first input of ``seed``, or 0 if it has none."""
    return next((len(operand.shape) for operand in seed.inputs.values()), 0)


def _weight_of(seed: MutableCall, plan: Plan, highest_rank: int) -> float:
    """Return how often to choose ``seed``. Models pass an op's higher ranks, and a fast kernel may take no other."""
    if seeds.is_trivial(seed):
        return _TRIVIAL_WEIGHT
    return _LOW_RANK_WEIGHT if plan.dtypes and _rank_of(seed) < min(highest_rank, 4) else 1.0


def _with_short_axes(call: MutableCall) -> Iterator[MutableCall]:
    """Yield versions of ``call`` with its long axes shortened, for a call that has the sizes of a real model.

    The first version keeps the ratios of the long sizes. The second only keeps different sizes different. A version is
    left out if its axes are still too long.
    """
    refs_by_size = axes.size_refs_by_size(call, parameters_of(call, Signature()))
    long_sizes = sorted(
        size
        for size, refs in refs_by_size.items()
        if size > _MAX_SEED_AXIS and refs[0].axis is not None and constraints.may_resize(call, size)
    )
    if not long_sizes:
        return
    divisor = math.gcd(*long_sizes) // math.gcd(*long_sizes, 8)  # sizes that are all multiples of 8 stay so
    for short_sizes in (
        [size // divisor for size in long_sizes],
        [24 + 8 * number for number in range(len(long_sizes))],
    ):
        if max(short_sizes) <= 4 * _MAX_SEED_AXIS:
            smaller = call
            for old, new in zip(long_sizes, short_sizes):
                smaller = axes.resized(smaller, tuple(refs_by_size[old]), new)
            yield smaller
