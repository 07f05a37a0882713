"""Detect what a call changes besides tensor values: settings, random generators, and list or dict arguments.

Each side effect has a name and a message for the user. A golden lists the names of its reference's side effects, and
replay fails any others. A *position* names an argument, such as "args[0]" or a keyword.
"""

import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from goldens.execution.devices.base import Device
from goldens.model.values import keyword_position

_CONTAINERS = (list, tuple, dict)
_NOT_RESTORED = "the call changed this and did not put it back, so it would hold for every later op"


def describe_changes(settings: Iterable[str], containers: Iterable[str]) -> dict[str, str]:
    """Return a message for each side effect, by its name.

    ``settings`` are the names of changed process-wide settings. ``containers`` are the positions of changed lists and
    dicts.
    """
    messages = dict.fromkeys(sorted(settings), _NOT_RESTORED)
    return messages | {
        f"items({position})": "the call changed the caller's list or dict" for position in sorted(containers)
    }


def describe_requires_grad(inputs: Mapping[str, torch.Tensor]) -> dict[str, str]:
    """Return a message for each of ``inputs`` that now has ``requires_grad``, by the name of the side effect.

    Use this only after a call that was given no input with ``requires_grad``.
    """
    flagged = (position for position, tensor in inputs.items() if tensor.requires_grad)
    return {f"requires_grad({position})": "the call turned this on for its caller's tensor" for position in flagged}


@contextmanager
def watch_containers(args: Sequence[Any], kwargs: Mapping[str, Any], changed: set[str]) -> Iterator[None]:
    """Add to ``changed`` the position of each list, tuple or dict argument that the ``with`` block modifies."""
    containers = {
        f"args[{index}]": argument for index, argument in enumerate(args) if isinstance(argument, _CONTAINERS)
    }
    containers |= {
        keyword_position(key): argument for key, argument in kwargs.items() if isinstance(argument, _CONTAINERS)
    }
    before = {position: _snapshot_items(argument) for position, argument in containers.items()}
    try:
        yield
    finally:
        for position, argument in containers.items():
            old, new = before[position], _snapshot_items(argument)
            if len(old) != len(new) or not all(map(_is_same_item, old, new)):
                changed.add(position)


def _snapshot_items(value: Any) -> list[Any]:
    """Return a flat list of everything in a nested container, including its keys and lengths, for later comparison."""
    if not isinstance(value, _CONTAINERS):
        return [value]
    items = [*value, *value.values()] if isinstance(value, dict) else value
    return [len(value), *(leaf for item in items for leaf in _snapshot_items(item))]


def _is_same_item(old: Any, new: Any) -> bool:
    """Return whether an item is unchanged. A tensor must be the same object, and any other value must be equal."""
    return old is new or (type(old) is type(new) and not isinstance(old, torch.Tensor) and old == new)


class GeneratorWatch:
    """Detects calls that disturb the global random generators, in a case that is not random and so needs none.

    Any change to torch's CPU generator counts. For the device's, Python's and NumPy's generators, only seeding counts.
    Correct kernels advance the device's generator, and libraries draw from the other two for their own purposes.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self._after_last_call: dict[str, Any] = {}  # the states of Python's and NumPy's generators

    @contextmanager
    def watching(self, changed: set[str]) -> Iterator[None]:
        """Add to ``changed`` the name of each generator that the ``with`` block disturbs.

        torch's CPU generator and the device's seed are restored. Seeding of Python's or NumPy's generator is seen only
        from the second call on, when two calls leave the generator in the same state.
        """
        # Advance both generators, so that only seeding can bring back the state that the last call left.
        random.random(), np.random.random()
        state, seed = torch.get_rng_state(), self._device.random_seed()
        try:
            yield
        finally:
            if not state.equal(torch.get_rng_state()):
                changed.add("torch's random state")
                torch.set_rng_state(state)
            if seed is not None and seed != self._device.random_seed():
                changed.add(f"the random seed of {self._device.name}")
                self._device.set_random_seed(seed)
            numpy_state: Any = np.random.get_state()
            now = {"Python's random seed": random.getstate()}
            now["NumPy's random seed"] = numpy_state[1].tobytes(), numpy_state[2]
            changed.update(name for name, current in now.items() if current == self._after_last_call.get(name))
            self._after_last_call = now
