"""Train poses with a PyTorch optimiser: align each of many noisy scans with one model."""

import argparse

import matplotlib.pyplot as plt
import torch

import hatvee as hv
from hatvee import SE3

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--plot", default="train_poses.png")
parser.add_argument("--device", default="cpu", help="such as cuda")
options = parser.parse_args()

torch.set_default_device(options.device)
torch.manual_seed(0)
model = torch.randn(50, 3)
truth = SE3.exp(0.5 * torch.randn(100, 1, 6))
scans = truth.apply(model) + 0.01 * torch.randn(100, 50, 3)

poses = hv.nn.Element(SE3.identity((100, 1))).float()
optimiser = torch.optim.Adam(poses.parameters(), lr=0.05)
losses = []
for _ in range(300):
    optimiser.zero_grad()
    loss = (poses().apply(model) - scans).square().mean()
    loss.backward()
    optimiser.step()
    losses.append(loss.item())

error = (poses() - truth).norm(dim=-1).max().item()
print(f"residual {losses[-1] ** 0.5:.4f} (noise 0.01); largest pose error {error:.4f}")

plt.semilogy(losses)
plt.gca().set(xlabel="step", ylabel="mean squared residual", title="100 poses trained with Adam")
plt.savefig(options.plot)
