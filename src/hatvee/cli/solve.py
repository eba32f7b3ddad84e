"""`hatvee solve`: optimise a pose graph."""

from __future__ import annotations

import json
import os
import sys
import time
from typing import Any

import click

from hatvee.cli import reporting
from hatvee.formats import inert, refusal
from hatvee.formats.graph_dialects import FORMATS
from hatvee.formats.picture import write_picture
from hatvee.formats.text import counted
from hatvee.posegraph import PoseGraph, PoseGraphResult
from hatvee.posegraph.objectives import OBJECTIVES

MOST_LISTED = 20  # rejected edges in the summary


@click.command()
@click.argument("source", metavar="IN")
@click.option("-o", "--output", metavar="OUT", help="Write the solved graph here, as a g2o file.")
@click.option("--format", type=click.Choice(FORMATS), help="Whose file IN is, where the file does not show it.")
@click.option(
    "--objective",
    type=click.Choice(OBJECTIVES),
    default="g2o",
    show_default=True,
    help="The cost: that of g2o, of GTSAM or of SE-Sync.",
)
@click.option("--robust", is_flag=True, help="Find and reject false loop closures. Odometry is trusted.")
@click.option("--drop-outliers", is_flag=True, help="Leave the edges that --robust rejects out of OUT.")
@click.option("--certify", is_flag=True, help="Bound the chordal cost from below, to prove a global optimum.")
@click.option("--plot", metavar="FILE", help="Draw the graph before and after, and the cost (.png, .svg, .pdf).")
@click.option("--json", "as_json", is_flag=True, help="Print the summary as one JSON object.")
@click.option("--repair", is_flag=True, help="Drop the translation-rotation terms of indefinite information.")
@click.option("--ignore", metavar="TAG", multiple=True, help="Go on without the records that have this unknown tag.")
@click.option("--max-iterations", type=click.IntRange(0), default=200, show_default=True, help="When to give up.")
def solve(
    source: str,
    output: str | None,
    format: str | None,
    objective: str,
    robust: bool,
    drop_outliers: bool,
    certify: bool,
    plot: str | None,
    as_json: bool,
    repair: bool,
    ignore: tuple[str, ...],
    max_iterations: int,
) -> None:
    """Optimise the pose graph in the g2o, TORO or iSAM file IN.

    The exit status is 0 if it is solved, 1 if it did not converge, and 2 for bad input.
    """
    if drop_outliers and not (robust and output is not None):
        raise click.UsageError("--drop-outliers needs --robust and -o")
    with reporting.errors_as_messages():
        if output is not None:
            reporting.check_destination(output)
        if plot is not None:
            reporting.check_picture(plot, [source, output])
        with reporting.progress() as show:
            graph = PoseGraph.read(source, format, objective=objective, repair=repair, ignore=ignore)
            if not len(graph.edges):
                raise refusal(source, None, "there are no edges, so there is nothing to solve")
            show("Solving")
            start = time.perf_counter()
            result = graph.solve(
                robust=robust,
                certify=certify,
                max_iterations=max_iterations,
                callback=lambda now: show(f"Iteration {now.iterations}: cost {now.cost:,.7g}"),
            )
            seconds = time.perf_counter() - start
            show("Writing")
            if output is not None:
                result.write(output, drop_outliers)
            if plot is not None:
                _draw(result, os.path.basename(source), plot)
        facts = _facts(result, seconds, robust)
        if as_json:
            click.echo(json.dumps(facts))
        else:
            _print_summary(facts, [path for path in (output, plot) if path is not None])
    sys.exit(reporting.DONE if result.converged else reporting.NOT_CONVERGED)


def _draw(result: PoseGraphResult, title: str, path: str) -> None:
    from hatvee.plot import solve_figure

    write_picture(path, solve_figure(result, title))


def _facts(result: PoseGraphResult, seconds: float, robust: bool) -> dict[str, Any]:
    """What --json prints, and the summary is made from."""
    facts = {
        "poses": len(result.ids),
        "landmarks": len(result.landmark_ids),
        "edges": len(result.edges),
        "parts": result.parts,
        "objective": result.objective,
        "initial_cost": float(result.initial_cost),
        "cost": float(result.cost),
        "iterations": result.iterations,
        "converged": bool(result.converged),
        "reason": result.reason,
        "seconds": seconds,
        "notes": list(result.notes),
    }
    if robust:
        facts |= {"outliers": result.outliers.tolist(), "outlier_ids": result.edges[result.outliers].tolist()}
    if (certificate := result.certificate) is not None:
        facts |= {
            "certified": bool(certificate.certified),
            "lower_bound": float(certificate.lower_bound),
            "chordal_cost": float(certificate.cost),
            "certificate": certificate.reason,
        }
    return facts


def _print_summary(facts: dict[str, Any], written: list[str]) -> None:
    from rich.table import Table
    from rich.text import Text

    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold")
    table.add_column(overflow="fold")

    def row(label: str, text: str, color: str = "") -> None:
        table.add_row(label, Text(text, style=color))

    sizes = [counted(facts[f"{noun}s"], noun) for noun in ("pose", "landmark", "edge", "part") if facts[f"{noun}s"]]
    row("Graph", ", ".join(sizes))
    row("Cost", f"{facts['initial_cost']:,.7g} -> {facts['cost']:,.7g} ({facts['objective']} objective)")
    effort = f"{counted(facts['iterations'], 'iteration')}, {facts['seconds']:.3g} s"
    if facts["converged"]:
        row("Converged", f"yes: {effort}", "green")
    else:
        row("Converged", f"no: {effort}; {facts['reason']}", "yellow")
    if "outliers" in facts:
        row("Rejected", _rejected(facts["outlier_ids"]))
    if "certified" in facts:
        row("Certificate", facts["certificate"], "green" if facts["certified"] else "yellow")
    for note in facts["notes"]:
        row("Note", note)
    for path in written:
        row("Wrote", inert(path, 500))
    reporting.print_rich(table)


def _rejected(ends: list[list[int]]) -> str:
    if not ends:
        return "no edges"
    listed = " ".join(f"{i}-{j}" for i, j in ends[:MOST_LISTED])
    if len(ends) > MOST_LISTED:
        listed += " ... (--json lists them all)"
    return f"{counted(len(ends), 'edge')}: {listed}"
