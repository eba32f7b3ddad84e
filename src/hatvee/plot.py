"""The picture of a solved pose graph: before, after, and the cost on the way. Importing this loads Matplotlib."""

from __future__ import annotations

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from hatvee.formats import inert
from hatvee.posegraph import PoseGraphResult

_STYLES: dict[str, dict[str, Any]] = {
    "loop closures": {"color": "#e69f00", "alpha": 0.7},
    "sightings": {"color": "#009e73", "alpha": 0.25},
    "rejected": {"color": "#d7191c", "alpha": 0.35},
    "odometry": {"color": "#0b4f9e"},
}
FEW_REJECTED = 50  # up to so many are drawn boldly over the map; more would hide it, and are drawn faintly
_BOLD: dict[str, Any] = {"linewidth": 1.2, "alpha": 0.9, "marker": ".", "markersize": 4, "zorder": 3}
FLAT = 0.15  # a map whose smallest extent is below this part of its largest is clearer from above


def solve_figure(result: PoseGraphResult, title: str) -> Figure:
    figure = Figure(figsize=(13, 4.8), layout="constrained")
    figure.suptitle(inert(title, 120), parse_math=False, usetex=False)
    grid = figure.add_gridspec(1, 3, width_ratios=[3, 3, 2])
    before = _positions(result.initial_poses, result.initial_landmarks)
    after = _positions(result.poses, result.landmarks)
    shown = _coordinates_to_show(after)
    edges = _edges_by_kind(result)

    panels = [("Before", before, result.initial_cost), ("After", after, result.cost)]
    for k, (name, positions, cost) in enumerate(panels):
        axes = figure.add_subplot(grid[k], projection="3d" if len(shown) == 3 else None)
        _draw_map(axes, positions[:, shown], edges, len(result.ids))
        labels = {f"{axis}label": "xyz"[column] for axis, column in zip("xyz", shown, strict=False)}
        axes.set(title=f"{name}: cost {cost:,.7g}", **labels)
    legend = figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=6, frameon=False)
    for line in legend.get_lines():
        line.set(linewidth=2, alpha=1)
    _draw_costs(figure.add_subplot(grid[2]), result)
    return figure


def _positions(poses: Any, landmarks: np.ndarray) -> np.ndarray:
    """Those of the poses, and then of the landmarks."""
    return np.vstack([poses.translation, landmarks]) if len(landmarks) else poses.translation


def _coordinates_to_show(positions: np.ndarray) -> np.ndarray:
    """All of them or, for a flat map in space, the two in which it is widest."""
    extents = np.ptp(positions, axis=0)
    if extents.min() > FLAT * extents.max():
        return np.arange(len(extents))
    return np.sort(np.argsort(-extents, kind="stable")[:2])


def _edges_by_kind(result: PoseGraphResult) -> dict[str, np.ndarray]:
    """The edges of each kind, as pairs of rows of `_positions`. Priors are left out."""
    ids = np.append(result.ids, result.landmark_ids)
    order = np.argsort(ids)
    ends = order[np.searchsorted(ids, result.edges, sorter=order)]
    gap = abs(ends[:, 1] - ends[:, 0])
    kinds = np.where(gap == 1, "odometry", "loop closures")
    kinds[ends[:, 1] >= len(result.ids)] = "sightings"
    kinds[result.outliers] = "rejected"
    return {kind: ends[(kinds == kind) & (gap > 0)] for kind in _STYLES}


def _draw_map(axes: Axes, positions: np.ndarray, edges: dict[str, np.ndarray], pose_count: int) -> None:
    width = float(np.clip(30 / np.sqrt(pose_count), 0.25, 1.2))
    for kind, ends in edges.items():
        if not len(ends):
            continue
        # One line with gaps draws far faster than a line for each edge.
        gaps = np.full((len(ends), 1, positions.shape[1]), np.nan)
        line = np.concatenate([positions[ends], gaps], axis=1).reshape(-1, positions.shape[1])
        style: dict[str, Any] = _STYLES[kind] | {"linewidth": width}
        if kind == "rejected" and len(ends) <= FEW_REJECTED:
            style |= _BOLD
        axes.plot(*line.T, label=f"{kind} ({len(ends):,})", **style)

    landmarks = positions[pose_count:]
    if len(landmarks):
        color = _STYLES["sightings"]["color"]
        axes.plot(*landmarks.T, ".", markersize=4, color=color, label=f"landmarks ({len(landmarks):,})")
    lone = np.setdiff1d(np.arange(pose_count), np.append(edges["odometry"], edges["loop closures"]))
    if len(lone):
        axes.plot(*positions[lone].T, ".", markersize=3, label=f"lone poses ({len(lone):,})", **_STYLES["odometry"])
    axes.set_aspect("equal", adjustable="datalim")


def _draw_costs(axes: Axes, result: PoseGraphResult) -> None:
    color = _STYLES["odometry"]["color"]
    axes.plot(result.history, "o-", color=color, markersize=4)
    if not np.isclose(result.history[0], result.initial_cost, atol=0):
        axes.plot([0, 0], [result.initial_cost, result.history[0]], ":", color="0.5")
        axes.plot(0, result.initial_cost, "s", color="0.5", label="as given")
        axes.plot(0, result.history[0], "D", color=color, label="first guess")
        axes.legend()
    axes.set(title="Cost", xlabel="iteration", yscale="log" if result.history.min() > 0 else "linear")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
