"""Workspaces of a toy search, of the size and the kinds of uncertainty that a run writes."""

import numpy as np

from coffea_abcdnn.fit.strength import with_strength_range


def search(mass, *, channels=4, bins=15, systematics=35, components=6, events=5000, excess=None, seed=0):
    """A bump at `mass` on a falling spectrum. Only the signal depends on `mass`.

    The data are Asimov, or with `excess` a Poisson draw with that signal strength.
    """
    random = np.random.default_rng(seed)
    x = np.linspace(400, 2000, bins)
    slope = np.linspace(-1, 1, bins)

    def varied(name, values, size):
        tilt, rate = random.normal(0, size, 2)
        up, down = (values * (1 + side * tilt * slope) for side in (1, -random.uniform(0.5, 1.5)))
        factors = {"hi": np.exp(rate), "lo": np.exp(-rate * random.uniform(0.5, 1.5))}
        return [
            {"name": name, "type": "histosys", "data": {"hi_data": up.tolist(), "lo_data": down.tolist()}},
            {"name": name, "type": "normsys", "data": {side: float(each) for side, each in factors.items()}},
        ]

    def sample(name, values, size, *modifiers):
        shared = [each for number in range(systematics) for each in varied(f"syst{number}", values, size)]
        return {"name": name, "data": values.tolist(), "modifiers": [*modifiers, *shared]}

    def statistics(name, kind, errors):
        return {"name": name, "type": kind, "data": errors.tolist()}

    specification = {"channels": [], "observations": [], "version": "1.0.0"}
    for number in range(channels):
        name, falling = f"channel{number}", np.exp(-x / (280 + 20 * number))
        prediction = events * falling / falling.sum()
        top = 0.1 * prediction * (1 + 0.5 * slope)
        bump = np.exp(-0.5 * ((x - mass) / (0.12 * mass)) ** 2)
        signal = np.sqrt(events) / 3 * (bump / bump.sum() - 0.15 * prediction / events)  # net of what is absorbed
        own = [each for rank in range(components) for each in varied(f"{name}_stat_{rank}", prediction, 0.02)]
        own.append(statistics(f"{name}_prediction_bins", "shapesys", 0.4 * np.sqrt(prediction)))
        strength = {"name": "mu", "type": "normfactor", "data": None}
        samples = [
            sample("x", signal, 0.02, strength, statistics(f"{name}_signal_bins", "staterror", 0.04 * abs(signal))),
            sample("prediction", prediction, 0.004, *own),
            sample("top", top, 0.03, statistics(f"{name}_background_bins", "staterror", 0.3 * np.sqrt(top))),
        ]
        expected = prediction + top
        data = expected if excess is None else np.random.default_rng([seed, number]).poisson(expected + excess * signal)
        specification["channels"].append({"name": name, "samples": samples})
        specification["observations"].append({"name": name, "data": data.astype(float).tolist()})
    specification["measurements"] = [{"name": "measurement", "config": {"poi": "mu", "parameters": []}}]
    return with_strength_range(specification)
