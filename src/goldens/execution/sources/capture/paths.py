"""Names each module that a captured script calls, and decides whether ``--module`` selects it.

A *model* is a module that has no parent. A module's *path* is its name in the model's ``named_modules()``, such as
"layers.0.attn". The model's own path is empty. Both levels of capture use these names for cases and tags.
"""

import itertools
import weakref
from typing import NamedTuple

import torch
from torch.nn import Module
from torch.utils.weak import WeakIdKeyDictionary

from goldens.execution.sources.common.device_stub import CompiledModule
from goldens.model.patterns import compile_wildcard


def is_wrapper(module: object) -> bool:
    """Return whether ``module`` only wraps a model, to compile or distribute it. Capture looks through it."""
    return isinstance(module, (CompiledModule, torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel))


class ModuleAddress(NamedTuple):
    """Where a module is in its model."""

    model: str  # the model's label: its class, then "#2", "#3" and so on if another living model has that label
    path: str
    # The name for cases and tags. It is the label for the model itself, and otherwise the path. The label comes before
    # the path only if another model already uses some of the same paths.
    name: str
    is_selected: bool  # by --module; without that option every module is selected


class ModulePaths:
    """Gives each module its address. ``patterns`` are the values of ``--module``.

    Create this before the script builds its model, since a global hook learns each module's parents as they are set.

    Attributes:
        names: The names of the modules that have been called so far.
        unmatched: The patterns that select none of those modules.
    """

    def __init__(self, patterns: list[str]) -> None:
        self._patterns, self.unmatched = patterns, list(patterns)
        self.names: set[str] = set()
        self._addresses, self._parents = WeakIdKeyDictionary(), WeakIdKeyDictionary()  # both by module
        self._modules: weakref.WeakValueDictionary[str, Module] = weakref.WeakValueDictionary()  # by name
        torch.nn.modules.module.register_module_module_registration_hook(self._note_parent)

    def address_of(self, module: Module, is_inside_another: bool) -> ModuleAddress | None:
        """Return the address of ``module``, which is being called, and update ``names`` and ``unmatched``.

        Returns None for a temporary module, as in ``nn.ReLU()(x)``, which counts as part of its caller's code. That is
        a module with no parent, children or parameters, whose call ``is_inside_another`` module's call.
        """
        if module not in self._addresses:
            model = self.model_of(module)
            if (
                is_inside_another
                and model is module
                and not any(True for _ in (*module.children(), *module.parameters()))
            ):
                return None
            self._name_all(model)
        address: ModuleAddress | None = self._addresses.get(module)
        if address and address.name not in self.names:
            self.names.add(address.name)
            self.unmatched = [
                pattern for pattern in self.unmatched if not _selects(pattern, address.model, address.path)
            ]
        return address

    def has_address(self, module: Module) -> bool:
        """Return whether ``module`` has been given an address."""
        return module in self._addresses

    def forget_model_of(self, module: Module) -> None:
        """Take back the addresses in the model of ``module``, because that model may yet become a part of another."""
        for part in self.model_of(module).modules():
            if address := self._addresses.pop(part, None):
                self._modules.pop(address.name, None)

    def module_named(self, name: str) -> Module | None:
        """Return the living module whose address has this ``name``, if there is one. A model's name is its label."""
        return self._modules.get(name)

    def _note_parent(self, parent: Module, name: str, child: Module | None) -> None:
        """Remember a parent of ``child``. torch calls this hook whenever a module gets a submodule."""
        if child is not None:
            self._parents.setdefault(child, []).append(weakref.ref(parent))

    def model_of(self, module: Module) -> Module:
        """Return the outermost module that contains ``module``, or ``module`` itself if it has no parent.

        A wrapper around the whole model does not count.
        A module with several parents follows the first one that was set and still has it as a child.

        The call stack cannot tell this. A script may call one part of its model, as ``generate`` calls an encoder.
        """
        chain = [module]
        while True:
            known = (reference() for reference in self._parents.get(chain[-1], ()))
            # A parent may have been deleted, or may have replaced this child. Parents may also form a cycle.
            alive = (parent for parent in known if parent is not None)
            current = (parent for parent in alive if any(child is chain[-1] for child in parent.children()))
            outer = next((parent for parent in current if not any(parent is seen for seen in chain)), None)
            if outer is None:
                return next(link for link in reversed(chain) if link is module or not is_wrapper(link))
            chain.append(outer)

    def _name_all(self, model: Module) -> None:
        """Give an address to each module of ``model`` that has none yet, ``model`` itself included."""
        unnamed = {path: module for path, module in model.named_modules() if module not in self._addresses}
        class_name = type(model).__name__
        choices = (f"{class_name}#{number}" if number > 1 else class_name for number in itertools.count(1))
        label = (
            self._addresses[model].model
            if model in self._addresses
            else next(choice for choice in choices if choice not in self._modules)
        )
        prefix = f"{label}." if any(path in self._modules for path in unnamed) else ""
        for path, module in unnamed.items():
            name = prefix + path if path else label
            is_selected = not self._patterns or any(_selects(pattern, label, path) for pattern in self._patterns)
            self._addresses[module], self._modules[name] = ModuleAddress(label, path, name, is_selected), module


def _selects(pattern: str, model: str, path: str) -> bool:
    """Return whether ``pattern`` matches the module at ``path``, or any module that contains it.

    In the pattern, ``*`` matches any text. The pattern may start with ``model``, which is the model's label. So
    "layers.0" and "Decoder.layers.*" both select the path "layers.0.attn" of a model "Decoder".
    """
    matcher = compile_wildcard(pattern)
    for parts in (path.split("."), [model, *path.split(".")]):
        if any(matcher.fullmatch(".".join(parts[:count])) for count in range(1, len(parts) + 1)):
            return True
    return False
