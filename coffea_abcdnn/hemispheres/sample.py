"""A sample of events, split into hemispheres."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import awkward as ak
import numpy as np

from coffea_abcdnn import storage
from coffea_abcdnn.core.columns import IDENTITY, WEIGHT, Array, Columns
from coffea_abcdnn.core.errors import InputError
from coffea_abcdnn.hemispheres import hashing
from coffea_abcdnn.hemispheres import jets as flat_jets
from coffea_abcdnn.hemispheres.halves import Halves
from coffea_abcdnn.hemispheres.library import KIND, Library
from coffea_abcdnn.hemispheres.matching import CATEGORIES, VARIABLES, Keys, Matching, Variable, rapidity
from coffea_abcdnn.hemispheres.mixer import Mixer
from coffea_abcdnn.hemispheres.pairs import Pairs, as_pairs
from coffea_abcdnn.hemispheres.thrust import SUMS, split

__all__ = ["Hemispheres"]

_ID_TYPES = (np.uint32, np.uint32, np.uint64)
_RESERVED = frozenset({"Jet", WEIGHT, "donor1", "donor2", "distance", *IDENTITY})


@dataclass(frozen=True, eq=False, repr=False)
class Hemispheres:
    """Events split along their transverse thrust axis, as recipients and as a library of donors.

    Hemisphere mixing is described in arXiv:1810.11854. Start with `Hemispheres.from_jets`.

    Attributes:
        halves: The hemispheres' jets. Event e has the hemispheres 2e and 2e + 1.
        keys: What the search for neighbours knows of them.
        weight: Each event's weight.
        carried: The event fields that a mixed event takes from its recipient.
    """

    halves: Halves
    keys: Keys
    weight: Array
    carried: Mapping[str, ak.Array]

    @classmethod
    def from_jets(
        cls,
        jets: ak.Array,
        tagged: ak.Array,
        *,
        ids: Any = None,
        weight: Any = None,
        carry: Mapping[str, Any] | None = None,
        matching: str = "momentum",
        variables: Sequence[Variable] | None = None,
    ) -> "Hemispheres":
        """Split events along their transverse thrust axis, the unit vector n that maximises Σ |p_T · n|.

        Args:
            jets: Each event's jets, with pt, eta, phi and mass or any other coordinates of `vector`, and any
                further fields.
            tagged: True or false for each jet.
            ids: Anything with the fields run, luminosityBlock and event, as NanoEvents. By default rows are numbered.
            weight: One for each event. A mixed event takes its recipient's.
            carry: Event fields, by name, that a mixed event takes from its recipient.
            matching: "momentum" or "published": the variables of the distance, and how a donor is turned.
            variables: Other variables for the distance: names, and functions that get each hemisphere's jets in its
                own frame, with the field `tagged`.

        Returns:
            The events, as recipients and as donors.
        """
        rule = Matching(matching, variables)
        offsets, flat, tags = flat_jets.flatten(jets, tagged)
        count = len(offsets) - 1
        pt, eta, phi = (np.asarray(flat[name]) for name in ("pt", "eta", "phi"))
        order, bounds, axes, table = split(offsets, pt, eta, phi, flat_jets.masses(flat), tags)
        sums = dict(zip(SUMS, table.T, strict=True))
        numbers = _identity(ids, count)
        halves = Halves(
            bounds,
            flat_jets.take(flat, order),
            tags.take(order),
            rule.frames(axes, sums),
            rapidity(sums).astype(np.float32),
            {name: values.repeat(2) for name, values in numbers.items()},
        )
        values = np.empty((2 * count, len(rule.chosen)), np.float32)
        for column, variable in zip(values.T, rule.chosen, strict=True):
            column[:] = VARIABLES[variable](sums) if isinstance(variable, str) else _own_variable(variable, halves)
        thrust = sums["along"][::2] + sums["along"][1::2]
        keys = Keys(
            rule.name,
            rule.names,
            (CATEGORIES * np.diff(bounds) + sums["tags"]).astype(np.uint16),
            values,
            hashing.owners(offsets, pt, eta, thrust, None if ids is None else numbers.values()),
            float(np.abs(eta).max(initial=0)),
        )
        if not np.isfinite(values).all():
            raise InputError("Some jets are too energetic for their sums to be computed. Check their units.")
        weight = np.ones(count) if weight is None else _per_event(flat_jets.numbers(weight, "weight"), "weight", count)
        return cls(halves, keys, weight.astype(np.float64), _carried(carry or {}, count))

    @classmethod
    def concatenate(cls, parts: Iterable["Hemispheres"]) -> "Hemispheres":
        """Join chunks that were split apart. Mixing gives the same events however they were divided.

        Args:
            parts: One or more chunks, with the same matching and the same fields.

        Returns:
            Their events, in order.
        """
        if not (parts := list(parts)):
            raise InputError("There are no hemispheres to join.")
        if len(parts) == 1:
            return parts[0]
        if any(part.carried.keys() != parts[0].carried.keys() for part in parts):
            raise InputError("All the parts must carry the same fields.")
        return cls(
            Halves.concatenate([part.halves for part in parts]),
            Keys.concatenate([part.keys for part in parts]),
            np.concatenate([part.weight for part in parts]),
            {name: ak.concatenate([part.carried[name] for part in parts]) for name in parts[0].carried},
        )

    def mix(
        self, pairs: Pairs = "application", *, library: "Hemispheres | Library | None" = None, boost: bool = False
    ) -> ak.Array:
        """Replace each event's two hemispheres with their k1-th and k2-th nearest neighbours in the `library`.

        Args:
            pairs: One (k1, k2), a list of them, or the set "training", "validation" or "application".
            library: The donors. By default these events.
            boost: Whether donors also move along the beam, to their recipient's rapidity.

        Returns:
            All events for the first pair, then all for the next. Their weights add up to the recipients'.
        """
        ks, library = as_pairs(pairs), self if library is None else library
        if not isinstance(library, Hemispheres | Library):
            raise InputError(f"The library must be Hemispheres, not {type(library).__name__}.")
        donors = library.library if isinstance(library, Hemispheres) else library
        return Mixer(self, donors, int(ks.max()), boost=boost).every(ks).events

    def events(self) -> ak.Array:
        """Put the hemispheres together again.

        Returns:
            The events as they were, with the fields of mixed events that are not about donors.
        """
        jets = self._by_event(self.halves.jets)
        return flat_jets.events({"Jet": jets, **self.event_fields(np.arange(len(self)))})

    def tags(self) -> ak.Array:
        """Find the tagged jets.

        Returns:
            A mask of the jets of `events`.
        """
        return self._by_event(ak.Array(self.halves.tagged))

    def _by_event(self, values: ak.Array) -> ak.Array:
        """Flat values of the jets as a list for each event, in falling pt."""
        offsets = self.halves.offsets[::2].copy()
        order = ak.argsort(flat_jets.jagged(self.halves.jets["pt"], offsets), ascending=False)
        return ak.to_packed(flat_jets.jagged(values, offsets)[order])

    def table(self) -> ak.Array:
        """Show the hemispheres.

        Returns:
            As (events, 2): each hemisphere's jets `Jet`, `n_jets`, `n_tags`, its `axis` and its matching variables.
        """
        n_jets, n_tags = np.divmod(self.keys.categories, CATEGORIES)
        fields = {"n_jets": n_jets, "n_tags": n_tags, "axis": self.halves.frames[:, 0]}
        fields |= dict(zip(self.keys.variables, self.keys.values.T, strict=True))
        jets = flat_jets.jagged(self.halves.jets, self.halves.offsets)
        return ak.unflatten(flat_jets.events({"Jet": jets, **fields}), 2)

    def save(self, location: storage.Location) -> None:
        """Write one file.

        Args:
            location: A path or an fsspec URL.
        """
        storage.save(location, self.state(), KIND)

    @classmethod
    def load(cls, location: storage.Location) -> "Hemispheres":
        """Read what `save` wrote.

        Args:
            location: A path or an fsspec URL.

        Returns:
            The events. Their jets have the methods of vector or coffea, by the name of their records.
        """
        return cls.from_state(storage.load(location, KIND))

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Hemispheres":
        """Undo `state`.

        Args:
            state: What that method returned.

        Returns:
            The events.
        """
        carried = {name: flat_jets.unpack(*packed) for name, packed in state["carried"].items()}
        return cls(Halves.from_plain(state["halves"]), state["keys"], state[WEIGHT], carried)

    @cached_property
    def library(self) -> Library:
        """These events as donors."""
        return Library(self.keys, [self.halves], [len(self.halves)])

    def take(self, rows: Array) -> "Hemispheres":
        """Select events.

        Args:
            rows: Their positions.

        Returns:
            Those events.
        """
        keys, slots = self.keys, (2 * rows[:, None] + np.arange(2)).ravel()
        keys = replace(keys, categories=keys.categories[slots], values=keys.values[slots], owners=keys.owners[rows])
        carried = {name: ak.to_packed(values[rows]) for name, values in self.carried.items()}
        return Hemispheres(self.halves.take(slots), keys, self.weight[rows], carried)

    def event_fields(self, rows: Array) -> dict[str, Any]:
        """Gather what a mixed event takes from its recipient.

        Args:
            rows: The recipients' positions.

        Returns:
            Their weight, their identity and their carried fields, by name.
        """
        first = 2 * rows
        ids = {name: values.take(first) for name, values in self.halves.ids.items()}
        carried = {name: ak.to_packed(values[rows]) for name, values in self.carried.items()}
        return {WEIGHT: self.weight.take(rows), **ids, **carried}

    def __len__(self) -> int:
        return len(self.weight)

    def __repr__(self) -> str:
        return f"<Hemispheres of {len(self):,} events, matched on {', '.join(self.keys.variables)}>"

    def state(self) -> dict[str, Any]:
        """Prepare the events for storing.

        Returns:
            Plain data.
        """
        carried = {name: flat_jets.pack(values) for name, values in self.carried.items()}
        return {"halves": self.halves.plain(), "keys": self.keys, WEIGHT: self.weight, "carried": carried}

    def __reduce__(self) -> tuple[Any, ...]:
        """Without the trees, and without the jets' methods, which would be most of a small chunk's pickle."""
        return Hemispheres.from_state, (self.state(),)


def _per_event(values: Any, name: str, count: int) -> Any:
    if len(values) != count:
        raise InputError(f"{name} has {len(values)} rows, but the jets are of {count} events.")
    return values


def _identity(ids: Any, count: int) -> Columns:
    if ids is None:
        ids = {"run": np.zeros(count, int), "luminosityBlock": np.zeros(count, int), "event": np.arange(count)}
    if not set(IDENTITY) <= set(ids if isinstance(ids, Mapping) else getattr(ids, "fields", ())):
        raise InputError(f"ids needs the fields {', '.join(IDENTITY)}.")
    return {
        name: _per_event(flat_jets.numbers(ids[name], name), name, count).astype(dtype)
        for name, dtype in zip(IDENTITY, _ID_TYPES, strict=True)
    }


def _carried(carry: Mapping[str, Any], count: int) -> dict[str, ak.Array]:
    if taken := _RESERVED & set(carry):
        raise InputError(f"Mixed events have their own {min(taken)!r}, so it cannot be carried.")
    # Through plain data and back, which also lets go of the file that NanoEvents would keep open.
    return {name: flat_jets.unpack(*flat_jets.pack(_per_event(each, name, count))) for name, each in carry.items()}


def _own_variable(function: Any, halves: Halves) -> Array:
    """A user's variable. Empty hemispheres are never matched, so the function does not see them."""
    filled, values = np.flatnonzero(np.diff(halves.offsets)), np.zeros(len(halves))
    name = f"The matching variable {getattr(function, '__name__', function)}"
    given = flat_jets.numbers(function(halves.take(filled).oriented()), name)
    if len(given) != len(filled):
        raise InputError(f"{name} gives {len(given)} numbers for {len(filled)} hemispheres.")
    values[filled] = given
    return values
