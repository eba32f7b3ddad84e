"""A recorded function as one straight line with its captured values as constants, or the reason why it has none."""

from __future__ import annotations

from hatvee.calculus.recording import Recording
from hatvee.errors import LimitError, TraceError
from hatvee.expr import Traced
from hatvee.expr.graph import Graph
from hatvee.expr.nodes import Node, literal
from hatvee.expr.scalars import Line
from hatvee.expr.tables import Table
from hatvee.runtime.arrays import work
from hatvee.runtime.flattening import flat
from hatvee.runtime.libraries import to_numpy
from hatvee.runtime.unrolling import straight_line

MAX_WORK = 2_000_000  # operations before zeros are folded, and numbers read or written


def line_of(recording: Recording) -> Line:
    name = recording.formula.name
    if any(isinstance(value, Traced) for value in recording.captured):
        raise TraceError(f"{name} captures a traced value; call export_c outside of jit and jacobian")
    constants = [literal(to_numpy(value)) for value in recording.captured]
    graph = recording.formula.graph
    inputs = graph.inputs[: -len(constants)]
    graph = flat(Graph(inputs, graph.inline(inputs + constants)))

    for node in graph.nodes:
        if node.op == "step":
            raise TraceError(
                f"{name} cannot be exported: it uses {_step_name(node)}, which works on whole arrays in Python. "
                "Compute that part outside, and pass its result as an argument"
            )
    size = sum(map(work, graph.nodes)) + sum(x.size for x in graph.inputs + graph.outputs)
    if size > MAX_WORK:
        raise LimitError(
            f"{name} takes about {size:,} operations, and export_c writes out at most {MAX_WORK:,}; "
            "export the function of one row or element, and loop over those in C"
        )
    return straight_line(graph)


def _step_name(step: Node) -> str:
    if isinstance(step.detail, Table):
        return "hv.lookup" if step.detail.knots is None else f"np.interp with {len(step.detail.values) + 1} knots"
    function = getattr(step.detail, "func", step.detail)  # of a partial
    name = getattr(function, "__name__", type(function).__name__)
    module = str(getattr(function, "__module__", ""))
    return f"the step {module}.{name}" if module.startswith("hatvee.") else f"the primitive {name!r}"
