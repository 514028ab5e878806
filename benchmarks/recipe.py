"""The ABCDnn paper's recipe, written plainly in PyTorch: the yardstick for speed.

It is 80,000 steps of batch 512, with two 128-unit hidden layers and 128 sigmoid units for each feature, and the exact
MMD at σ = 0.5, 1 and 2. Its time does not depend on the sample's size, so a ratio to it is higher on a slice.
"""

import time


def recipe_seconds(features=4, conditions=5, steps=300):
    """CPU seconds on one thread, scaled up from `steps` of them."""
    import torch  # Late, since a child process' peak memory starts from its parent's.
    from torch import nn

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
