"""Pictures of trajectories. Importing this module loads Matplotlib."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from hatvee import formats
from hatvee.errors import InputError
from hatvee.groups import Group
from hatvee.groups.rotation import Rotation
from hatvee.motion.evaluation import PoseErrors, has_positions, positions

SIZE = 12, 5.6  # inches
REFERENCE_COLOUR = "0.65"
GAP = 20  # a curve over time is broken where a step is this many times the usual one


class Estimate(NamedTuple):
    name: str
    poses: Group  # in the reference's world
    errors: PoseErrors
    has_times: bool  # or else the times of the errors are the numbers of frames


def path_figure(times: np.ndarray, poses: Group, has_times: bool, title: str) -> Figure:
    """The map of one path, beside its coordinates over time."""
    figure = _figure(title)
    if isinstance(poses, Rotation):
        history = figure.subplots()
        coordinates = np.degrees(poses - poses[0])
        history.set_ylabel("rotation vector from the start (degrees)")
    else:
        above, history = figure.subplots(1, 2)
        path = positions(poses)
        plane = _map_plane(above, path)
        above.plot(*path[:, plane].T, linewidth=1, label="path")
        above.plot(*path[0, plane], "o", color="C2", label="start")
        above.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False)
        coordinates = path - path[0]
        history.set_ylabel("position from the start (m)")
    for axis, coordinate in enumerate(coordinates.T):
        history.plot(times - times[0] if has_times else times, coordinate, linewidth=1, label=_axis_name(axis))
    history.set_xlabel("time from the start (s)" if has_times else "frame")
    history.legend(loc="upper left", ncols=3)
    return figure


def comparison_figure(reference: Group, estimates: Sequence[Estimate], title: str) -> Figure:
    """One map of all the paths, beside their errors in position and in rotation over time."""
    figure = _figure(title)
    panels = []
    if any(estimate.errors.translation is not None for estimate in estimates):
        panels.append("translation")
    if any(estimate.errors.rotation is not None for estimate in estimates):
        panels.append("rotation")
    has_map = "translation" in panels
    axes: dict[str, Axes] = figure.subplot_mosaic([["map", panel] if has_map else [panel] for panel in panels])
    if has_map:
        _draw_map(axes["map"], positions(reference), estimates)

    starts = [estimate.errors.times[0] for estimate in estimates if estimate.has_times]
    for number, estimate in enumerate(estimates):
        errors = estimate.errors
        times = errors.times - min(starts) if estimate.has_times else errors.times
        if errors.translation is not None:
            _draw_errors(axes["translation"], times, errors.translation, number, f"{errors.translation_rmse:.4g} m")
        if errors.rotation is not None:
            rmse = f"{np.degrees(errors.rotation_rmse):.4g}°"
            _draw_errors(axes["rotation"], times, np.degrees(errors.rotation), number, rmse)

    labels = {"translation": "position error (m)", "rotation": "rotation error (degrees)"}
    for panel in panels:
        axes[panel].set(ylabel=labels[panel], ylim=(0, None))
        axes[panel].legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=3, frameon=False, borderaxespad=0)
    time_labels = {"time from the start (s)" if estimate.has_times else "frame" for estimate in estimates}
    axes[panels[-1]].set_xlabel(", or ".join(sorted(time_labels, reverse=True)))
    _name_the_paths(figure, estimates, has_map)
    return figure


def _figure(title: str) -> Figure:
    figure = Figure(figsize=SIZE, layout="constrained")
    if title:
        figure.suptitle(formats.inert(title, 120), parse_math=False, usetex=False)
    return figure


def _map_plane(above: Axes, path: np.ndarray) -> np.ndarray:
    """Set up a map on the two axes along which the path spreads most, and return those."""
    if path.shape[1] < 2:
        raise InputError("the positions have 1 coordinate; a map needs at least 2")
    plane = np.sort(np.argsort(-np.ptp(path, axis=0), kind="stable")[:2])
    above.set(xlabel=f"{_axis_name(plane[0])} (m)", ylabel=f"{_axis_name(plane[1])} (m)")
    above.ticklabel_format(style="plain", useOffset=False)
    above.set_aspect("equal", adjustable="datalim")
    return plane


def _draw_map(above: Axes, truth: np.ndarray, estimates: Sequence[Estimate]) -> None:
    plane = _map_plane(above, truth)
    above.plot(*truth[:, plane].T, color=REFERENCE_COLOUR, linewidth=2)
    for number, estimate in enumerate(estimates):
        if has_positions(estimate.poses):
            path = positions(estimate.poses)[:, plane]
            above.plot(*path.T, color=f"C{number}", linewidth=1, marker="o", markevery=[0])


def _draw_errors(history: Axes, times: np.ndarray, errors: np.ndarray, number: int, rmse: str) -> None:
    """A curve in the colour of the estimate of this number, with nothing drawn across gaps in time."""
    steps = np.diff(times)
    usual_step = np.median(steps[steps > 0]) if steps.any() else 0
    gaps = np.flatnonzero(steps > GAP * usual_step) + 1
    times = np.insert(times, gaps, np.nan)
    errors = np.insert(errors, gaps, np.nan)
    history.plot(times, errors, color=f"C{number}", linewidth=1, label=f"RMSE {rmse}")


def _name_the_paths(figure: Figure, estimates: Sequence[Estimate], has_map: bool) -> None:
    """One legend below the whole figure. The names are users' text, so none is read as a formula."""
    colours = [f"C{number}" for number in range(len(estimates))]
    names = [formats.inert(estimate.name) for estimate in estimates]
    if has_map:
        colours.insert(0, REFERENCE_COLOUR)
        names.insert(0, "reference")
    lines = [Line2D([], [], color=colour) for colour in colours]
    legend = figure.legend(lines, ["?"] * len(names), loc="outside lower center", ncols=3, frameon=False)
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=name, parse_math=False, usetex=False)  # set afterwards, as a legend hides names like _run


def _axis_name(axis: int) -> str:
    return "xyz"[axis] if axis < 3 else f"axis {axis}"
