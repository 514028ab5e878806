"""From the tables of datasets to the processes of a fit, each with its systematic variations."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from coffea_abcdnn.config.analysis import AnalysisSettings
from coffea_abcdnn.config.systematics import Systematic
from coffea_abcdnn.core.columns import WEIGHT, Columns, is_weight, varied_weight, without_varied_weights
from coffea_abcdnn.core.digest import digest
from coffea_abcdnn.core.errors import InputError
from coffea_abcdnn.core.nuisance import SIDES, split_side
from coffea_abcdnn.core.variations import Variations
from coffea_abcdnn.extraction.datasets import Dataset
from coffea_abcdnn.extraction.tables import in_order
from coffea_abcdnn.extraction.weights import LEAST_NEGATIVE

__all__ = ["Tables", "check_systematics", "joined_process", "signal_descriptions"]

Tables = Mapping[tuple[str, str, str | None], Columns]
"""Normalised events by `Dataset.key`, for the nominal datasets and their shifted passes."""

_LARGEST_CHANGE = 5.0  # of a dataset's Σ|w| in a variation
_ONE_SIDED = 1.1  # Two sides that both change it by more, and the same way, are not about this nominal.


def joined_process(datasets: Sequence[Dataset], tables: Tables, config: AnalysisSettings) -> tuple[Columns, Variations]:
    """Add datasets up. A systematic that acts on only some of them leaves the others nominal.

    Args:
        datasets: The nominal datasets of one process.
        tables: Their events, with any varied weights.
        config: The settings.

    Returns:
        The process's events with their varied weights, and what each nuisance parameter does to them.
    """
    acting = [_acting(dataset, tables[dataset.key], config) for dataset in datasets]
    parts = [without_varied_weights(tables[dataset.key]) for dataset in datasets]
    rates, weights, shifts = {}, [], {}
    for name, systematic in {name: each for found in acting for name, each in found.items()}.items():
        nuisance, acts = systematic.nuisance(name), [name in found for found in acting]
        if systematic.factors and all(acts):
            rates[nuisance] = systematic.factors
        elif systematic.shift:
            down, up = (_shifted(datasets, acts, tables, name + side) for side in SIDES)
            shifts[nuisance] = (down, up)
        else:
            weights.append(nuisance)
            for dataset, part, varied in zip(datasets, parts, acts, strict=True):
                part |= _varied_weights(name, systematic if varied else None, dataset, tables[dataset.key])
    return in_order(parts), Variations(rates, tuple(weights), shifts)


def check_systematics(datasets: Sequence[Dataset], tables: Tables, config: AnalysisSettings) -> None:
    """Refuse a systematic of the config that the processor does not act on."""
    for name, systematic in config.systematics.items():
        varied = [dataset for dataset in datasets if name in dataset.systematics]
        if systematic.shift:
            for side in SIDES:
                pairs = ((tables[each.key], tables[each.shifted(name + side).key]) for each in varied)
                if all(digest(without_varied_weights(nominal)) == digest(shifted) for nominal, shifted in pairs):
                    raise InputError(
                        f"systematics.{name}: the processor returns the nominal events for "
                        f'events.metadata["shift"] = {name + side!r}. It must apply the shift.'
                    )
        elif not systematic.factors and not any(
            varied_weight(name + side) in tables[each.key] for each in varied for side in SIDES
        ):
            raise InputError(f"systematics.{name} has no `rate`, `weight` or `shift`, and is in no Weights object.")


def signal_descriptions(datasets: Iterable[Dataset]) -> dict[str, dict[str, Any]]:
    """Each signal hypothesis' `parameters`, and its `xsec` in pb at μ = 1 if all its parts have one."""
    parts: dict[str, list[Dataset]] = {}
    for dataset in datasets:
        if dataset.role == "signal":
            parts.setdefault(dataset.process, []).append(dataset)
    in_names = {name: dict(re.findall(r"([A-Za-z]+)[-_=]?(\d+(?:[.p]\d+)?)", name)) for name in parts}
    varying = {
        key for found in in_names.values() for key in found if any(e.get(key) != found[key] for e in in_names.values())
    }
    described = {}
    for name, own in parts.items():
        given = {key: value for each in own for key, value in each.settings.parameters.items()}
        guessed = {key: float(text.replace("p", ".")) for key, text in in_names[name].items() if key in varying}
        era = next((each.era for each in own if each.era), None)
        xsecs = [(each.xsec or np.nan) * each.settings.scale for each in own if each.era in (None, era)]
        described[name] = {"parameters": given or guessed, "xsec": None if np.isnan(xsecs).any() else sum(xsecs)}
    return described


def _acting(dataset: Dataset, table: Columns, config: AnalysisSettings) -> dict[str, Systematic]:
    """The config's systematics on a dataset, and the variations of a Weights object that the config does not name."""
    sides = (split_side(name.partition(":")[2]) for name in table if is_weight(name))
    returned = dict.fromkeys(side[0] for side in sides if side)
    for name in returned.keys() & dataset.systematics.keys():
        if dataset.systematics[name].factors or dataset.systematics[name].shift:
            raise InputError(
                f"{name!r} is both a variation of the processor's Weights and a rate or shift. Rename one."
            )
    named = {key: s for key, s in dataset.systematics.items() if s.factors or s.shift or key in returned}
    return named | {name: Systematic() for name in returned if name not in config.systematics}


def _shifted(datasets: Sequence[Dataset], acts: Sequence[bool], tables: Tables, variation: str) -> Columns:
    chosen = (dataset.shifted(variation) if varied else dataset for dataset, varied in zip(datasets, acts, strict=True))
    return in_order(without_varied_weights(tables[dataset.key]) for dataset in chosen)


def _varied_weights(name: str, systematic: Systematic | None, dataset: Dataset, table: Columns) -> Columns:
    columns, nominal = [varied_weight(name + side) for side in SIDES], table[WEIGHT]
    if systematic is None or systematic.factors:
        rate = systematic and systematic.factors
        factors = (rate.down, rate.up) if rate else (1, 1)
        return {key: (nominal * factor).astype(np.float32) for key, factor in zip(columns, factors, strict=True)}
    # A Weights object may have one side alone.
    varied = {column: table.get(column, nominal.astype(np.float32)) for column in columns}
    if systematic.weight and (expected := abs(nominal).sum()):
        low, high = sorted(abs(values).sum() / expected for values in varied.values())
        lost_signs = (nominal < 0).sum() >= LEAST_NEGATIVE and any((values >= 0).all() for values in varied.values())
        if lost_signs or low > _ONE_SIDED or high < 1 / _ONE_SIDED or high > _LARGEST_CHANGE * max(low, 1):
            raise InputError(
                f"systematics.{name}: in {dataset.name!r} its weights are {low:.2f} and {high:.2f} times the nominal "
                "one. Each column is the whole event weight, not a factor on it. If the nominal is the wrong column, "
                "name the sample's `weight`."
            )
    return varied
