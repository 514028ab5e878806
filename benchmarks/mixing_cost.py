"""What a whole mixing run costs, through each interface and with each feature.

    python benchmarks/mixing_cost.py [interfaces features systematics]

interfaces   configs/hh4b.yaml through `estimate_mixing`, a `Collector` in a Runner, and the command line
features     that run with one thing added or taken away
systematics  a run with a subtracted background and three signals, without systematics and with 20 of them

Each runs on the slices in data/, and on the full samples where they are at hand. Figures are CPU seconds on one thread.
The command line's include its imports, and the function's hold no reading, figures or files.
"""

import os

os.environ["OMP_NUM_THREADS"] = "1"

import logging
import tempfile
import time
from pathlib import Path

import awkward as ak
import numpy as np
import yaml
from cases import DATA, FULL, ROOT, megabytes, run_command
from coffea import processor
from coffea.analysis_tools import Weights
from coffea.nanoevents import NanoAODSchema, NanoEventsFactory
from mixing_scorer import HH4b, chosen_studies

from coffea_abcdnn import Binning, Collector, Hemispheres, Result, estimate_mixing, run

NanoAODSchema.warn_missing_crossrefs = False
FOLDERS = {"slices": ROOT / "data"} | ({"full": DATA} if FULL else {})
WINDOWS = {"HH": {"m1": [110, 150], "m2": [100, 140]}, "ZZ": {"m1": "75 <= m1 < 105", "m2": [70, 100]}}
SYSTEMATICS = {f"rate{at}": {"rate": "2%"} for at in range(6)} | {f"jes{at}": {"shift": True} for at in range(4)}
WEIGHTS = 10


class Varied(HH4b):
    """The example with energy scales that depend on η, and weights that depend on the leading jet."""

    def jets(self, events, role):
        if shift := events.metadata["shift"]:
            slope = (0.01 if shift.endswith("Up") else -0.01) * np.cos(int(shift[3]) * events.Jet.eta)
            events["Jet", "pt"] = events.Jet.pt * (1 + slope)
        returned = super().jets(events, role)
        if events.metadata["isMC"]:
            weights, eta = Weights(len(events)), np.asarray(events.Jet.eta[:, 0])
            for at in range(WEIGHTS):
                weights.add(f"sf{at}", np.ones(len(events)), 1 + 0.05 * np.cos(at * eta), 1 - 0.05 * np.cos(at * eta))
            returned["weight"] = weights
        return returned


def example(folder):
    text = (ROOT / "configs" / "hh4b.yaml").read_text()
    return yaml.safe_load(text.replace("../data", str(folder)).replace("../processors", str(ROOT / "processors")))


def timed(function, *arguments):
    start = time.process_time()
    function(*arguments)
    return time.process_time() - start


def through_function(config):
    samples = {}
    for name, sample in config["samples"].items():
        events = NanoEventsFactory.from_root({sample["files"][0]: "Events"}).events()
        found = HH4b().jets(events, sample.get("role", "data"))
        chosen, weight = found["selected"], np.full(ak.sum(found["selected"]), sample.get("scale", 1.0))
        jets, tagged = ak.materialize(found["Jet"][chosen]), found["tagged"][chosen]
        samples[name] = Hemispheres.from_jets(jets, tagged, ids=events[chosen], weight=weight)
    ranges = {"score": (0, 1), "m4j": (200, 1200), "pt1": (30, 300), "pt4j": (0, 200)}
    binnings = {name: Binning(name, np.linspace(*limits, 21)) for name, limits in ranges.items()}
    settings = {key: value for key, value in config["method"].items() if key != "name"}
    others = {"validation": {"loose": samples["loose"]}, "signals": {"hh": samples["hh"]}}

    def estimate():
        outcome = estimate_mixing(
            samples["data"], HH4b().process, binnings, settings, recipients=samples["three_tag"], **others
        )
        return Result.build(outcome.estimate, outcome.samples, None, outcome.binnings).validation

    return timed(estimate)


def through_processor(config, output):
    collector, runner = (
        Collector(config),
        processor.Runner(processor.IterativeExecutor(status=False), schema=NanoAODSchema),
    )
    fileset = {name: {"files": {sample["files"][0]: "Events"}} for name, sample in config["samples"].items()}
    collector.estimate(runner(fileset, processor_instance=collector), output)


def interfaces(scratch):
    print("| samples | function | processor | command line | peak GB | output MB |")
    for label, folder in FOLDERS.items():
        config, output = example(folder), scratch / f"command_{label}"
        times = through_function(config), timed(through_processor, config, scratch / f"processor_{label}")
        seconds, memory = run_command(config, output)
        print(f"| {label} | {times[0]:.1f} | {times[1]:.1f} | {seconds:.1f} | {memory:.2f} | {megabytes(output):.0f} |")


def features(scratch):
    print("| samples | run | seconds | output MB |")
    for label, folder in FOLDERS.items():
        config = example(folder)
        samples, method = config["samples"], config["method"]
        known = {"files": samples["hh"]["files"], "role": "background", "scale": 0.05, "uncertainty": 0.1}
        mixed = {"files": str(scratch / f"{label}_write" / "mixed"), "role": "pseudo_data"}
        changes = {
            "example": {},
            "no recipients": {"samples": {name: each for name, each in samples.items() if name != "three_tag"}},
            "no mixing": {"method": method | {"donors": "none"}},
            "two windows": {"method": method | {"signal_region": WINDOWS}},
            "background": {"samples": samples | {"known": known}},
            "injection": {"validation": {"injection": ["hh"]}},
            "write": {"method": method | {"write": "root"}},
            "pseudo-data": {"samples": samples | {"mixed": mixed}},
        }
        for name, change in changes.items():
            seconds = timed(run, config | change, output := scratch / f"{label}_{name}")
            print(f"| {label} | {name} | {seconds:.1f} | {megabytes(output):.0f} |", flush=True)


def systematics(scratch):
    print("| samples | recipients | without | with | ratio | output MB without | with |")
    for label, folder in FOLDERS.items():
        for recipients in ("3-tag", "data"):
            config = example(folder)
            samples = config["samples"]
            samples |= {"hh2": samples["hh"], "hh3": samples["hh"]}
            samples["known"] = {"files": samples["hh"]["files"], "role": "background", "scale": 0.05}
            if recipients == "data":
                del samples["three_tag"]
            outputs = [scratch / f"{label}_{recipients}_{at}" for at in range(2)]
            plain = timed(run, config, outputs[0])
            varied = timed(run, config | {"processor": Varied(), "systematics": SYSTEMATICS}, outputs[1])
            sizes = " | ".join(f"{megabytes(each):.0f}" for each in outputs)
            print(
                f"| {label} | {recipients} | {plain:.1f} | {varied:.1f} | {varied / plain:.2f} | {sizes} |", flush=True
            )


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    STUDIES = chosen_studies(__doc__, interfaces, features, systematics, samples="fourb, as each row says")
    with tempfile.TemporaryDirectory() as temporary:
        run(example(ROOT / "data"), Path(temporary, "imports"))
        for study in STUDIES:
            study(Path(temporary))
