"""The model as a Combine datacard and its ROOT shapes."""

import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from coffea_abcdnn.core.columns import Floats
from coffea_abcdnn.fit.model import DATA, PLACEHOLDER, FitChannel, Process

__all__ = ["ShapesFiles", "datacard"]

_POISSON_BELOW = 100  # effective events, under which autoMCStats constrains a bin by a Poisson, as the workspace does
_SIGN = "absorbed_sign"


class ShapesFiles:
    """Writes the shapes.root of each hypothesis. Histograms are slow to write, so the backgrounds' are copied."""

    def __init__(self) -> None:
        self._backgrounds: dict[frozenset[str], bytes] = {}

    def write(self, model: Sequence[FitChannel], path: Path) -> None:
        """Write a `model` that differs from the earlier ones in its signal alone."""
        import uproot

        path.parent.mkdir(parents=True, exist_ok=True)
        shaped = frozenset(name for name, kind in _kinds(model).items() if kind == "shape")
        if shaped not in self._backgrounds:
            with uproot.recreate(path.open("w+b"), compression=None) as file:
                file.update(_histograms(model, shaped, signals=False))
            self._backgrounds[shaped] = path.read_bytes()
        path.write_bytes(self._backgrounds[shaped])
        with uproot.update(path.open("r+b")) as file:
            file.compression = None
            file.update(_histograms(model, shaped, signals=True))


def datacard(model: Sequence[FitChannel], warnings: Iterable[str] = ()) -> str:
    """The text of datacard.txt, headed by any `warnings`."""
    header = (f"# {' '.join(warning.split())}".encode("ascii", "replace").decode() for warning in warnings)
    return "".join(f"{line}\n" for line in (*header, *_lines(model, _kinds(model))))


def _kinds(model: Sequence[FitChannel]) -> dict[str, str]:
    """A parameter is a `shape` for every process if it is one for any."""
    variations = [each for channel in model for process in channel.processes for each in process.variations.items()]
    return {name: "lnN" for name, _ in variations} | {name: "shape" for name, each in variations if each.shapes}


def _histograms(model: Sequence[FitChannel], shaped: frozenset[str], *, signals: bool) -> dict[str, Any]:
    from uproot.writing.identify import to_TAxis, to_TH1x

    histograms = {}
    for channel in model:
        edges = channel.edges
        axis = to_TAxis("xaxis", "", len(edges) - 1, edges[0], edges[-1], edges)
        contents = [] if signals else [(DATA, channel.data, channel.data)]
        contents += [each for p in channel.processes if p.is_signal == signals for each in _contents(p, shaped)]
        for name, values, variances in contents:
            padded, squares, total = np.r_[0, values, 0], np.r_[0, variances, 0], values.sum()
            histograms[f"{channel.name}/{name}"] = to_TH1x(
                None, "", padded, total, total, squares.sum(), 0, 0, squares, axis
            )
    return histograms


def _contents(process: Process, shaped: frozenset[str]) -> Iterator[tuple[str, Floats, Floats]]:
    yield process.name, process.values, process.variances
    for name, variation in process.variations.items():
        if name in shaped:
            up, down = variation.shapes or (process.values, process.values)
            yield f"{process.name}_{name}Up", up * variation.rate.up, process.variances
            yield f"{process.name}_{name}Down", down * variation.rate.down, process.variances


def _lines(model: Sequence[FitChannel], kinds: dict[str, str]) -> Iterator[str]:
    columns = [(channel.name, process) for channel in model for process in channel.processes]
    signals, backgrounds = (
        list(dict.fromkeys(process.name for _, process in columns if process.is_signal == wanted))
        for wanted in (True, False)
    )
    numbers = {name: -rank for rank, name in enumerate(signals)} | {name: n for n, name in enumerate(backgrounds, 1)}
    rule = "-" * 60
    yield "# Written by coffea_abcdnn. The data are " + ("Asimov: background only." if model[0].asimov else "observed.")
    if signals == [PLACEHOLDER]:
        yield f"# There was no signal: {PLACEHOLDER} is a one-sigma excess with the shape of the background."
    yield from (f"imax {len(model)}", f"jmax {len(numbers) - 1}", f"kmax {len(kinds)}", rule)
    yield from ("shapes * * shapes.root $CHANNEL/$PROCESS $CHANNEL/$PROCESS_$SYSTEMATIC", rule)
    observations = [f"{channel.data.sum():.12g}" for channel in model]
    yield from _aligned([["bin", *(channel.name for channel in model)], ["observation", *observations]])
    yield rule
    table = _aligned(
        [
            ["bin", "", *(channel for channel, _ in columns)],
            ["process", "", *(process.name for _, process in columns)],
            ["process", "", *(str(numbers[process.name]) for _, process in columns)],
            ["rate", "", *(f"{process.values.sum():.12g}" for _, process in columns)],
            *([name, kind, *(_effect(process, name, kind) for _, process in columns)] for name, kind in kinds.items()),
        ]
    )
    yield from (*table[:4], rule, *table[4:], f"* autoMCStats {_POISSON_BELOW}")
    # Combine crops negative bins, so what is subtracted is a positive template with a factor that stays at −1.
    # Its range must not be empty, or FitDiagnostics never finishes drawing its post-fit uncertainties.
    if subtracted := [(channel, process.name) for channel, process in columns if process.sign < 0]:
        yield from (f"{_SIGN} rateParam {channel} {process} -1 [-2,0]" for channel, process in subtracted)
        yield f"nuisance edit freeze {_SIGN}"


def _effect(process: Process, name: str, kind: str) -> str:
    if name not in process.variations:
        return "-"
    if kind == "shape":
        return "1"
    rate = process.variations[name].rate
    return f"{rate.up:.8g}" if math.isclose(rate.down * rate.up, 1) else f"{rate.down:.8g}/{rate.up:.8g}"


def _aligned(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
