"""``Composer``: choosing and applying the variations of one generated case. ``generator`` uses it.

A case starts as a *seed*, which is a valid call. A *variation* is one change to the call, and its *target* is the
operand, axis or argument that it changes. Variations are applied one at a time, each followed by a dry run on the CPU.
So if the CPU rejects a variation, only that variation is lost, and not the whole case.
"""

from collections.abc import Callable, Sequence

from goldens.model import rejections
from goldens.model.tasks import DryRunResult
from goldens.mutation.generate import agreements, dtypes
from goldens.mutation.generate.covering import Coverage
from goldens.mutation.generate.plans import Plan, Stage
from goldens.mutation.generate.variation import Context, ListVariations, Variation
from goldens.mutation.mutable_call import MutableCall
from goldens.mutation.roles import main_dtype

Test = Callable[[DryRunResult], bool]  # says whether the dry run of a varied call went as it should

_MAX_MEAN_TARGETS = 1.5  # the most targets that one stage varies, on average
_TRIES = 3  # candidates to try for one variation, if the CPU rejects them


def _is_accepted(outcome: DryRunResult) -> bool:
    return not outcome.kind


class Composer:
    """Builds one case from a seed.

    Attributes:
        call: The call with the variations so far.
        chosen: Those variations. The first is the choice of the seed.
    """

    def __init__(
        self,
        seed_choice: Variation,
        context: Context,
        coverage: Coverage,
        note_rejection: Callable[[DryRunResult, Sequence[Variation]], None],
    ) -> None:
        """Start from the seed in ``context``. ``seed_choice`` is the variation that represents choosing that seed.

        ``coverage`` selects each variation. ``note_rejection`` is called with each rejected dry run and its variations.
        """
        self.call, self.chosen = context.seed.call, [seed_choice]
        self._context, self._coverage, self._note_rejection = context, coverage, note_rejection

    def compose(self, plan: Plan) -> bool:
        """Vary the dtype, and then run the stages of ``plan``.

        Return False if no wanted dtype was found for the seed, or if a required stage changed nothing.
        """
        self.vary(dtypes.dtype_variations)
        if main_dtype(self.call) not in ("", *self._context.dtypes):
            return False
        return all(self._run_stage(stage) or not stage.is_required for stage in plan.stages)

    def _run_stage(self, stage: Stage) -> bool:
        """Apply variations of ``stage`` by its chance, and return whether any was applied."""
        before = self.call
        if stage.is_per_target:
            self._vary_each_target(stage)
        elif self._context.random.random() < stage.chance:
            self.vary(stage.list_variations)
        if self.call is before and stage.otherwise:
            self.vary(stage.otherwise)
        return self.call is not before

    def _dry_run(self, call: MutableCall) -> DryRunResult:
        """Run ``call`` on the CPU, unless it has unequal axes that the kernel needs to be equal and does not check."""
        if not agreements.are_equal(self._context.seed.unchecked_equalities, call):
            return DryRunResult(rejections.UNDEFINED, "two axes differ that are equal in every sample")
        return self._context.validator.dry_run(call)

    def _vary_each_target(self, stage: Stage) -> None:
        """Visit the stage's targets in random order, and vary each by chance. Low weights reduce a target's chance."""
        listed_for, options = self.call, list(stage.list_variations(self.call, self._context))
        chances: dict[str, float] = {}
        for option in options:
            chances[option.target] = max(chances.get(option.target, 0), stage.chance * min(option.weight, 1))
        # With many targets, scale the chances down so that only a few targets are varied.
        divisor = max(sum(chances.values()) / _MAX_MEAN_TARGETS, 1)
        for target in self._context.random.sample(list(chances), len(chances)):
            if self._context.random.random() < chances[target] / divisor:
                if self.call is not listed_for:
                    listed_for, options = self.call, list(stage.list_variations(self.call, self._context))
                self._apply_one([option for option in options if option.target == target], _is_accepted, _TRIES)

    def vary(self, list_variations: ListVariations, test: Test = _is_accepted, tries: int = _TRIES) -> bool:
        """Apply the best listed variation whose dry run passes ``test``, and return whether there was one.

        By default the CPU must accept the call. At most ``tries`` variations are tried, each of another family.
        """
        return self._apply_one(list(list_variations(self.call, self._context)), test, tries)

    def _apply_one(self, options: list[Variation], test: Test, tries: int) -> bool:
        for _ in range(tries):
            if not (variation := self._coverage.best(options, self.chosen)):
                break
            varied = variation.apply()
            if test(outcome := self._dry_run(varied)):
                self.call = varied
                self.chosen.append(variation)
                return True
            self._coverage.note_rejected(variation, self.chosen, outcome.kind in rejections.NEED_WORKER_RESTART)
            if outcome.kind:
                self._note_rejection(outcome, [*self.chosen, variation])
            rejected = variation.family, variation.target
            options = [option for option in options if (option.family, option.target) != rejected]
        return False
