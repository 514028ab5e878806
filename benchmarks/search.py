"""What 35 systematics cost in a search with 2 eras, 2 categories and 20 signals, beyond reading the events.

python benchmarks/search.py [--method abcd] [--events 400000] [--keep DIR]
"""

import tempfile
import time
from pathlib import Path

import awkward as ak
import cases
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml
from coffea.analysis_tools import Weights

from coffea_abcdnn import extract, limits, run

CONFIG = """\
eras: {"2017": 41.5/fb, "2018": 59.8/fb}
categories: [central, forward]
samples:
  data17: {files: data17.parquet, role: data, era: "2017"}
  data18: {files: data18.parquet, role: data, era: "2018"}
  ttH: {files: ttH.parquet, role: background, xsec: 100 fb}
  x: {files: signals/*.parquet, role: signal, scan: true, xsec: 5 fb}
regions: {nj: [7, 8, 9], nb: [2, 3]}
features: {ht: {bins: 20, range: [300, 2300]}, met: , pt5: , pt6: }
systematics:  # Twenty more come from the processor's Weights.
  lumi: {rate: 1.6%}
  lumi_year: {rate: 2%, per_era: true}
  trigger: {rate: 3%, per_era: true}
  veto: {rate: 1%}
  prefire: {rate: [-1%, 0.5%]}
  ttH_scale: {rate: [-9%, 6%], samples: ttH}
  ttH_pdf: {rate: 3.6%, samples: ttH}
  ttH_branching: {rate: 1.3%, samples: ttH}
  x_scale: {rate: 5%, samples: x}
  x_pdf: {rate: 4%, samples: x}
  jes0: {shift: true}
  jes1: {shift: true}
  jes2: {shift: true, per_era: true}
  jes3: {shift: true, per_era: true}
  jes4: {shift: true}
  weight0: {per_era: true}
"""


def draw(path, size, seed, mass=None, simulated=True):
    rng = np.random.default_rng(seed)
    nj = rng.choice([7, 8, 9], size, p=[0.15, 0.25, 0.6] if mass else [0.55, 0.3, 0.15])
    nb = 2 + (rng.random(size) < (0.65 if mass else 0.25))
    ht = rng.normal(mass, 0.08 * mass, size) if mass else rng.gamma(5, 11 * nj, size) + 250
    pt5 = 20 + ht * rng.beta(3, 50, size)
    table = {"nj": nj, "nb": nb, "ht": ht, "met": rng.rayleigh(1.5 * np.sqrt(ht)), "pt5": pt5}
    table |= {"pt6": 20 + (pt5 - 20) * rng.beta(4, 2, size), "eta": rng.normal(size=size)}
    path.parent.mkdir(exist_ok=True)
    pq.write_table(pa.table(table | ({"genWeight": np.ones(size)} if simulated else {})), path)


class Processor:
    def __init__(self, varied):
        self.varied = varied

    def process(self, events):
        columns = {name: ak.to_numpy(events[name]) for name in ("nj", "nb", "ht", "met", "pt5", "pt6")}
        columns |= {"central": abs(events.eta) < 0.7, "forward": abs(events.eta) >= 0.7}
        if shift := events.metadata["shift"]:
            scale = 1 + 0.005 * (1 + int(shift[3])) * (1 if shift.endswith("Up") else -1)
            return columns | {name: scale * columns[name] for name in ("ht", "pt5", "pt6")}
        if self.varied and events.metadata["isMC"]:
            columns["weight"] = weights = Weights(len(events))
            for number in range(20):
                values = columns[("nb", "nj", "ht", "met", "pt5")[number % 5]]
                tilt = (values / values.mean()) ** (0.02 + 0.005 * number)
                weights.add(f"weight{number}", np.ones(len(events)), weightUp=1.01 * tilt)
        return columns


def seconds(call):
    start = time.process_time()
    call()
    return time.process_time() - start


def main():
    parser = cases.parser(__doc__)
    parser.add_argument("--method", default="abcdnn")
    parser.add_argument(
        "--events", type=int, default=400_000, help="of data; the simulation has a half and 20 twentieths"
    )
    parser.add_argument("--keep", type=Path, help="a folder to leave the inputs and the outputs in")
    arguments = parser.parse_args()
    cases.announce("toys")
    with tempfile.TemporaryDirectory() as scratch:
        folder, size = arguments.keep or Path(scratch), arguments.events
        draw(folder / "data17.parquet", size * 2 // 5, 0, simulated=False)
        draw(folder / "data18.parquet", size * 3 // 5, 1, simulated=False)
        draw(folder / "ttH.parquet", size // 2, 2)
        for mass in range(600, 2100, 75):
            draw(folder / f"signals/x{mass}.parquet", size // 20, mass, mass)
        config = yaml.safe_load(CONFIG) | {"method": arguments.method}
        for sample in config["samples"].values():
            sample["files"] = str(folder / sample["files"])
        plain, whole = (
            config | {"systematics": {}, "processor": Processor(False)},
            config | {"processor": Processor(True)},
        )
        run(plain | {"samples": {"data": config["samples"]["data17"]}, "eras": {"2017": 1}}, folder / "warm")
        costs = {}
        for name, each in {"without": plain, "with": whole}.items():
            reading = seconds(lambda each=each: extract(each))
            costs[name] = seconds(lambda each=each, name=name: run(each, folder / name, fresh=True)) - reading
            print(f"{name} systematics: {reading:.1f} CPU s reading, and {costs[name]:.1f} beyond that")
        print(f"ratio {costs['with'] / costs['without']:.2f}, with {len(CONFIG.splitlines()) + 2} lines of config")
        print(f"all 20 limits: {seconds(lambda: limits(folder / 'with')):.1f} CPU s")


if __name__ == "__main__":
    main()
