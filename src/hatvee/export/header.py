"""`export_c`: the text of a header, from its opening comment to the function's body."""

from __future__ import annotations

import hashlib
import textwrap
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from hatvee.calculus import Compiled, value_and_jacobian
from hatvee.calculus.arguments import flatten
from hatvee.calculus.parameters import parameters
from hatvee.calculus.recording import name_of
from hatvee.errors import InputError
from hatvee.export.lines import line_of
from hatvee.export.names import Names, function_identifier
from hatvee.export.pointers import Pointer, jacobian_contents, named_arrays, tangent_contents
from hatvee.expr.scalars import Line, Scalar
from hatvee.groups import Side
from hatvee.native.lines.branches import branches
from hatvee.runtime.c_code import INDENT, Emitter, Real, block

_WIDTH = 120

_HEADER = """\
{comment}

#ifndef {guard}
#define {guard}

#include <math.h>

// Define this as nothing to make a library of the header, or as `__device__ inline` for CUDA.
#ifndef HATVEE_LINKAGE
#define HATVEE_LINKAGE static inline
#endif

HATVEE_LINKAGE
{function}

#endif
"""


class _Jacobian(NamedTuple):
    name: str
    argument: Pointer
    side: Side


@dataclass
class _Function:
    """What is exported. The line's outputs are the `values` and then the `jacobians`."""

    name: str
    real: Real
    arguments: list[Pointer]
    values: list[Pointer]
    jacobians: list[_Jacobian]
    output: Side
    line: Line
    names: Names

    def inputs(self, argument: int) -> list[Scalar]:
        """The numbers of an argument that are read, in their order."""
        found = [value for value in self.line.operations if value.op == "input" and value.place[0] == argument]
        return sorted(found, key=lambda value: value.place)


def export_c(
    function: Callable[..., Any],
    *examples: Any,
    name: str | None = None,
    wrt: int | Sequence[int] = (),
    inputs: Side | Sequence[Side] = "right",
    output: Side = "right",
    dtype: DTypeLike = np.float64,
) -> str:
    """The source of a C99 header that computes `function`, and its Jacobians in the arguments at the positions `wrt`.

    The `examples` give the kind and shape of each argument, as in a call of `jit(function)`. Their numbers do not
    matter. `inputs` and `output` are the sides, as in `jacobian`. `dtype` is `np.float64` or `np.float32`.

    Elements are passed as their `params`, and matrices by rows. A Jacobian whose pointer is null is skipped.

    >>> X = SE3.identity()
    >>> source = hv.export_c(lambda a, b: b - a, X, X, name="error", wrt=1)
    >>> [line for line in source.splitlines() if line.startswith("void")]
    ['void error(const double *a, const double *b, double *value, double *J_b) {']
    """
    real = _real(dtype)
    name = _function_name(function, name)
    positions = tuple(wrt) if isinstance(wrt, Iterable) else (wrt,)
    compiled = value_and_jacobian(function, positions, inputs, output) if positions else Compiled(function)
    layouts = tuple(flatten(example, []) for example in examples)
    recording = compiled.recording(layouts)
    line = line_of(recording)
    graph = recording.formula.graph

    names = Names(name)
    result = recording.result[1][0] if positions else recording.result
    values = [
        Pointer(names.claim(wish), manifold, y.shape)
        for (wish, manifold), y in zip(named_arrays("value", result), graph.outputs, strict=False)
    ]
    shapes = iter(recording.formula.shapes)
    by_argument = [
        [Pointer(names.claim(wish), manifold, next(shapes)) for wish, manifold in named_arrays(parameter.name, layout)]
        for parameter, layout in zip(parameters(function, len(layouts)), layouts, strict=True)
    ]
    jacobians = []
    for k, position in enumerate(positions):
        (argument,) = by_argument[position]
        side = inputs if isinstance(inputs, str) else inputs[k]
        jacobians.append(_Jacobian(names.claim(f"J_{argument.name}"), argument, side))

    arguments = [pointer for pointers in by_argument for pointer in pointers]
    return _header(_Function(name, real, arguments, values, jacobians, output, line, names))


def _real(dtype: DTypeLike) -> Real:
    spelling = getattr(dtype, "__name__", str(dtype))
    if dtype is float or spelling in ("float64", "double"):
        return "double"
    if spelling in ("float32", "float"):  # in a header, the word "float" means what it does in C
        return "float"
    raise InputError(f"the dtype is {dtype!r:.80}; it must be np.float64 or np.float32")


