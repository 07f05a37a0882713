"""Sets of nine faults in three ops, for tools/accuracy/causes.py. The kernel `<op>_<n>` belongs to set n.

Each kernel prints a line when it is called, and the name of each fault that acts. So the log of a failing result says
which fault caused it. The grouping does not read those lines.
"""

import math
import os
import signal

import torch

HALVES = (torch.float16, torch.bfloat16)
# The OpInfo names of each set's ops.
SETS = {
    1: ("topk", "sum", "add"),
    2: ("cumsum", "softmax", "index_select"),
    3: ("sort", "mm", "clamp"),
    4: ("argmax", "cat", "div"),
    5: ("topk", "sum", "add"),
    6: ("cumsum", "softmax", "index_select"),
    7: ("sort", "mm", "clamp"),
    8: ("argmax", "cat", "div"),
    9: ("topk", "sum", "add"),
    10: ("mean", "gather", "pow"),
    11: ("var", "where", "tril"),
}


def called(op, *args, **kwargs):
    """Return the right result, and its first tensor in a form that can be changed in place."""
    print("called")
    result = op(*args, **kwargs)
    return result, (result[0] if isinstance(result, tuple) else result).data


def acts(fault, condition):
    if condition:
        print("planted:", fault)
    return bool(condition)


def argument(args, kwargs, index, name, default=None):
    return args[index] if len(args) > index else kwargs.get(name, default)


def is_tensor(value):
    return isinstance(value, torch.Tensor)


def length(x, dim):
    return x.shape[dim] if x.dim() else 1


def has_nan(x):
    return x.is_floating_point() and x.isnan().any()


def bump(values):
    values.copy_(~values if values.dtype == torch.bool else values + 1)


def last(values):
    return values[..., -1:] if values.dim() else values


def truncated(values, dtype):
    """Round float32 ``values`` toward zero."""
    rounded = values.to(dtype)
    return torch.where(rounded.float().abs() > values.abs(), torch.nextafter(rounded, rounded * 0), rounded)


def topk_1(x, *args, **kwargs):
    result, values = called(torch.topk, x, *args, **kwargs)
    if acts("topk int8", x.dtype in (torch.int8, torch.uint8)):
        raise RuntimeError(f"no kernel for {x.dtype} with shape {tuple(x.shape)}")
    if acts("topk nan", has_nan(x)):
        return torch.topk(x.nan_to_num(-math.inf, math.inf, -math.inf), *args, **kwargs)
    if acts("topk long", length(x, argument(args, kwargs, 1, "dim", -1)) > 1024):
        last(values).zero_()
    return result


def sum_1(x, *args, **kwargs):
    result, values = called(torch.sum, x, *args, **kwargs)
    assert not acts("sum rank", x.dim() > 4)
    if acts("sum half", x.dtype == torch.float16):
        values.mul_(1.02 if values.is_floating_point() else True)
    elif acts("sum strided", not x.is_contiguous()):
        bump(values)
    return result


def add_1(x, y, **kwargs):
    result, values = called(torch.add, x, y, **kwargs)
    if acts("add empty", not values.numel()):
        raise ValueError(f"invalid grid {list(values.shape)}")
    if acts("add alpha", kwargs.pop("alpha", 1) != 1):
        return torch.add(x, y, **kwargs)
    if acts("add tail", values.numel() > 64 and values.numel() % 64):
        last(values).zero_()
    return result


def cumsum_2(x, dim, **kwargs):
    result, values = called(torch.cumsum, x, dim, **kwargs)
    if acts("cumsum bool", x.dtype == torch.bool):
        raise TypeError("bool is not supported")
    if acts("cumsum carry", length(x, dim) > 256):
        values.narrow(dim, 256, x.shape[dim] - 256).sub_(values.narrow(dim, 255, 1).clone())
    if acts("cumsum negative dim", dim < -1):
        values.copy_(torch.cumsum(x.detach(), -1, dtype=values.dtype))
    return result


