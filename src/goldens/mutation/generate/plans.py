"""The kinds of case that ``goldens generate`` makes, the steps that build each, and how often each comes.

Most cases follow the plan ``ORDINARY``. The others cost more, or need several rare things at once, so each has a plan
of its own and fixed turns. The turns do not depend on the limit, so a lower limit gives the first of the same cases.
"""

from typing import NamedTuple

from goldens.mutation.contracts import variations as contracts
from goldens.mutation.generate import (
    arguments,
    dtypes,
    far_offsets,
    forms,
    gradients,
    layouts,
    lists,
    model_sizes,
    neighbours,
    sizes,
    values,
)
from goldens.mutation.generate.variation import ListVariations

# The kinds of case that `--without` can leave out.
GRADIENTS, MODEL_SIZES, FAR_OFFSETS, ERRORS, NEIGHBOURS = KINDS = (
    "gradients",
    "model-sizes",
    "far-offsets",
    "errors",
    "neighbours",
)


class Stage(NamedTuple):
    """One step in making a case: a function that lists variations, and the chance that one of them is applied."""

    list_variations: ListVariations
    chance: float
    is_per_target: bool = False  # the chance applies to each target, and not once to the whole case
    is_required: bool = False  # there is no case if no variation is accepted
    otherwise: ListVariations | None = None  # one of these is applied if none of the stage's own was


class Plan(NamedTuple):
    """How to make one kind of case. Its dtype is chosen first, and then the ``stages`` run in order."""

    kind: str
    stages: tuple[Stage, ...]
    first: int = 0  # the number of cases before this plan's first turn
    period: int = 0  # the number of cases from one of its turns to the next
    dtypes: tuple[str, ...] = ()  # if set, only these are used, unless the op or the user's choice has none of them
    needs_its_dtypes: bool = False  # there is no case in any other dtype
    max_elements: int = model_sizes.MAX_LARGE_ELEMENTS  # in one tensor
    checks_per_turn: int = 4  # a turn ends without a case after this many calls have failed the full check

    def without_gradients(self) -> "Plan":
        """Return the plan without the stage that adds gradients."""
        kept = (stage for stage in self.stages if stage.list_variations is not gradients.gradient_variations)
        return self._replace(stages=tuple(kept))


_MODERATE_SIZES = Stage(sizes.moderate_size_variations, 1.0)
_GRADIENTS = (
    Stage(gradients.gradient_variations, 0.33),
    Stage(values.gradient_activation_variations, 0.7),
    Stage(gradients.incoming_layout_variations, 0.4),
)
_ACTIVATIONS = Stage(values.activation_variations, 1.0)
_FEW_ARGUMENTS = Stage(arguments.argument_variations, 0.2, is_per_target=True)
_MARKERS = Stage(values.marker_variations, 0.4)
_SPREAD_INDICES = Stage(values.reaching_variations, 0.9, is_per_target=True)

# A bug usually needs a few things to be unusual and the others to be ordinary, so about half of the operands and
# arguments are varied.
ORDINARY = Plan(
    "ordinary",
    (
        Stage(sizes.size_variations, 0.65, otherwise=sizes.moderate_size_variations),
        Stage(contracts.size_variations, 1.0),
        Stage(contracts.integer_variations, 0.6, is_per_target=True),
        Stage(sizes.unit_axis_variations, 0.1),
        Stage(sizes.shape_variations, 0.3),
        Stage(arguments.argument_variations, 0.5, is_per_target=True),
        Stage(dtypes.mixed_dtype_variations, 0.15),
        *_GRADIENTS,
        _MARKERS,
        Stage(values.value_variations, 0.55, is_per_target=True),
        Stage(forms.in_place_variations, 0.3),
        Stage(layouts.layout_variations, 0.55, is_per_target=True),
        Stage(lists.list_variations, 0.45),
        Stage(forms.out_variations, 0.3),
        Stage(lists.skipped_step_variations, 0.15),
    ),
)
OCCASIONAL = (
    Plan(
        MODEL_SIZES,
        (
            Stage(model_sizes.model_size_variations, 1.0, is_required=True),
            _ACTIVATIONS,
            Stage(sizes.shape_variations, 0.08),
            _FEW_ARGUMENTS,
            *_GRADIENTS,
            _MARKERS,
            _SPREAD_INDICES,
            Stage(layouts.layout_variations, 0.2, is_per_target=True),
        ),
        first=8,
        period=17,
        dtypes=dtypes.MODEL_DTYPES,
        max_elements=model_sizes.MAX_MODEL_ELEMENTS * 2,
    ),
    Plan(
        MODEL_SIZES,
        (
            Stage(model_sizes.two_long_axes_variations, 1.0, is_required=True),
            _ACTIVATIONS,
            Stage(gradients.gradient_variations, 0.2),
            _SPREAD_INDICES,
        ),
        first=120,
        period=240,
        checks_per_turn=2,
        dtypes=dtypes.MODEL_DTYPES,
    ),
    Plan(
        MODEL_SIZES,
        (Stage(model_sizes.vast_axis_variations, 1.0, is_required=True), _ACTIVATIONS, _SPREAD_INDICES),
        first=220,
        period=300,
        checks_per_turn=2,
        dtypes=dtypes.MODEL_DTYPES,
    ),
    Plan(
        MODEL_SIZES,
        (
            Stage(values.compressible_variations, 1.0),
            Stage(model_sizes.logits_variations, 1.0, is_required=True),
            _SPREAD_INDICES,
        ),
        first=900,
        period=1000,
        dtypes=("float32",),
        max_elements=model_sizes.MAX_LOGITS_ELEMENTS,
        checks_per_turn=1,
    ),
    Plan(
        MODEL_SIZES,
        (Stage(model_sizes.large_count_variations, 1.0, is_required=True),),
        first=950,
        period=1000,
        checks_per_turn=1,
        dtypes=("bool", "uint8"),
        needs_its_dtypes=True,  # an error budget for so many elements takes a minute
        max_elements=model_sizes.MAX_LOGITS_ELEMENTS,
    ),
    Plan(
        FAR_OFFSETS,
        (
            Stage(far_offsets.few_rows_variations, 1.0),
            _ACTIVATIONS,
            _FEW_ARGUMENTS,
            Stage(dtypes.index_dtype_variations, 0.6),
            _SPREAD_INDICES,
            Stage(gradients.gradient_variations, 0.2),
            Stage(forms.in_place_variations, 0.2),
            Stage(far_offsets.far_variations, 1.0, is_required=True),
        ),
        first=34,
        period=28,
        dtypes=(*dtypes.MODEL_DTYPES, "int8", "uint8", "int32", "bool"),
    ),
    Plan(ERRORS, (_MODERATE_SIZES, _FEW_ARGUMENTS, Stage(forms.in_place_variations, 0.15)), first=16, period=25),
    Plan(
        NEIGHBOURS,
        (
            _MODERATE_SIZES,
            Stage(neighbours.unused_size_variations, 1.0),
            _FEW_ARGUMENTS,
            *_GRADIENTS[:2],
            _MARKERS,
            _SPREAD_INDICES,
        ),
        first=24,
        period=80,
        dtypes=dtypes.MODEL_DTYPES,
    ),
)
