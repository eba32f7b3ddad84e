"""Draws the figures of the manual into docs/images.

python docs/figures.py
"""

import runpy
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.colors import LightSource
from PIL import Image

import hatvee as hv
from hatvee import SE2, SO2
from hatvee.plot import solve_figure

BLUE, ORANGE, RED, GREY, INK = "#1f6fb4", "#e0701a", "#c81e1e", "#9aa3ad", "#222831"


def tangent_spaces():
    figure = plt.figure(figsize=(8.4, 3.9))
    circle = figure.add_axes((0.02, 0.02, 0.44, 0.88))
    circle.plot(*SO2.from_angle(np.linspace(0, 2 * np.pi, 200)).params.T, color=GREY)
    circle.plot([1, 1], [-1.05, 1.6], color=GREY, linewidth=1)
    theta = 1.3
    arrow(circle, [1, 0], [1, theta], ORANGE)
    arc = SO2.from_angle(np.linspace(0, theta, 50)).params
    circle.plot(*arc.T, color=BLUE, linewidth=2.5)
    for angle in np.linspace(0, theta, 5)[1:]:  # the line is wound onto the circle like a thread
        wound = np.linspace(0, angle, 30)
        thread = SO2.from_angle(wound).apply(np.column_stack([np.ones(30), angle - wound]))
        circle.plot(*thread.T, ":", color=GREY, linewidth=1)
    circle.plot(*arc[[0, -1]].T, "o", color=INK, markersize=5)
    circle.text(1.07, -0.05, "identity")
    circle.text(1.07, theta - 0.1, r"$\theta$", color=ORANGE, size=14)
    circle.text(-0.28, 0.68, r"Exp$(\theta)$", color=BLUE, size=13)
    circle.text(1.07, -0.95, "tangent line", color="dimgrey")
    circle.set(aspect="equal", xlim=(-1.15, 1.85), ylim=(-1.15, 1.65))
    circle.axis("off")

    ball = figure.add_axes((0.48, -0.02, 0.52, 0.98), projection="3d", computed_zorder=False)
    u, v = np.meshgrid(np.linspace(0, 2 * np.pi, 73), np.linspace(0, np.pi, 37))
    surface = np.cos(u) * np.sin(v), np.sin(u) * np.sin(v), np.cos(v)
    shades = plt.cm.Blues(0.42 - 0.36 * LightSource(160, 50).shade_normals(np.stack(surface, -1)))
    ball.plot_surface(*surface, facecolors=shades, shade=False, rstride=1, cstride=1, antialiased=False)
    X, tau = hv.Sphere(3).from_vector([0, -0.3, 1]), np.array([1.0, -0.55])
    basis = hv.jacobian(lambda X: X.as_vector())(X)
    plane = X.as_vector() + np.stack(np.meshgrid([-0.7, 1.25], [-0.75, 0.7]), -1) @ basis.T
    ball.plot_surface(*plane.transpose(2, 0, 1), color="#fbe3cf", alpha=0.55, shade=False, edgecolor=GREY)
    path, tip = (X + np.linspace(0, 1, 40)[:, None] * tau).as_vector(), X.as_vector() + basis @ tau
    ball.plot(*path.T, color=BLUE, linewidth=2.5)
    ball.quiver(*X.as_vector(), *(basis @ tau), color=ORANGE, linewidth=2.2, arrow_length_ratio=0.1)
    ball.plot(*np.stack([tip, path[-1]]).T, ":", color=GREY, linewidth=1)
    ball.plot(*path[[0, -1]].T, "o", color=INK, markersize=5)
    ball.text(*path[0] + [-0.2, 0, 0.03], "$X$", size=13)
    ball.text(*tip + [-0.15, 0, 0.14], r"$\tau$", color=ORANGE, size=14)
    ball.text(*path[-1] + [-0.4, 0, -0.25], r"$X \oplus \tau$", color=BLUE, size=13)
    ball.set(xlim=(-1, 1), ylim=(-1, 1), zlim=(-0.85, 1.15))
    ball.set_box_aspect((1, 1, 1), zoom=1.25)
    ball.set_proj_type("ortho")
    ball.view_init(20, -80)
    ball.axis("off")
    figure.text(0.22, 0.93, "The unit circle and its tangent line", ha="center", size=11)
    figure.text(0.74, 0.93, "A manifold and its tangent plane at X", ha="center", size=11)
    return figure