def softmax_2(x, dim, *args, **kwargs):
    result, values = called(torch.softmax, x, dim, *args, **kwargs)
    if acts("softmax offset", x.storage_offset()):
        raise RuntimeError(f"address {x.data_ptr():#x} is not aligned")
    if acts("softmax overflow", x.numel() and x.is_floating_point() and x.max() > 88):
        powers = x.detach().float().exp()
        values.copy_(powers / powers.sum(dim, keepdim=True))
    elif acts("softmax cast", x.dtype == values.dtype == torch.bfloat16):
        values.copy_(truncated(torch.softmax(x.detach().float(), dim), x.dtype))
    return result


def index_select_2(x, dim, index, **kwargs):
    result, values = called(torch.index_select, x, dim, index, **kwargs)
    if acts("index_select int32", index.dtype == torch.int32):
        raise RuntimeError("launch failed")
    if acts("index_select rank", x.dim() >= 5):
        raise RuntimeError("launch failed")
    if acts("index_select strides", not x.is_contiguous() and x.element_size() == 4):
        values.copy_(values.flip(-1))
    return result


def sort_3(x, *args, **kwargs):
    result, values = called(torch.sort, x, *args, **kwargs)
    dim, descending = argument(args, kwargs, 0, "dim", -1), argument(args, kwargs, 1, "descending", False)
    if acts("sort crash", length(x, dim) > 60000):
        os.kill(os.getpid(), signal.SIGSEGV)
    if acts("sort descending integers", descending and not x.is_floating_point()):
        values.copy_(values.flip(dim))
    if acts("sort infinity", x.is_floating_point() and x.isinf().any()):
        values.nan_to_num_(math.nan)
    return result


def mm_3(x, y, **kwargs):
    result, values = called(torch.mm, x, y, **kwargs)
    if acts("mm complex", x.is_complex()):
        raise NotImplementedError(f"mm for {x.dtype}")
    if acts("mm k tail", x.shape[1] > 32 and x.shape[1] % 32):
        whole = x.shape[1] // 32 * 32
        values.copy_(torch.mm(x.detach()[:, :whole], y.detach()[:whole]))
    elif acts("mm second strides", not y.is_contiguous()):
        values.copy_(torch.mm(x.detach(), y.detach().t().reshape(y.shape)))
    return result


def clamp_3(x, *args, **kwargs):
    result, values = called(torch.clamp, x, *args, **kwargs)
    low = argument(args, kwargs, 0, "min")
    if acts("clamp no minimum", low is None):
        raise TypeError("expected a number, got None")
    if acts("clamp nan", has_nan(x)):
        values.nan_to_num_(0.0, math.inf, -math.inf)
    if acts("clamp broadcast", is_tensor(low) and low.shape != x.shape and values.numel() > 1):
        bump(last(values))
    return result


def argmax_4(x, *args, **kwargs):
    result, values = called(torch.argmax, x, *args, **kwargs)
    dim = argument(args, kwargs, 0, "dim")
    if acts("argmax float64", x.dtype == torch.float64):
        raise RuntimeError(f"error code {507000 + x.dim()}")
    if acts("argmax keepdim", argument(args, kwargs, 1, "keepdim") and dim is not None and x.dim()):
        return result.squeeze(dim)
    if acts("argmax last tie", dim is not None and x.dim()):
        values.copy_(x.shape[dim] - 1 - torch.argmax(x.flip(dim), dim))
    return result


def cat_4(tensors, *args, **kwargs):
    result, values = called(torch.cat, tensors, *args, **kwargs)
    assert not acts("cat many", len(tensors) > 16), f"{len(tensors)} inputs"
    if acts("cat mixed", len({tensor.dtype for tensor in tensors}) > 1):
        return result.to(tensors[0].dtype)
    if acts("cat strides", not tensors[0].is_contiguous()):
        values.copy_(values.roll(1))
    return result


