"""Hide signal regions whose events are known, predict each with the defaults, and compare.

    python benchmarks/hidden_regions.py [GRIDS.yaml] [--events FILE.parquet] [--only NAME ...] [--method abcd]

Use it on any events, such as your own validation region. hidden_regions.yaml shows the format, and is the default. The
band is tested in the deciles of each feature and of each ratio of two, with the top 3% apart. The loss is the Gaussian
log score less that of a perfect prediction, so a wide band raises it too. The pull is the yield's.
"""

import tempfile
from pathlib import Path

import cases
import numpy as np
import pandas as pd
import scoring
import yaml

from coffea_abcdnn import Regions, run

GRIDS = Path(__file__).with_suffix(".yaml")


def measure(events, grid, method):
    """One grid's figures, by name."""
    events = events.query(grid["where"]) if "where" in grid else events
    signal, excluded = (
        {"signal": grid["signal"]} if "signal" in grid else {},
        [grid["exclude"]] if "exclude" in grid else [],
    )
    regions = Regions.grid(grid["regions"], signal, excluded)
    hidden = np.isin(regions.cells({name: events[name].to_numpy() for name in regions.edges}), regions.signal["signal"])
    true = {name: events[name].to_numpy(float)[hidden] for name in grid["features"]} | {"weight": np.ones(hidden.sum())}
    config = {"regions": grid["regions"], "features": grid["features"], "method": method}
    config |= ({"signal_regions": signal} if signal else {}) | {"exclude_regions": excluded}
    with tempfile.TemporaryDirectory() as scratch:
        events.loc[~hidden, [*regions.edges, *grid["features"]]].to_parquet(f"{scratch}/data.parquet", index=False)
        result = run(config | {"samples": {"data": {"files": f"{scratch}/data.parquet"}}}, f"{scratch}/run")
        histograms = scoring.true_histograms(true, scoring.COARSE)
        p_values, losses = np.transpose([scoring.band_test(each, result) for each in histograms])
        error = scoring.shape_error(scoring.true_histograms(true), result.events())
    return {
        "shape error": error,
        "loss": losses.mean(),
        "least p": p_values.min(),
        "tests with p < 0.01": np.mean(p_values < 0.01),
        "yield ÷ truth": result.total.value / hidden.sum(),
        "pull": scoring.yield_pull(result.total, hidden.sum()),
        "verdict": result.validation.verdict,
    }


FORMATS = {
    "shape error": ".1%",
    "loss": ".2f",
    "least p": ".1g",
    "tests with p < 0.01": ".0%",
    "yield ÷ truth": ".3f",
    "pull": "+.1f",
    "verdict": "",
}


def summary(rows):
    rows = pd.DataFrame(rows)
    return (
        f"Tests with p < 0.01: {rows['tests with p < 0.01'].mean():.1%}. "
        f"Median loss {rows.loss.median():.2f}, worst {rows.loss.max():.2f}. "
        f"Median shape error {rows['shape error'].median():.1%}. "
        f"Worst yield factor {np.exp(abs(np.log(rows['yield ÷ truth'])).max()):.2f}, "
        f"pull RMS {np.sqrt(np.mean(rows.pull**2)):.2f}."
    )


def main():
    parser = cases.parser(__doc__)
    parser.add_argument("grids", nargs="?", type=Path, default=GRIDS)
    parser.add_argument("--events", type=Path, help="a Parquet file of unweighted events, for every grid")
    parser.add_argument("--only", nargs="+", metavar="NAME")
    parser.add_argument("--method", default="abcdnn", choices=["abcdnn", "abcd"])
    options = parser.parse_args()
    grids = yaml.safe_load(options.grids.read_text())
    if unknown := set(options.only or ()) - set(grids):
        parser.error(f"{options.grids} has no grid {min(unknown)}.")
    files = {
        name: options.events
        or (options.grids.with_name(f"{grids[name]['file']}.parquet") if "file" in grids[name] else None)
        for name in options.only or grids
    }
    cases.announce(*dict.fromkeys(str(path or cases.TTJJ) for path in files.values()))
    cases.print_header("grid", *FORMATS)
    rows = []
    for name, path in files.items():
        rows.append(measure(pd.read_parquet(path) if path else cases.ttjj_events()[0], grids[name], options.method))
        cases.print_row(name, *(format(rows[-1][title], spec) for title, spec in FORMATS.items()))
    print(f"\n{summary(rows)}")


if __name__ == "__main__":
    main()
