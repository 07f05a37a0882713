"""The signature of an op: the names and the kinds of its parameters.

A worker reads it from torch (execution/sources/signatures.py), and ``generate`` and ``shrink`` use it to vary calls.
"""

from typing import Literal, TypeAlias

import msgspec

Kind: TypeAlias = Literal["tensor", "int", "ints", "number", "bool", "string", "dtype", "memory_format", "other"]


class Parameter(msgspec.Struct, frozen=True):
    """One parameter of an op. The kind "ints" is a list of integers, and "number" is any scalar."""

    name: str
    kind: Kind
    is_keyword_only: bool = False
    is_list: bool = False  # it takes a list of values of its kind
    length: int = 0  # of that list, if the schema gives one
    takes_none: bool = False
    has_default: bool = False
    default: int | None = None  # the default, if that is an integer
    is_written: bool = False  # the schema says that the op changes this tensor


class Signature(msgspec.Struct, tag=True):
    """What is known about the parameters of an op. It is empty if nothing is known."""

    overloads: list[list[Parameter]] = []  # the parameters of each overload
    in_place: str = ""  # the name of the op's in-place version, if it has one
    words: list[str] = []  # the quoted words in the op's documentation, which a string argument may accept
