"""A training step on a large rotation, against geoopt and PyTorch's `orthogonal` parametrisation, on one thread."""

import torch
from torch.nn.utils.parametrizations import orthogonal

import hatvee as hv
from benchmarks.timing import Call, Disagreement, Row, Skipped, Table, agree, best

RATE = 1e-3


class Run:
    """A rotation that is trained from the identity to match a batch of vectors with their targets."""

    def __init__(self, matrix, optimiser, x, y):
        self.matrix = matrix
        self.optimiser = optimiser
        self.x = x
        self.y = y

    def loss(self):
        return (self.x @ self.matrix() - self.y).square().sum(1).mean()

    def step(self):
        self.optimiser.zero_grad()
        self.loss().backward()
        self.optimiser.step()

    @torch.no_grad()
    def drift(self):
        """The largest entry of RᵀR - I."""
        R = self.matrix().double()
        return float((R.T @ R - torch.eye(len(R))).abs().max())


def batch(n, count=64):
    x = torch.randn(count, n, generator=torch.Generator().manual_seed(0))
    return x, x @ hv.SO(n).random(rng=0).to(torch.float32).as_matrix()


def ours(n, optimiser):
    rotation = hv.nn.Element(hv.SO(n).identity(), "cayley").float()
    Optimiser = getattr(torch.optim, optimiser)
    return Run(lambda: rotation().as_matrix(), Optimiser(rotation.parameters(), lr=RATE), *batch(n))


def with_geoopt(n, optimiser, canonical):
    try:
        import geoopt
    except ImportError:
        raise Skipped("geoopt is not installed") from None
    R = geoopt.ManifoldParameter(torch.eye(n), manifold=geoopt.Stiefel(canonical=canonical))
    return Run(lambda: R, getattr(geoopt.optim, f"Riemannian{optimiser}")([R], lr=RATE), *batch(n))


def with_parametrisation(n, optimiser):
    """Cayley's is the fastest of its maps on a square matrix."""
    layer = torch.nn.Linear(n, n, bias=False)
    torch.nn.init.eye_(layer.weight)
    orthogonal(layer, orthogonal_map="cayley")
    return Run(lambda: layer.weight, getattr(torch.optim, optimiser)(layer.parameters(), lr=RATE), *batch(n))


def training_steps():
    """The sides differ in their metrics, so their paths differ. Each must lower the same loss and stay orthogonal."""
    torch.set_num_threads(1)
    for n in 256, 1024:
        for optimiser in "SGD", "Adam":
            peers = {
                "geoopt, QR": with_geoopt(n, optimiser, canonical=False),
                "geoopt, Cayley": with_geoopt(n, optimiser, canonical=True),
                "PyTorch orthogonal": with_parametrisation(n, optimiser),
            }
            runs = [ours(n, optimiser), *peers.values()]
            work = f"SO({n}), {optimiser}"
            first = runs[0].loss().item()
            for run in runs:
                agree(f"{work}, the first loss", run.loss().item(), first, 1e-5)
            seconds, *others = best(*(Call(run.step) for run in runs))
            if not all(run.loss() < first and run.drift() < 1e-3 for run in runs):
                raise Disagreement(f"{work}: a side did not lower the loss, or left the group")
            theirs, peer = min(zip(others, peers, strict=True))
            yield Row(work, seconds, peer, theirs)


def long_run(n=256, steps=10_000):
    """Print how far from the group a long run in float32 strays. Run it with `python -m benchmarks.training`."""
    run = ours(n, "Adam")
    worst = 0.0
    for step in range(steps):
        run.step()
        if step % 10 == 9:
            worst = max(worst, run.drift())
    print(f"SO({n}) in {steps:,} steps: the loss ends at {run.loss():.2g}; RᵀR - I has no entry above {worst:.2g}")


TABLES = [Table(training_steps, least=1)]

if __name__ == "__main__":
    long_run()