def left_and_right():
    figure, axes = plt.subplots(figsize=(6.6, 4.2), layout="constrained")
    X, tau = SE2.from_xyangle([2.5, 0.6, -0.3]), np.array([1.5, 0, 0.9])
    steps = np.linspace(0, 1, 41)[:, None] * tau
    moves = [
        (SE2.exp(steps), GREY, r"Exp$(\tau)$", (-0.75, 0.15)),
        (X.plus(steps), BLUE, "right: $X\\,$Exp$(\\tau)$\nin the body's frame", (0.3, -0.25)),
        (X.plus(steps, "left"), ORANGE, "left: Exp$(\\tau)\\,X$\nin the world's frame", (0.45, -0.05)),
    ]
    for path, colour, label, offset in moves:
        axes.plot(*path.translation.T, color=colour, linewidth=1.5)
        robots(axes, path[10:-1:10], colour, alpha=0.25)
        robots(axes, path[-1:], colour)
        axes.text(*path[-1].translation + offset, label, color="dimgrey" if colour == GREY else colour, size=11)
    robots(axes, SE2.stack([SE2.identity(), X]), INK)
    axes.text(-0.35, -0.4, "identity", size=11)
    axes.text(*X.translation + [-0.15, -0.4], "$X$", size=13)
    axes.set(aspect="equal", xlim=(-0.6, 6.1), ylim=(-0.6, 3.5), xlabel="x", ylabel="y")
    axes.set_title(r"One step $\tau$, forward and turning left, taken on each side", size=11)
    return figure


def banana():
    figure, panels = plt.subplots(1, 3, figsize=(8.4, 4.7), sharey=True, layout="constrained")
    rng, forward, sigma = np.random.default_rng(0), np.array([0.1, 0, 0]), np.array([0.01, 0.002, 0.075])
    X, belief, trail = SE2.identity(2000), hv.Gaussian(SE2.identity(), 0.0), []
    for _ in range(50):
        trail.append(X[:25].translation)
        X = X + (forward + sigma * rng.standard_normal((2000, 3)))
        belief = hv.propagate(lambda X, u: X + u, belief, hv.Gaussian(forward, np.diag(sigma**2)))

    ends = X.translation
    mean, covariance = ends.mean(0), np.cov(ends.T)
    clouds = {
        "Simulated robots": (ends, INK),
        "Draws from a Gaussian\nin x and y": (rng.multivariate_normal(mean, covariance, 2000), ORANGE),
        "Draws from a Gaussian\non SE(2)": (belief.sample(2000, rng).translation, BLUE),
    }
    ring = SO2.from_angle(np.linspace(0, 2 * np.pi, 200)).apply([1, 0])
    reach = np.linalg.norm(ends, axis=1).max()
    for axes, (title, (points, colour)) in zip(panels, clouds.items(), strict=True):
        too_far = np.linalg.norm(points, axis=1) > reach
        axes.plot(*points[~too_far].T, ".", color=colour, markersize=1.5, alpha=0.6)
        axes.plot(*points[too_far].T, ".", color=RED, markersize=2, label="beyond that")
        axes.plot(*(reach * ring.T), "--", color="dimgrey", linewidth=0.8, label="the farthest that a robot got")
        robots(axes, SE2.identity(1), INK, size=1.6)
        axes.set(aspect="equal", xlim=(-0.6, 6.8), ylim=(-4.8, 4.8), xlabel="x")
        axes.set_title(title, size=11)
        if points is not ends:
            axes.text(0, -4.3, f"{too_far.mean():.0%} too far", color=RED)
    panels[0].set_ylabel("y")
    panels[0].plot(*np.array([*trail, ends[:25]]).transpose(2, 0, 1), color=GREY, linewidth=0.5, alpha=0.6)
    ellipse = mean + 2 * ring @ np.linalg.cholesky(covariance).T
    panels[1].plot(*ellipse.T, color=ORANGE, linewidth=1.2)
    handles, labels = panels[0].get_legend_handles_labels()
    figure.legend(handles[::-1], labels[::-1], loc="outside lower center", ncols=2, frameon=False, markerscale=3)
    return figure


def demo():
    """What `make demo` draws."""
    simulate = runpy.run_path(Path(__file__).parent.parent / "examples" / "make_graph.py")["simulate"]
    return solve_figure(simulate().graph().solve(), "demo.g2o")


def arrow(axes, start, end, colour):
    style = {"arrowstyle": "-|>", "color": colour, "linewidth": 2.2, "shrinkA": 0, "shrinkB": 0}
    axes.annotate("", end, start, arrowprops=style)


def robots(axes, poses, colour, alpha=1.0, size=1.0):
    outline = size * np.array([[0.2, 0], [-0.13, 0.12], [-0.06, 0], [-0.13, -0.12]])
    axes.fill(*poses[:, None].apply(outline).T, color=colour, alpha=alpha, linewidth=0, zorder=3)


if __name__ == "__main__":
    plt.rcParams.update({"axes.spines.top": False, "axes.spines.right": False, "mathtext.fontset": "cm"})
    for draw in (tangent_spaces, left_and_right, banana, demo):
        file = Path(__file__).parent / "images" / f"{draw.__name__.replace('_', '-')}.png"
        draw().savefig(file, dpi=130)
        Image.open(file).convert("RGB").quantize(128).save(file, optimize=True)  # a palette makes the file a third
