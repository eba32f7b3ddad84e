"""`hatvee compare`: score estimated trajectories against a reference."""

from __future__ import annotations

import math
import re
from typing import NamedTuple

import click

from hatvee.cli import reporting
from hatvee.cli.sources import numbered_like, read_source, split_topic
from hatvee.errors import InputError
from hatvee.formats import inert, refusal
from hatvee.formats.units import TIME
from hatvee.motion.evaluation import PoseErrors, Summary, Unit, unit_name
from hatvee.motion.trajectory import Trajectory, moved_by
from hatvee.runtime import uncompiled

ALIGNMENTS = {
    "rigid": "after the best rigid alignment",
    "scale": "after the best alignment with scale",
    "origin": "after aligning the first poses",
    "none": "without alignment",
}
FEWEST_PAIRS = {"rigid": 2, "scale": 3, "origin": 2, "none": 1}  # fewer positions always fit exactly
DEGREES = 180 / math.pi  # in a radian
FIGURES = "rmse", "mean", "median", "max"  # those that the table shows


class Span(NamedTuple):
    """The distance between the two poses of a relative error."""

    size: float
    unit: Unit  # "frames", "seconds" or "metres"

    def __str__(self) -> str:
        return f"{self.size:g} {self.unit.removesuffix('s') if self.size == 1 else self.unit}"


class Score(NamedTuple):
    """One estimate against the reference."""

    source: str
    aligned: Trajectory
    scale: float
    absolute: PoseErrors
    relative: PoseErrors | None  # None for a single pair of poses


def _parse_span(context: click.Context, option: click.Parameter, text: str) -> Span:
    parts = re.fullmatch(r"(.*?) *([a-z]*)", text.strip(), re.DOTALL)
    assert parts is not None  # any text matches
    try:
        span = Span(float(parts[1]), unit_name(parts[2] or "frames"))
    except ValueError:
        span = None
    if span is None or not 0 < span.size < math.inf:
        raise click.BadParameter(f"'{inert(text)}' must be a positive number and a unit, such as 10m, 1s or 5f")
    return span


@click.command()
@click.argument("reference")
@click.argument("estimates", metavar="ESTIMATE...", nargs=-1, required=True)
@click.option(
    "--align",
    type=click.Choice(list(ALIGNMENTS)),
    default="rigid",
    show_default=True,
    help="How to move each estimate into the reference's world. A monocular one needs scale.",
)
@click.option(
    "--delta",
    metavar="SPAN",
    default="1f",
    show_default=True,
    callback=_parse_span,
    help="The span of the relative error, in metres (10m), seconds (1s) or frames (5f).",
)
@click.option("--plot", metavar="FILE", help="Draw the paths and their errors (.png, .svg, .pdf).")
@click.option("--json", "as_json", is_flag=True, help="Print the figures as one JSON object.")
@click.option(
    "--tolerance",
    metavar="SECONDS",
    type=click.FloatRange(0),
    default=0.01,
    show_default=True,
    help="How far apart the times of two paired poses may be.",
)
@click.option("--columns", metavar="NAMES", help="The estimates' columns, such as 't x y z qw qx qy qz'.")
@click.option("--time-unit", type=click.Choice(list(TIME)), help="The unit of the estimates' stamps.")
@click.option("--reference-columns", metavar="NAMES", help="The reference's columns.")
@click.option("--reference-time-unit", type=click.Choice(list(TIME)), help="The unit of the reference's stamps.")
def compare(
    reference: str,
    estimates: tuple[str, ...],
    align: str,
    delta: Span,
    plot: str | None,
    as_json: bool,
    tolerance: float,
    columns: str | None,
    time_unit: str | None,
    reference_columns: str | None,
    reference_time_unit: str | None,
) -> None:
    """Print the errors of each ESTIMATE against the trajectory REFERENCE.

    Each is a table (TUM, KITTI, EuRoC, or any with a header), a solved pose graph, or a ROS bag. A bag's topic follows
    a colon: run.bag:/odom, or run.bag:/tf:map.base_link. The exit status is 0, or 2 for bad input.
    """
    with reporting.errors_as_messages(), uncompiled():
        if plot is not None:
            reporting.check_picture(plot, [split_topic(source)[0] for source in (reference, *estimates)])
        with reporting.progress() as show:
            truth = read_source(reference, reference_columns, reference_time_unit, show)
            scores = []
            for source in estimates:
                estimate = read_source(source, columns, time_unit, show)
                try:
                    path = numbered_like(estimate, truth)
                    scores.append(_score(source, path, truth.path, align, delta, tolerance))
                except InputError as error:
                    raise refusal(source, None, f"against {inert(reference, 200)}, {error}") from error
            if plot is not None:
                show("Drawing")
                _draw(plot, truth.path, scores, f"Against {reference}, {ALIGNMENTS[align]}")
        if as_json:
            click.echo(_json(reference, scores, align, delta))
        else:
            click.echo(_report(scores, align, delta))