def div_4(x, y, **kwargs):
    result, values = called(torch.div, x, y, **kwargs)
    if acts("div out", kwargs.get("out") is not None and not values.is_contiguous()):
        raise RuntimeError(f"out has the strides {values.stride()}")
    if acts("div floor", kwargs.get("rounding_mode") == "floor"):
        return torch.div(x, y, **kwargs | {"rounding_mode": "trunc"})
    if acts("div scalar", not is_tensor(y) and values.dtype == torch.float32):
        values.copy_(values.half())
    return result


def topk_5(x, k, *args, **kwargs):
    result, values = called(torch.topk, x, k, *args, **kwargs)
    if acts("topk large k", k > 16):
        raise RuntimeError(f"k = {k} exceeds the buffer")
    if acts("topk smallest", not argument(args, kwargs, 1, "largest", True)):
        values.neg_()
    if acts("topk inner axis", x.dim() and argument(args, kwargs, 0, "dim", -1) % x.dim() == 0 and x.dim() > 2):
        result[1].data.zero_()
    return result


def sum_5(x, *args, **kwargs):
    result, values = called(torch.sum, x, *args, **kwargs)
    dim = argument(args, kwargs, 0, "dim")
    if (
        acts("sum several axes", isinstance(dim, (list, tuple)) and len(dim) > 1)
        or acts("sum odd length", x.dim() and x.shape[-1] % 2 and x.dtype == torch.float32)
        or acts("sum large", x.numel() > 30000)
    ):
        bump(values)
    return result


def add_5(x, y, **kwargs):
    result, values = called(torch.add, x, y, **kwargs)
    both = is_tensor(x) and is_tensor(y)
    if acts("add promotion", both and x.dtype != y.dtype):
        raise RuntimeError(f"expected {x.dtype} but found {y.dtype}")
    if acts("add expanded", is_tensor(y) and 0 in y.stride() and y.numel() > 1):
        values.zero_()
    if acts("add bfloat16", values.dtype == torch.bfloat16):
        values.mul_(1.05)
    return result


def cumsum_6(x, dim, **kwargs):
    result, values = called(torch.cumsum, x, dim, **kwargs)
    if acts("cumsum dtype", "dtype" in kwargs and "out" not in kwargs):
        return torch.cumsum(x, dim)
    if acts("cumsum half", x.dtype in HALVES and length(x, dim) > 8):
        values.mul_(0.97 if values.is_floating_point() else 1)
    if acts("cumsum single", x.dim() > 1 and 1 in x.shape[1:] and not x.is_floating_point()):
        values.zero_()
    return result


def softmax_6(x, dim, *args, **kwargs):
    result, values = called(torch.softmax, x, dim, *args, **kwargs)
    if acts("softmax wide", length(x, dim) > 4096):
        raise MemoryError(f"{length(x, dim) * 4} bytes do not fit the local buffer")
    if acts("softmax minus infinity", x.is_floating_point() and x.isneginf().any()):
        values.masked_fill_(x.isneginf(), math.nan)
    if acts("softmax backward", result.requires_grad and not x.is_contiguous()):
        return result.detach() + 2 * (result - result.detach())
    return result


def index_select_6(x, dim, index, **kwargs):
    result, values = called(torch.index_select, x, dim, index, **kwargs)
    if acts("index_select empty", not index.numel()):
        raise IndexError("index 0 is out of bounds")
    if acts("index_select wide integers", x.dtype == torch.int64):
        values.copy_(values.int())
    if acts("index_select last axis", x.dim() > 1 and dim % x.dim() == x.dim() - 1):
        last(values).zero_()
    return result


