"""A smoother's graph as a `Solution`, which holds only data."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from hatvee import storage
from hatvee.groups import Manifold
from hatvee.groups.manifold import describe
from hatvee.smoother.core import Core, numbers_of
from hatvee.smoother.descent import Descent
from hatvee.smoother.forms import Form
from hatvee.smoother.handles import Entry
from hatvee.solver import Solution, Term
from hatvee.solver.variables import Declaration


def solution_of(
    core: Core, entries: Iterable[Entry], terms: Mapping[Term, Sequence[int]], empty: Mapping[Term, Form], end: Descent
) -> Solution:
    """The Jacobians are those of the rows' models, so that its covariances are the smoother's."""
    by_manifold: dict[type[Manifold], list[int]] = defaultdict(list)
    declarations: list[Declaration] = []
    for entry in entries:
        declarations += entry.handle.declarations
        by_manifold[entry.handle.kind.manifold] += entry.records

    manifolds = []
    blocks = np.full(len(core.heap.graph.integers), -1, np.int32)  # by record
    count = 0
    for M, records in by_manifold.items():
        # A variable that has left a batch keeps its place there, with no value and no rows.
        variables = np.array(records, np.int64)
        present = variables > 0
        params = np.full((len(variables), M.param_size), np.nan)
        fixed = np.zeros((len(variables), M.dof), bool)
        if present.any():
            params[present] = core.estimates(variables[present])
            fixed[present] = core.heap.graph.reals[numbers_of(M, variables[present]).fixed] > 0
        moving = variables[~fixed.all(axis=1)]
        blocks[moving] = count + np.arange(len(moving))
        count += len(moving)
        manifolds.append({"manifold": describe(M), "params": params, "fixed": fixed})

    groups = [_group(core, form, own, blocks) for form, own in _terms_by_form(core, terms).items()]
    groups += [_empty_group(term, form) for term, form in empty.items()]
    groups += [_prior_group(core, prior, blocks) for prior in core.priors if core.heap.members.height[prior]]
    constant = core.heap.status.spent[0] + core.heap.status.retired[0]
    fields = {
        "cost": end.history[-1] + constant,
        "converged": end.verdict.converged,
        "reason": end.verdict.reason,
        "history": np.array(end.history) + constant,
        "declarations": declarations,
        "manifolds": manifolds,
        "groups": groups,
    }
    return storage.load("Solution", 2, fields)


def _terms_by_form(core: Core, terms: Mapping[Term, Sequence[int]]) -> dict[Form, dict[Term, Sequence[int]]]:
    """The rows that the last update took in. Those whose terms are no longer whole make one more term."""
    groups: dict[Form, dict[Term, Sequence[int]]] = defaultdict(dict)
    listed = set(core.new_rows)
    for term, rows in terms.items():
        if rows[0] not in listed:
            groups[core.forms[rows[0]]][term] = rows
            listed.update(rows)
    for form, all_rows in core.rows_by_form().items():
        if rest := [row for row in all_rows.tolist() if row not in listed]:
            groups[form][Term("other rows", (len(rest),), (form.height,))] = rest
    return groups


def _group(core: Core, form: Form, terms: Mapping[Term, Sequence[int]], blocks: np.ndarray) -> storage.Fields:
    rows = np.array([row for own in terms.values() for row in own])
    found = form.evaluate(core.params_of(rows), core.data_of(rows))
    return {
        "terms": list(terms),
        "residuals": found.plain,
        "whitened": found.whitened,
        "jacobians": core.jacobians_of(rows),
        "weights": None if form.loss is None else found.weights,
        "blocks": blocks[core.variables_of(rows)].astype(np.int64),
        "widths": [M.dof for M in form.manifolds],
    }


def _empty_group(term: Term, form: Form) -> storage.Fields:
    return {
        "terms": [term],
        "residuals": np.empty((0, form.height)),
        "whitened": np.empty((0, form.height)),
        "jacobians": np.empty((0, form.height, form.width)),
        "weights": None,
        "blocks": np.empty((0, len(form.manifolds)), np.int64),
        "widths": [M.dof for M in form.manifolds],
    }


def _prior_group(core: Core, prior: int, blocks: np.ndarray) -> storage.Fields:
    reals = core.heap.graph.reals
    model = core.model(prior)
    places = [numbers_of(core.manifolds[v], np.array([v])) for v in model.variables.tolist()]
    r = model.r + model.J @ np.hstack([reals[own.travel[0]] + reals[own.step[0]] for own in places])
    return {
        "terms": [Term("marginal prior", (), r.shape)],
        "residuals": r[None],
        "whitened": r[None],
        "jacobians": model.J[None],
        "weights": None,
        "blocks": blocks[model.variables[None]].astype(np.int64),
        "widths": [own.step.size for own in places],
    }