def _score(source: str, estimate: Trajectory, truth: Trajectory, align: str, delta: Span, tolerance: float) -> Score:
    aligned = estimate
    scale = 1.0
    if align != "none":
        alignment = estimate.alignment(truth, align == "scale", origin=align == "origin", tolerance=tolerance)
        aligned = moved_by(alignment, estimate)
        scale = alignment.scale

    absolute = aligned.absolute_error(truth, tolerance=tolerance)
    pairs = len(absolute.times)
    if pairs < FEWEST_PAIRS[align]:
        raise InputError(
            f"only {pairs} of its {len(estimate):,} poses can be paired, and alignment would hide their error; "
            "check the units of time and --tolerance, or give --align none"
        )
    relative = None
    if pairs > 1:
        relative = aligned.relative_error(truth, delta.size, delta.unit, tolerance=tolerance)
    return Score(source, aligned, scale, absolute, relative)


def _draw(path: str, truth: Trajectory, scores: list[Score], title: str) -> None:
    from hatvee.formats.picture import write_picture
    from hatvee.motion import drawing

    estimates = [
        drawing.Estimate(score.source, score.aligned.poses, score.absolute, score.aligned.has_times) for score in scores
    ]
    write_picture(path, drawing.comparison_figure(truth.poses, estimates, title))


# The figures


def _summaries(errors: PoseErrors) -> tuple[Summary | None, Summary | None]:
    """Those of the translation, and of the rotation in degrees."""
    translation = None if errors.translation is None else errors.translation_summary
    rotation = None if errors.rotation is None else Summary(*(DEGREES * x for x in errors.rotation_summary))
    return translation, rotation


def _error_facts(errors: PoseErrors) -> dict[str, object]:
    translation, rotation = _summaries(errors)
    return {
        "pairs": len(errors.times),
        "translation": translation and translation._asdict(),
        "rotation_degrees": rotation and rotation._asdict(),
    }


def _facts(score: Score, delta: Span) -> dict[str, object]:
    relative = score.relative and {"delta": delta.size, "unit": delta.unit, **_error_facts(score.relative)}
    return {"file": score.source, **_error_facts(score.absolute), "scale": score.scale, "relative": relative}


def _json(reference: str, scores: list[Score], align: str, delta: Span) -> str:
    import json

    return json.dumps({"reference": reference, "align": align, "estimates": [_facts(score, delta) for score in scores]})


def _report(scores: list[Score], align: str, delta: Span) -> str:
    """The tables as plain text, in which no figure is ever cut or folded to fit a terminal."""
    absolute = [(score.source, score.absolute) for score in scores]
    relative = [(score.source, score.relative) for score in scores if score.relative is not None]
    parts = [_table(f"Absolute error, {ALIGNMENTS[align]}", absolute)]
    if relative:
        parts.append(_table(f"Relative error over {delta}", relative))
    if align == "scale":
        parts.append("\n".join(f"Scale of {inert(score.source, 200)}: {score.scale:.6g}" for score in scores))
    return "\n\n".join(parts)


def _table(title: str, errors_by_source: list[tuple[str, PoseErrors]]) -> str:
    rows = [["", "pairs", "", *FIGURES]]
    for source, errors in errors_by_source:
        start = [inert(source, 200), f"{len(errors.times):,}"]
        for unit, summary in zip(("metres", "degrees"), _summaries(errors), strict=True):
            if summary is not None:
                rows.append([*start, unit, *(f"{getattr(summary, figure):.6f}" for figure in FIGURES)])
                start = ["", ""]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]
    return "\n".join([click.style(title, bold=True), *lines])
