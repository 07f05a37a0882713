"""Where in a model a case was captured. Reports use this to find the first module that fails.

It is stored in case files and run files, but is not part of the case hash.
"""

from typing import Literal, TypeAlias

import msgspec

from goldens.errors import GoldensError

# How much of a module's call a case covers. "whole" is everything that the module does. "between" is what it does
# between the calls of its children. "call" is a single fused op that its own code calls.
Extent: TypeAlias = Literal["whole", "between", "call"]


class ModuleCall(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """One call of a ``torch.nn.Module`` inside a model."""

    model: str  # the outermost module's class
    path: str  # as the model's `named_modules` gives it
    kind: str  # the module's class
    began: int  # When the call began and ended, by a counter that advances whenever any module is entered or left.
    ended: int
    ops: tuple[str, ...] = ()  # the ops that its own code computes with, not counting its children's
    extent: Extent = "whole"

    @property
    def place(self) -> tuple[str, ...]:
        """The names from the model down to this module, such as ("Decoder", "blocks", "1", "mlp")."""
        return self.model, *filter(None, self.path.split("."))

    def is_inside(self, outer: "ModuleCall") -> bool:
        """Return whether this is a module within the whole call ``outer``, or a fused op of the same module."""
        if self.place == outer.place:
            return self.extent == "call" and outer.extent != "call"
        return outer.extent == "whole" and self.place[: len(outer.place)] == outer.place

    def __str__(self) -> str:
        return f"{self.path} ({self.kind} in {self.model})" if self.path else self.model


def parse_module(table: object) -> ModuleCall:
    """Convert the ``module`` table of a case file. Raise ``GoldensError`` if it is not valid."""
    try:
        return msgspec.convert(table, ModuleCall)
    except msgspec.ValidationError as error:
        raise GoldensError(f"module is not as `capture` writes it ({error}); capture again, or remove it") from None
