"""Finding the op behind the name of a dumped call, such as "Functional.linear.0.forward"."""

from goldens.engine.dumps.reading import tensor_nodes
from goldens.errors import Unrecordable
from goldens.model.values import Json

_NAMESPACES = {
    "Functional": "torch.nn.functional",
    "Torch": "torch",
    "Tensor": "torch.Tensor",
    "VF": "torch",
    "Aten": "torch.ops.aten",
}
_EQUIVALENT_METHODS = {"__bool__": "is_nonzero", "__nonzero__": "is_nonzero", "__rdiv__": "__rtruediv__"}
# msprobe drops "linalg" from a name. torch itself has no function with any of these names.
_LINALG = frozenset(
    """vector_norm matrix_norm cond matrix_rank lu lu_factor svdvals solve lstsq inv pinv vecdot multi_dot tensorsolve
    householder_product cholesky_ex inv_ex solve_ex lu_factor_ex ldl_factor ldl_factor_ex""".split()  # noqa: SIM905
)
_READ_STRIDES = ("stride", "as_strided", "as_strided_", "as_strided_scatter", "_reshape_alias")


def op_of(name: str) -> str:
    """Return the op that the API call ``name`` stands for, as far as the name shows it."""
    prefix, function = name.rsplit(".", 2)[0].split(".", 1)
    if prefix == "Torch" and function in _LINALG:
        return f"torch.linalg.{function}"
    function = _EQUIVALENT_METHODS.get(function, function) if prefix == "Tensor" else function
    return f"{_NAMESPACES.get(prefix, 'torch_npu' if prefix == 'NPU' else prefix)}.{function}"


def check_function(prefix: str, function: str) -> None:
    """Raise ``Unrecordable`` if no dumped call of this function can be a case."""
    if prefix == "Distributed":
        raise Unrecordable("collective", "its result depends on other processes")
    if prefix not in _NAMESPACES:
        raise Unrecordable("no CPU reference", "the CPU lacks this op, so write a case with a reference for it")
    if function in _READ_STRIDES:
        raise Unrecordable("depends on strides", "a dump has only contiguous copies")
    if "empty" in function or function.startswith("resize_"):
        raise Unrecordable("uninitialised", "its result is uninitialised memory")


def op_of_call(name: str, entry: Json) -> str:
    """Return the op of the forward call ``name``, whose ``entry`` may show that it is in ``torch.linalg``.

    Raises ``Unrecordable`` if it could be the function of torch or that of ``torch.linalg``, and their results differ.
    """
    op, args, kwargs = op_of(name), entry["input_args"], entry["input_kwargs"]
    rank = next((len(node["shape"]) for node in tensor_nodes([args, kwargs])), 0)
    match op:
        case "torch.norm" if "ord" in kwargs:
            return "torch.linalg.norm"
        case "torch.norm":  # for a matrix, an order means another norm
            axes = args[2] if len(args) > 2 else kwargs.get("dim")
            is_matrix = len(axes) == 2 if isinstance(axes, list) else axes is None and rank == 2
            is_unclear = is_matrix and len(args) > 1 and (args[1] or {}).get("type") in ("int", "float")
        case "torch.diagonal" | "torch.cross":  # their default axes differ
            is_unclear = rank > 2 and len(args) < 3 and not ("dim" in kwargs or {"dim1", "dim2"} <= kwargs.keys())
        case _:
            is_unclear = op in ("torch.svd", "torch.vander")
    if is_unclear:
        raise Unrecordable("unclear op", "msprobe gives the functions of torch and torch.linalg the same name")
    return op
