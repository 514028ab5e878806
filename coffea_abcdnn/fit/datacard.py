"""The model as a Combine datacard and its ROOT shapes."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

from coffea_abcdnn import storage
from coffea_abcdnn.core.columns import Floats
from coffea_abcdnn.core.template import Binning, Template, stacked_hist
from coffea_abcdnn.fit.model import DATA, PLACEHOLDER, FitChannel, Process

__all__ = ["write_datacard"]

_POISSON_BELOW = 100  # effective events, under which autoMCStats constrains a bin by a Poisson, as the workspace does


def write_datacard(model: Sequence[FitChannel], folder: Path) -> None:
    """Write datacard.txt and shapes.root."""
    import uproot

    processes = [process for channel in model for process in channel.processes]
    kinds = {name: "lnN" for process in processes for name in process.variations}
    kinds |= {name: "shape" for process in processes for name, each in process.variations.items() if each.shapes}
    with storage.atomic(folder / "shapes.root") as path, uproot.recreate(path.open("w+b")) as file:
        for channel in model:
            for name, values, variances in _histograms(channel, kinds):
                template = Template(channel.edges, values, variances)
                file[f"{channel.name}/{name}"] = stacked_hist(Binning("x", channel.edges), (), {(): template})
    storage.write_bytes(folder / "datacard.txt", "".join(f"{line}\n" for line in _lines(model, kinds)).encode())


def _histograms(channel: FitChannel, kinds: dict[str, str]) -> Iterator[tuple[str, Floats, Floats]]:
    yield DATA, channel.data, channel.data
    for process in channel.processes:
        yield process.name, process.values, process.variances
        for name, variation in process.variations.items():
            if kinds[name] == "shape":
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
