"""The cases that a capture holds so far, and the files of their inputs."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from goldens.errors import GoldensError
from goldens.execution.sources.basket import Basket, left_out
from goldens.execution.sources.capturing.extremes import Reach
from goldens.execution.sources.capturing.held_speller import HeldSpeller
from goldens.execution.sources.capturing.keeping import Keeper
from goldens.execution.sources.spelling import Spelt
from goldens.model.harvesting import CaptureOrder, LeftOut, Note, TooLarge, Withdrawn
from goldens.store.golden_file import write_input
from goldens.suites.calls import parse_case

_LARGEST_NAMED = 5


class Offer(NamedTuple):
    """A call that may become a case."""

    group: str  # its op or module, which has so many cases at most
    label: str  # for messages
    shape: Hashable
    reaches: Mapping[Hashable, Reach]
    result_bytes: int


@dataclass(eq=False)
class Shelved:
    offer: Offer
    fields: Spelt
    input_bytes: dict[str, int]  # by digest
    gradient_bytes: int = 0

    @property
    def result_bytes(self) -> int:
        return self.offer.result_bytes + self.gradient_bytes


class Shelf:
    def __init__(self, order: CaptureOrder) -> None:
        self._order, self._basket = order, Basket(order.folder)
        self._keepers: dict[str, Keeper] = defaultdict(lambda: Keeper(order.limit))
        self._cases: dict[str, Shelved] = {}
        self._uses: Counter[str] = Counter()  # of each stored input
        self._said: set[str] = set()
        self._bytes = self._most_bytes = 0
        self.taken: Counter[str] = Counter()  # by group, with those that have gone or had no room, so names never shift

    def offer(self, offer: Offer, spell: Callable[[HeldSpeller], Spelt]) -> Shelved | None:
        keeper = self._keepers[offer.group]
        if not (bid := keeper.bid(offer.shape, offer.reaches)):
            return None
        if bid.is_crowded:
            reason = f"it has {self._order.limit} cases; raise --limit for more"
            self.say(LeftOut("past the limit", offer.label, offer.label, reason))
        if not bid.has_room:
            keeper.turn_away(bid)
            self.taken[offer.group] += 1
            return None
        speller = HeldSpeller(self._order.max_stored_bytes, lambda text: self.say(Note(f"{offer.label}: {text}")))
        try:
            fields = spell(speller)
            parse_case(self._order.suite, fields["name"], fields)
        except GoldensError as error:
            self.refuse(offer.label, error)
            return None
        shelved = Shelved(offer, fields, speller.sizes)
        self._add(shelved, speller)
        keeper.grant(bid, fields["name"])
        self.taken[offer.group] += 1
        for name in bid.losers:
            self._withdraw(name)
        return shelved

    def amend(self, shelved: Shelved, fields: Spelt, gradient_bytes: int) -> None:
        """The same call with its gradients, if it is still a case."""
        if self._cases.get(fields["name"]) is shelved and shelved.fields is not fields:
            shelved.fields, shelved.gradient_bytes = fields, gradient_bytes
            self._basket.add(Withdrawn(fields["name"]))
            self._grow(gradient_bytes)
            self._write(fields)

    def refuse(self, label: str, error: GoldensError) -> None:
        self.say(left_out(label, label, error))

    def say(self, find: LeftOut | Note) -> None:
        if repr(find) not in self._said:
            self._said.add(repr(find))
            self._basket.add(find)

    def close(self) -> None:
        if self._is_too_large:
            self._basket.add(TooLarge(self._most_bytes, self._largest_groups()))

    @property
    def _is_too_large(self) -> bool:
        return self._most_bytes > self._order.max_bytes

    def _grow(self, size: int) -> None:
        was_too_large = self._is_too_large
        self._bytes += size
        self._most_bytes = max(self._most_bytes, self._bytes)
        if not was_too_large:
            self.close()  # now, since the program may not live to its end

    def _add(self, shelved: Shelved, speller: HeldSpeller) -> None:
        new = [digest for digest in shelved.input_bytes if not self._uses[digest]]
        self._cases[shelved.fields["name"]] = shelved
        self._uses.update(shelved.input_bytes.keys())
        self._grow(shelved.result_bytes + sum(shelved.input_bytes[digest] for digest in new))
        for digest in [] if self._is_too_large else new:
            self._basket.file_of(digest).write_bytes(write_input(speller.values_of(digest)))
        self._write(shelved.fields)

    def _write(self, fields: Spelt) -> None:
        self._basket.add_case(parse_case(self._order.suite, fields["name"], fields), fields, {})

    def _withdraw(self, name: str) -> None:
        shelved = self._cases.pop(name)
        self._basket.add(Withdrawn(name))
        self._uses.subtract(shelved.input_bytes.keys())
        self._bytes -= shelved.result_bytes
        for digest, size in shelved.input_bytes.items():
            if not self._uses[digest]:
                self._bytes -= size
                self._basket.file_of(digest).unlink(missing_ok=True)

    def _largest_groups(self) -> list[tuple[str, int]]:
        """An input counts for the first case that has it, which among modules is the innermost."""
        sizes: Counter[str] = Counter()
        counted: set[str] = set()
        for it in self._cases.values():
            sizes[it.offer.label] += it.result_bytes + sum(
                map(it.input_bytes.__getitem__, it.input_bytes.keys() - counted)
            )
            counted.update(it.input_bytes)
        return sizes.most_common(_LARGEST_NAMED)