def _function_name(function: Callable[..., Any], name: str | None) -> str:
    if name is None:
        return function_identifier(name_of(function).replace("<lambda>", "formula"))
    if not isinstance(name, str) or function_identifier(name) != name:
        raise InputError(
            f"the name is {name!r:.80}; it must be an identifier that C, C++ and their libraries leave free, "
            f"such as {function_identifier(str(name))!r:.80}"
        )
    return name


def _header(function: _Function) -> str:
    code = "\n".join(block(_signature(function), _body(function)))
    # With the digest, two different functions of one name clash, where the second would silently be left out.
    digest = hashlib.sha256(code.encode()).hexdigest()[:8]
    guard = f"HATVEE_{function.name.rstrip('_')}_{digest}".upper()
    return _HEADER.format(comment=_comment(function), guard=guard, function=code)


def _comment(function: _Function) -> str:
    inputs = [
        (pointer.name, pointer.contents() + ("" if function.inputs(k) else " (never read)"))
        for k, pointer in enumerate(function.arguments)
    ]
    outputs = [(pointer.name, pointer.contents()) for pointer in function.values]
    for name, argument, side in function.jacobians:
        outputs.append((name, jacobian_contents(function.values[0], function.output, argument, side)))

    width = max(len(name) for name, _ in inputs + outputs)
    lines = [f"{function.name}: written by hatvee's export_c. To change it, change the Python and export again.", ""]
    for heading, rows in ("in ", inputs), ("out", outputs):
        lines += [f"{heading}  {name:{width}}  {contents}" for name, contents in rows]
    lines += ["", "Input is not checked: rotations must be normalised. An output may overwrite an input."]

    if function.jacobians:
        lines.append("A Jacobian whose pointer is null is skipped.")
        perturbed = [function.values[0], *(jacobian.argument for jacobian in function.jacobians)]
        if manifolds := dict.fromkeys(pointer.manifold for pointer in perturbed if pointer.manifold):
            lines.append("An element X moves to X Exp(d) on the right, and to Exp(d) X on the left.")
            lines += map(tangent_contents, manifolds)
    return "\n".join(f"// {line}".rstrip() for line in lines)


def _signature(function: _Function) -> str:
    pointers = [f"const {function.real} *{pointer.name}" for pointer in function.arguments]
    pointers += [f"{function.real} *{pointer.name}" for pointer in function.values]
    pointers += [f"{function.real} *{jacobian.name}" for jacobian in function.jacobians]
    signature = f"void {function.name}({', '.join(pointers)})"
    if len(signature) < _WIDTH - len(" {"):
        return signature
    return f"void {function.name}(\n" + textwrap.indent(",\n".join(pointers), INDENT) + ")"


def _body(function: _Function) -> list[str]:
    """Read every input, write the value, and then do only the work that the wanted Jacobians need."""
    line = function.line
    body = []
    inputs: dict[Scalar, str] = {}
    for k, pointer in enumerate(function.arguments):
        read = function.inputs(k)
        if not read:
            body.append(f"(void){pointer.name};")
        for number in read:
            _, index = number.place
            inputs[number] = function.names.claim(f"{pointer.name}_{index}")
            body.append(f"const {function.real} {inputs[number]} = {pointer.name}[{index}];")
    emitter = Emitter(line, function.real, inputs, function.names.temporaries(), branches(line))

    for pointer, numbers in zip(function.values, line.outputs, strict=False):
        body += ["", *_stores(emitter, pointer.name, numbers)]

    matrices = dict(zip([name for name, *_ in function.jacobians], line.outputs[len(function.values) :], strict=True))
    users = Counter(value for numbers in matrices.values() for value in emitter.needs(numbers))
    if shared := [value for value, count in users.items() if count > 1]:
        body += ["", f"if ({' && '.join('!' + name for name in matrices)}) return;", *emitter.compute(shared)]
    for name, entries in matrices.items():
        body += ["", *block(f"if ({name})", _stores(emitter, name, entries))]
    return body


def _stores(emitter: Emitter, pointer: str, numbers: list[Scalar | float]) -> list[str]:
    """Each number is stored as soon as it is known, which frees its register."""
    statements = [] if numbers else [f"(void){pointer};"]
    for index, number in enumerate(numbers):
        statements += emitter.compute([number])
        statements.append(f"{pointer}[{index}] = {emitter.text(number)};")
    return statements