def sort_7(x, *args, **kwargs):
    result, values = called(torch.sort, x, *args, **kwargs)
    dim = argument(args, kwargs, 0, "dim", -1)
    if acts("sort scalar", not x.dim()):
        return x.shape[0]
    if acts("sort unsigned", x.dtype in (torch.int8, torch.int16) and x.numel() and x.min() < 0):
        values.copy_(values.roll(1, dim))
    if acts("sort padding", length(x, dim) > 128 and length(x, dim) % 128):
        result[1].data.clamp_(max=length(x, dim) // 128 * 128)
    return result


def mm_7(x, y, **kwargs):
    result, values = called(torch.mm, x, y, **kwargs)
    if acts("mm out", kwargs.get("out") is not None):
        raise TypeError("out= is not supported")
    if acts("mm one row", x.shape[0] == 1):
        values.mul_(2)
    if acts("mm half operands", x.dtype == torch.float32 and x.shape[1] >= 64):
        values.copy_(torch.mm(x.detach().bfloat16().float(), y.detach().bfloat16().float()))
    return result


def clamp_7(x, *args, **kwargs):
    result, values = called(torch.clamp, x, *args, **kwargs)
    if acts("clamp rank", x.dim() > 5):
        raise RuntimeError(f"tiling failed for {list(x.shape)}")
    if acts("clamp offset", x.storage_offset() and x.is_contiguous()):
        values.copy_(values.roll(1))
    if acts("clamp large", values.numel() > 4096):
        values[tuple(size - 1 for size in values.shape)] = 77
    return result


def argmax_8(x, *args, **kwargs):
    result, values = called(torch.argmax, x, *args, **kwargs)
    dim = argument(args, kwargs, 0, "dim")
    if acts("argmax whole", dim is None and x.dim() > 1):
        raise RuntimeError("dim is required")
    if acts("argmax nan", has_nan(x)):
        return torch.argmax(x.nan_to_num(-math.inf), *args, **kwargs)
    if acts("argmax narrow index", dim is not None and length(x, dim) > 256):
        values.remainder_(256)
    return result


def cat_8(tensors, *args, **kwargs):
    result, values = called(torch.cat, tensors, *args, **kwargs)
    if acts("cat empty", any(not tensor.numel() for tensor in tensors)):
        raise ZeroDivisionError("division by zero")
    if acts("cat negative dim", argument(args, kwargs, 0, "dim", 0) < 0):
        values.copy_(values.flip(-1))
    elif acts("cat narrow", values.element_size() == 1 and values.shape[-1] % 4):
        last(values).zero_()
    return result


def div_8(x, y, **kwargs):
    result, values = called(torch.div, x, y, **kwargs)
    if acts("div bool", is_tensor(x) and x.dtype == torch.bool):
        raise RuntimeError("\"div\" not implemented for 'Bool'")
    if acts("div by zero", is_tensor(y) and values.is_floating_point() and (y == 0).any()):
        values.nan_to_num_(0.0, 0.0, 0.0)
    if acts("div broadcast", is_tensor(x) and is_tensor(y) and x.shape != y.shape and values.dim() > 2):
        bump(values)
    return result


# Set 9 is meant to be hard. Its conditions are next to each other, inside each other, or unknown to the grouping.


def topk_9(x, k, *args, **kwargs):
    result, values = called(torch.topk, x, k, *args, **kwargs)
    if acts("topk float16", x.dtype == torch.float16):
        values.zero_()
    elif acts("topk bfloat16", x.dtype == torch.bfloat16):
        values.mul_(1.25)
    elif acts("topk float32", x.dtype == torch.float32):
        result[1].data.add_(1)
    return result


def sum_9(x, *args, **kwargs):
    result, values = called(torch.sum, x, *args, **kwargs)
    if acts("sum sizes", sum(x.shape) % 5 == 0):
        values.zero_()
    elif acts("sum strides", sum(x.stride()) % 7 == 3):
        bump(values)
    elif acts("sum at random", hash(x.shape) % 6 == 0 and values.is_floating_point()):
        values.fill_(math.nan)
    return result


def add_9(x, y, **kwargs):
    result, values = called(torch.add, x, y, **kwargs)
    if acts("add matrix", values.dim() == 2 and values.is_floating_point()):
        values.fill_(math.nan)
    elif acts("add long", values.numel() > 1000):
        last(values).zero_()
    elif acts("add floats", values.is_floating_point()):
        values.mul_(1.1)
    return result


def mean_10(x, *args, **kwargs):
    result, values = called(torch.mean, x, *args, **kwargs)
    dim = argument(args, kwargs, 0, "dim")
    if acts("mean keepdim", argument(args, kwargs, 1, "keepdim") and x.dim() > 2):
        return result.view(x.shape[0], -1, 12345)
    if acts("mean half sum", x.dtype == values.dtype == torch.float16 and x.numel()):
        total = x.detach().sum(dim).float()  # overflows, and rounds twice
        values.copy_((total / (x.numel() // total.numel())).reshape(values.shape))
    elif acts("mean in place", x.dtype == torch.float64 and x.is_contiguous()):
        x.data.mul_(0.5)
    return result


def gather_10(x, dim, index, **kwargs):
    result, values = called(torch.gather, x, dim, index, **kwargs)
    if acts("gather table", x.element_size() == 2):
        return {1: "bytes", 4: "words", 8: "pairs"}[str(x.dtype).removeprefix("torch.")]
    if acts("gather first axis", x.dim() > 1 and dim % x.dim() == 0 and not x.requires_grad):
        values.copy_(torch.gather(x, dim, (index - 1).clamp(min=0)))
    if acts("gather backward", result.requires_grad and "out" not in kwargs):
        result.register_hook(lambda gradient: gradient.clamp(min=0))
    return result


def pow_10(x, y, **kwargs):
    result, values = called(torch.pow, x, y, **kwargs)
    if acts("pow scalar base", not is_tensor(x)):
        return x.contiguous()
    if acts("pow by logarithm", is_tensor(y) and values.is_floating_point() and not x.is_complex() and (x < 0).any()):
        values.masked_fill_(x < 0, math.nan)
    if acts("pow square", not is_tensor(y) and y == 2):
        values.copy_(x.detach() * 2)
    return result


def var_11(x, *args, **kwargs):
    result, values = called(torch.var, x, *args, **kwargs)
    if acts("var abort", x.dim() == 4 and x.dtype == torch.bfloat16):
        os.abort()
    if acts("var correction", kwargs.get("correction") not in (None, 1)):
        return torch.var(x, *args, **kwargs | {"correction": 1})
    if acts("var real part", x.is_complex()):
        values.copy_(torch.var(x.detach().resolve_conj().real, *args, **kwargs | {"out": None}))
    return result


def where_11(condition, *args, **kwargs):
    result, values = called(torch.where, condition, *args, **kwargs)
    if len(args) < 2 or not all(map(is_tensor, args)):
        return result
    if acts("where condition view", condition.shape != values.shape):
        condition.view(values.shape[::-1] + (3,))
    if acts("where by product", values.is_floating_point() and not all(x.isfinite().all() for x in args)):
        values.copy_(condition * args[0].detach() + ~condition * args[1].detach())
    if acts("where through float32", values.dtype in (torch.float64, torch.complex128)):
        values.copy_(values.to(torch.complex64 if values.is_complex() else torch.float32))
    return result


def tril_11(x, *args, **kwargs):
    result, values = called(torch.tril, x, *args, **kwargs)
    diagonal = argument(args, kwargs, 0, "diagonal", 0)
    if acts("tril tall", x.shape[-2] > x.shape[-1] > 0):
        return x[..., x.shape[-2] - 1]
    if acts("tril negative diagonal", diagonal < 0):
        values.copy_(torch.tril(x.detach(), diagonal + 1))
    elif acts("tril first matrix", math.prod(x.shape[:-2]) > 1):
        values[1:] = x.detach()[1:]
    return result
