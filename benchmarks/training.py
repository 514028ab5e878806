"""Training speed, as ratios to the paper's recipe written plainly in PyTorch.

    python benchmarks/training.py

The recipe is 80,000 steps of batch 512, with two 128-unit hidden layers and 128 sigmoid units for each
feature, and the exact MMD at σ = 0.5, 1 and 2. A few hundred of its steps are timed, on one thread.
"""

import tempfile
import time
import timeit
from pathlib import Path

import cases
import torch
from torch import nn

from coffea_abcdnn import Model, Regions, extract
from coffea_abcdnn.flow.fit import FitOptions
from coffea_abcdnn.methods.abcdnn.chain import fit_chain
from coffea_abcdnn.methods.abcdnn.inputs import Inputs


def recipe_seconds(features=4, conditions=5, steps=300):
    def conditioner(inputs):
        return nn.Sequential(nn.Linear(inputs, 128), nn.SiLU(), nn.Linear(128, 128), nn.SiLU(), nn.Linear(128, 3 * 128))

    def kernel(a, b):
        distances = torch.cdist(a, b) ** 2
        return sum(torch.exp(-distances / (2 * sigma**2)) for sigma in (0.5, 1, 2)).mean()

    def step():
        source, target, condition = torch.randn(512, features), torch.randn(512, features), torch.rand(512, conditions)
        morphed = []
        for i, network in enumerate(networks):
            a, b, w = network(torch.cat([condition, source[:, :i]], 1)).chunk(3, 1)
            units = torch.sigmoid(nn.functional.softplus(a) * source[:, i, None] + b)
            morphed.append(torch.logit((w.softmax(1) * units).sum(1), 1e-6))
        morphed = torch.stack(morphed, 1)
        optimiser.zero_grad()
        (kernel(morphed, morphed) + kernel(target, target) - 2 * kernel(morphed, target)).backward()
        optimiser.step()

    torch.set_num_threads(1)
    networks = nn.ModuleList(conditioner(conditions + i) for i in range(features))
    optimiser = torch.optim.Adam(networks.parameters())
    for _ in range(20):
        step()
    start = time.process_time()
    for _ in range(steps):
        step()
    return (time.process_time() - start) * 80_000 / steps


def member_seconds():
    """One member on ttjj, from the extracted table to a trained model, preprocessing included."""
    settings = cases.config("ttjj")
    samples, regions, features = extract(settings), Regions.grid(settings["regions"]), settings["features"]
    start = time.process_time()
    options = FitOptions(1, [(None, None)] * len(features), (0, 0), device="cpu")
    fit_chain(Inputs.of(samples, regions, features, simulated=False), "data", options)
    return time.process_time() - start


def applying(model):
    """CPU seconds to apply a model to the ttjj control regions, and to read and select them: the best of five."""

    def best(function):
        return min(timeit.repeat(function, timer=time.process_time, number=1, repeat=5))

    data = extract(cases.config("ttjj")).data
    return best(lambda: model.apply(data)), best(lambda: extract(cases.config("ttjj")))


def main():
    with tempfile.TemporaryDirectory() as scratch:
        # First, while this process is small: a child's peak memory starts from its parent's.
        folder = Path(scratch, "run")
        whole, peak = cases.run_command(cases.config("ttjj", members=1), folder)
        error = cases.scorer()["shape_error"](cases.scorer()["read"](folder / "events"), cases.truth("ttjj"))
        applied, read = applying(Model.load(folder / "model.safetensors"))
    recipe, member = recipe_seconds(), member_seconds()
    print("| | CPU s | recipe ÷ this |\n|---|---|---|")
    print(f"| the paper's recipe | {recipe:.0f} | 1 |")
    print(f"| training one member | {member:.1f} | {recipe / member:.0f} |")
    print(f"| whole run, one member: {peak:.2f} GB, shape error {error:.1%} | {whole:.1f} | {recipe / whole:.0f} |")
    print(
        f"\nApplying the model takes {applied:.2f} s, {applied / read:.2f} of the time to read and select its events."
    )


if __name__ == "__main__":
    main()
