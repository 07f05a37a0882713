"""The public classes and functions for writing a Python suite. Import them from ``goldens``.

A Python suite is a file ``cases/<suite>.py`` in the store. It defines ``CASES``, a list of ``Case``::

    import torch
    from goldens import Case, uniform

    CASES = [Case("rows", torch.sum, [uniform((8, 32), "float16", -1, 1)], {"dim": 1})]

``uniform``, ``normal``, ``integers``, ``choice`` and ``constant`` each return a ``Recipe``, which describes an input
tensor. Nothing is checked until ``goldens record`` evaluates the file. docs/cases.md has more examples.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any


@dataclass(frozen=True)
class Case:
    """One call to record and replay, as an item of a Python suite's ``CASES``.

    Args:
        name: The case's name, unique in its suite. Its full name is ``<suite>/<name>``.
        op: What to call: a torch operator, its name (such as ``"torch.sum"``), or a module-level function of the same
            file.
        args: The positional arguments. A tensor is either a recipe, such as ``uniform(...)``, or a ``torch.Tensor``,
            whose values and strides are stored.
        kwargs: The keyword arguments, with the same kinds of value.
        reference: How the recorded output is computed: ``"float64"`` (the default for floating-point arithmetic),
            ``"float32"`` or ``"native"``. For an op that the CPU lacks, give a module-level function that takes the
            same arguments. Only ``record`` calls that function.
        compare: A module-level function ``compare(result, *args, **kwargs)`` that puts a result into a standard form,
            such as sorted or without its padding. It is applied to the reference's result and to the device's, and its
            outputs are judged. It gets copies on the host, and the arguments as they were before the call.
        batch: The arguments and results whose axis 0 is the batch, as in ``{"args": [0], "results": [0]}``. A
            ``[[batch_invariant]]`` rule of the policy then demands the same bits for a row in any batch.
        takes: The op's contract, which keeps the calls of ``generate`` and ``shrink`` valid. It has an entry for each
            argument, such as ``"B H D"`` or ``{"shape": "B", "integers": [1, "S+1"]}``. See docs/contracts.md.
        dims: The sizes that the names in ``takes`` may have, as in ``{"D": [64, 128], "B": "1:257", "H": "K*G"}``.
        raises: The exception class that the call must raise, or its name.
        grad: The inputs whose gradients are also recorded and judged. True means every floating-point input except
            ``out``. A list holds argument numbers and keywords.
        grad_layout: The layout of the gradients that the backward pass receives: ``"permuted"``, ``"padded"`` or
            ``"expanded"``. By default they are contiguous.
        seed: Another seed gives other values for every recipe of the case.
        tags: Names by which ``--tag`` selects the case. A case tagged ``huge`` runs only when that tag or its full name
            is given.
        npu: Options for an Ascend device: ``format``, ``jit_compile``, ``hf32`` and ``soc``. Other devices ignore them.
    """

    name: str
    op: str | Callable[..., Any]
    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] | None = None
    _: KW_ONLY
    reference: str | Callable[..., Any] | None = None
    compare: Callable[..., Any] | Mapping[str, Any] | None = None
    batch: Mapping[str, Sequence[int | str]] | None = None
    takes: Sequence[Any] | Mapping[int | str, Any] | None = None
    dims: Mapping[str, int | str | Sequence[int | str]] | None = None
    raises: str | type[BaseException] | None = None
    grad: bool | Sequence[int | str] = False
    grad_layout: str | None = None
    seed: int = 0
    tags: Sequence[str] = ()
    npu: Mapping[str, Any] | None = None


@dataclass(frozen=True)
class Recipe:
    """A description of an input tensor, whose values are generated when they are needed and are never stored.

    The values are the same on every machine. They depend only on the recipe, the argument's position and the case's
    seed. ``table`` holds the keys that describe the same tensor in a TOML suite.
    """

    table: Mapping[str, Any]


def _recipe(shape: Sequence[int], dtype: Any, **keys: Any) -> Recipe:
    return Recipe({"shape": [shape] if isinstance(shape, int) else list(shape), "dtype": str(dtype), **keys})


def uniform(shape: Sequence[int], dtype: Any, low: float = 0.0, high: float = 1.0, **options: Any) -> Recipe:
    """Return a recipe for a tensor whose values are uniformly distributed between ``low`` and ``high``.

    Args:
        shape: The tensor's shape, before any ``slice``, ``permute`` or ``expand``.
        dtype: A ``torch.dtype`` or its name, such as ``"float16"``. An integer dtype truncates the values.
        low: The lower bound.
        high: The upper bound.
        **options: Any other key of a tensor in a TOML suite, such as ``permute=[1, 0]`` or ``seed=1``. docs/cases.md
            lists them.
    """
    return _recipe(shape, dtype, uniform=[low, high], **options)


def normal(shape: Sequence[int], dtype: Any, mean: float = 0.0, deviation: float = 1.0, **options: Any) -> Recipe:
    """Return a recipe for a tensor of normally distributed values, cut off at 4.3 standard deviations.

    ``deviation`` is the standard deviation. ``shape``, ``dtype`` and ``options`` are as for ``uniform``.
    """
    return _recipe(shape, dtype, normal=[mean, deviation], **options)


def integers(shape: Sequence[int], dtype: Any, low: int, high: int, **options: Any) -> Recipe:
    """Return a recipe for a tensor of random whole numbers from ``low`` (included) to ``high`` (excluded).

    ``dtype`` may also be a floating-point type. ``shape`` and ``options`` are as for ``uniform``.
    """
    return _recipe(shape, dtype, integers=[low, high], **options)


def choice(shape: Sequence[int], dtype: Any, values: Sequence[complex], **options: Any) -> Recipe:
    """Return a recipe for a tensor in which each element is picked at random from ``values``.

    ``shape``, ``dtype`` and ``options`` are as for ``uniform``.
    """
    return _recipe(shape, dtype, choice=list(values), **options)


def constant(shape: Sequence[int], dtype: Any, value: complex, **options: Any) -> Recipe:
    """Return a recipe for a tensor in which every element is ``value``.

    ``shape``, ``dtype`` and ``options`` are as for ``uniform``.
    """
    return _recipe(shape, dtype, constant=value, **options)


def cases_from_toml(names: Mapping[str, Any], text: str) -> list[Case]:
    """Return the ``[[case]]`` tables in a TOML ``text`` as a list of ``Case``, for a Python suite's ``CASES``.

    ``goldens generate`` and ``goldens shrink`` write suites in this form when their cases call Python functions.

    Args:
        names: The functions that the cases use, by name. This is usually ``globals()``.
        text: TOML text. Each table has the fields of ``Case`` as its keys, so it cannot have a ``matrix``. Its ``op``,
            ``reference`` or ``compare`` may be ``SUITE:FUNCTION``, which means ``names["FUNCTION"]``.
    """
    from goldens.model.ops import is_function
    from goldens.suites.text import parse_toml

    def resolve_function(name: Any) -> Any:
        """Return the function that ``SUITE:FUNCTION`` names. Any other value is returned unchanged."""
        return names[name.partition(":")[2]] if isinstance(name, str) and is_function(name) else name

    def wrap_tables(value: Any) -> Any:
        """Wrap each table in a ``Recipe``, so that it is later read as TOML syntax and not as a Python dict."""
        if isinstance(value, list):
            return list(map(wrap_tables, value))
        return Recipe(value) if isinstance(value, dict) else value

    cases = []
    for table in parse_toml(text, "the cases' text")["case"]:
        args = wrap_tables(table.pop("args", []))
        kwargs = {key: wrap_tables(value) for key, value in table.pop("kwargs", {}).items()}
        table |= {key: resolve_function(table[key]) for key in ("op", "reference", "compare") if key in table}
        cases.append(Case(args=args, kwargs=kwargs, **table))
    return cases
