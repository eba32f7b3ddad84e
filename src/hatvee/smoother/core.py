"""A smoother's graph by the numbers of its records: edits, estimates and marginalisation. It knows no handle."""

from __future__ import annotations

import struct
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from hatvee.groups import Manifold
from hatvee.groups.access import formulas_of
from hatvee.smoother import fronts, marginals, ordering, steps
from hatvee.smoother.forms import Call, Form
from hatvee.smoother.heap import Heap
from hatvee.smoother.loops import loop_of
from hatvee.smoother.records import (
    DONE,
    FRONT,
    LINK_FIELDS,
    MEMBER_FIELDS,
    PRIOR,
    ROOT,
    VARIABLE_FIELDS,
    Forms,
    Numbers,
)

Key = TypeVar("Key")
Place = TypeVar("Place", int, np.ndarray)

FOR_GOOD = 2**62  # the epoch of an estimate that never changes
IDLE_FORMS = 16  # so many forms may stay without rows, before those are let go


class _Layout(NamedTuple):
    """What the records of one manifold, or of one form, have in common."""

    form: int  # its record
    words: int
    packing: struct.Struct  # writes a whole new record


class LinearRow(NamedTuple):
    """The model weight ‖r + J δ‖² + offset."""

    variables: np.ndarray
    r: np.ndarray
    J: np.ndarray
    weight: float
    offset: float


class Core:
    """Rows are added and removed by the next update. Until then they are only noted."""

    def __init__(self) -> None:
        self.heap = Heap()
        self.manifolds: dict[int, type[Manifold]] = {}  # of each variable
        self.forms: dict[int, Form] = {}  # of each row that is no prior
        self.priors: dict[int, int] = {}  # the words of each
        self.new_rows: dict[int, None] = {}  # a set with an order
        self.removed: list[int] = []
        self.is_void = False  # whether the rows' models and the factor have to be made again
        self._layouts: dict[type[Manifold] | Form, _Layout] = {}
        self._form_words: dict[int, int] = {}
        self._form_limit = IDLE_FORMS
        self.heap.status.epoch[0] = 1
        self.heap.status.typical[0] = 1.0

    # Edits

    def add_variable(self, M: type[Manifold], params: bytes) -> int:
        layout = self._layouts.get(M) or self._register_manifold(M)
        heap = self.heap
        v = heap.allocate(layout.words)
        born = heap.status.update[0] + 1
        epoch = heap.status.epoch[0]
        layout.packing.pack_into(
            heap.bytes, 8 * v, layout.form, M.param_size, M.dof, born, epoch, M.dof, params, params
        )
        self.manifolds[v] = M
        return v

    def add_row(self, form: Form, variables: Sequence[int], data: bytes) -> int:
        layout = self._layouts.get(form) or self._register_form(form)
        heap = self.heap
        row = heap.allocate(layout.words)
        layout.packing.pack_into(
            heap.bytes, 8 * row, layout.form, len(variables), 0, form.width, form.height, *variables, data
        )
        self.forms[row] = form
        self.new_rows[row] = None
        return row

    def add_prior(self, variables: Sequence[int], r: np.ndarray, R: np.ndarray, constant: float) -> None:
        """A prior that was stored: ‖r + R (travel + δ)‖² + constant."""
        prior = self._new_prior(len(variables), R.shape[1])
        graph = self.heap.graph
        graph.integers[prior + MEMBER_FIELDS :][: len(variables)] = variables
        graph.reals[_data_of(prior, len(variables)) :][: r.size * 2 + R.size] = np.concatenate([r, r, R.ravel()])
        graph.members.height[prior], graph.members.width[prior] = R.shape
        graph.rows.weight[prior] = 1.0
        graph.rows.offset[prior] = constant
        graph.status.spent[0] += constant
        graph.variables.anchored[list(variables)] = True
        self.new_rows[prior] = None

    def remove_row(self, row: int) -> None:
        if row in self.new_rows:
            del self.new_rows[row]
            self._free_row(row)
        else:
            self.removed.append(row)

    def fix(self, variables: np.ndarray, coordinates: np.ndarray) -> None:
        """Hold these coordinates at the estimate. The variables are distinct, and of one manifold."""
        M = self.manifolds[variables[0]]
        reals = self.heap.graph.reals
        estimates = self.estimates(variables)
        places = numbers_of(M, variables)
        reals[places.origin] = estimates
        reals[places.travel] += reals[places.step]
        reals[places.step] = 0.0
        reals[places.fixed[:, coordinates]] = 1.0
        self.note_fixed(variables)
        rows = {row for v in variables.tolist() for row in self.rows_at(v)}
        if rows and (self.is_void or not (self.relinearize(rows) and self.factorize())):
            self.void()

    def note_fixed(self, variables: np.ndarray) -> None:
        """A variable that is wholly fixed stays out of the tree."""
        graph = self.heap.graph
        places = numbers_of(self.manifolds[variables[0]], variables)
        whole = graph.reals[places.fixed].all(axis=1)
        graph.reals[places.estimate[whole]] = graph.reals[places.origin[whole]]
        graph.variables.width[variables[whole]] = 0
        graph.variables.retracted[variables[whole]] = FOR_GOOD

    # The steps of an update that need Python

    def admit(self) -> None:
        """Link the new rows into the graph."""
        heap = self.heap
        listed = heap.work.new_rows
        for k, row in enumerate(self.new_rows):
            listed[k] = row
        heap.status.new_rows[0] = len(self.new_rows)
        heap.calls[steps.admit]()

    def withdraw(self) -> None:
        """Undo `admit`. The rows are new again."""
        self.heap.status.new_rows[0] = 0
        self.heap.list_rows(self.new_rows)
        self.heap.calls[steps.drop]()

    def drop_removed(self) -> None:
        removed, self.removed = self.removed, []
        self.heap.list_rows(removed)
        self.heap.calls[steps.drop]()
        for row in removed:
            self._free_row(row)

    def relinearize(self, rows: Collection[int], moving: bool = False) -> bool:
        """False unless all is finite. `status.measured` gets the rows' cost at the estimate."""
        heap = self.heap
        heap.list_rows(rows)
        heap.status.moving[0] = moving
        heap.status.measuring[0] = True
        return heap.calls[steps.relinearize]() == DONE

    def factorize(self) -> bool:
        """Eliminate all that waits at the root. False unless it is finite."""
        self.heap.run(ordering.order)
        return self.heap.run(fronts.factorize) == DONE

    def factorize_marginals(self) -> None:
        """Call this after `marginalize`. Most often the priors have fitted the tree, and there is nothing to do."""
        if self.heap.status.disturbed[0]:
            self.heap.status.disturbed[0] = False
            finite = False
            try:
                finite = self.factorize()
            finally:
                if not finite:
                    self.void()

    def void(self) -> None:
        """Keep the estimate as it stands, and trust nothing else."""
        self.is_void = True
        self.heap.status.pinned[0] = True
        self.heap.status.epoch[0] += 1

    def refresh(self) -> bool:
        """Make the factor again if it is void, without changing the estimate. False if that fails."""
        if self.is_void:
            rows = [row for row in self.rows() if row not in self.new_rows]
            finite = self.relinearize(rows)
            self.is_void = not (self.factorize() and finite)
        return not self.is_void

    def restore(self) -> None:
        """Take each variable back to its state at the checkpoint."""
        graph = self.heap.graph
        for M, variables in self.variables_by_manifold().items():
            changed = variables[graph.variables.saved[variables] == graph.status.checkpoint[0]]
            places = numbers_of(M, changed)
            graph.reals[state_of(places)] = graph.reals[places.saved]
        graph.status.epoch[0] += 1

    def release_idle_forms(self) -> None:
        """A function that captures a new image at each step has a new form each time. No row may be new."""
        if len(self._layouts) <= self._form_limit:
            return
        for key, layout in list(self._layouts.items()):
            if isinstance(key, Form) and not self.heap.graph.forms.users[layout.form]:
                self.heap.free(layout.form, self._form_words.pop(layout.form))
                del self._layouts[key]
        self._form_limit = 2 * len(self._layouts) + IDLE_FORMS

    def marginalize(self, v: int) -> list[int]:
        """Replace a variable and its rows by a prior, and give those rows. `factorize_marginals` must follow."""
        heap = self.heap
        heap.status.subject[0] = v
        heap.calls[marginals.gather]()
        count = heap.status.variables[0]
        width = heap.status.width[0]
        M = self.manifolds[v]
        heap.reserve_dense((M.dof + width + 2) ** 2)
        prior = self._new_prior(count, width) if count else 0
        heap.status.prior[0] = prior
        heap.calls[marginals.condense]()

        rows: list[int] = heap.work.rows[: heap.status.rows[0]].tolist()
        for row in rows:
            self._free_row(row)
        del self.manifolds[v]
        heap.free(v, self._layouts[M].words)
        return rows

    # Reading

    def estimate(self, v: int) -> bytes:
        heap = self.heap
        if heap.variables.retracted[v] < heap.status.epoch[0]:
            heap.work.variables[0] = v
            heap.status.variables[0] = 1
            heap.calls[steps.read]()
        start = 8 * (v + VARIABLE_FIELDS)
        return heap.bytes[start : start + 8 * heap.variables.size[v]].tobytes()

    def estimates(self, variables: np.ndarray) -> np.ndarray:
        """The params (N, P) of one or more variables of one manifold."""
        graph = self.heap.graph
        distinct = np.unique(variables)
        graph.work.variables[: len(distinct)] = distinct
        graph.status.variables[0] = len(distinct)
        self.heap.calls[steps.read]()
        return graph.reals[variables[:, None] + VARIABLE_FIELDS + np.arange(self.manifolds[distinct[0]].param_size)]

    def read_all(self) -> None:
        """Bring every step up to date with the factor."""
        for variables in self.variables_by_manifold().values():
            self.estimates(variables)

    def total_cost(self) -> float:
        """Of all rows that have not been removed, marginalised ones too."""
        status = self.heap.status
        return max(status.cost[0] + status.spent[0] + status.retired[0], 0.0)

    def rows(self) -> list[int]:
        return [*self.forms, *self.priors]

    def rows_at(self, v: int) -> Iterator[int]:
        graph = self.heap.graph
        for link in graph.variables.first_row[v], graph.variables.first_prior[v]:
            while link:
                yield int(graph.links.row[link])
                link = graph.links.next[link]

    def variables_by_manifold(self) -> dict[type[Manifold], np.ndarray]:
        return _grouped(self.manifolds.items())

    def rows_by_form(self) -> dict[Form, np.ndarray]:
        return _grouped(self.forms.items())

    def variables_of(self, rows: np.ndarray) -> np.ndarray:
        """(N, K), for one or more rows of one form."""
        return self.heap.graph.integers[rows[:, None] + MEMBER_FIELDS + np.arange(self.heap.members.count[rows[0]])]

    def data_of(self, rows: np.ndarray) -> np.ndarray:
        form = self.forms[rows[0]]
        return self.heap.graph.reals[_data_of(rows, len(form.manifolds))[:, None] + np.arange(form.data)]

    def jacobians_of(self, rows: np.ndarray) -> np.ndarray:
        """(N, m, D), as the rows' models have them."""
        graph = self.heap.graph
        form = self.forms[rows[0]]
        places = graph.rows.residual[rows][:, None] + form.height + np.arange(form.height * form.width)
        return graph.reals[places].reshape(-1, form.height, form.width)

    def params_of(self, rows: np.ndarray) -> list[np.ndarray]:
        """The estimates of each of the rows' variables."""
        return [self.estimates(variables) for variables in self.variables_of(rows).T]

    def model(self, row: int) -> LinearRow:
        """A prior's r is that at no travel. Its arrays are copies."""
        graph = self.heap.graph
        m = graph.members.height[row]
        D = graph.members.width[row]
        variables = self.variables_of(np.array([row]))[0]
        start = graph.rows.residual[row]
        r = graph.reals[start - m * (row in self.priors) :][:m].copy()
        J = graph.reals[start + m :][: m * D].reshape(m, D).copy()
        return LinearRow(variables, r, J, float(graph.rows.weight[row]), float(graph.rows.offset[row]))

    def elimination_order(self) -> list[int]:
        graph = self.heap.graph
        members = self.heap.members
        order: list[int] = []
        waiting = [ROOT]
        while waiting:
            front = waiting.pop()
            order += graph.integers[front + MEMBER_FIELDS :][: members.pivots[front]].tolist()
            member = graph.fronts.first[front]
            while member:
                if members.form[member] == FRONT:
                    waiting.append(member)
                member = members.next[member]
        return [v for v in reversed(order) if v]

    # Records

    def _register_manifold(self, M: type[Manifold]) -> _Layout:
        P, d = M.param_size, M.dof
        plus = Call(loop_of(formulas_of(M).plus_right), [0, P, P + d])
        form = self._write_form([plus], size=2 * P + d, output=P + d)
        rest = P + 6 * d
        packing = struct.Struct(f"6q{8 * (VARIABLE_FIELDS - 6)}x{8 * P}s{8 * P}s{8 * rest}x")
        layout = self._layouts[M] = _Layout(form, packing.size // 8, packing)
        return layout

    def _register_form(self, form: Form) -> _Layout:
        count = len(form.manifolds)
        record = self._write_form(
            form.calls, size=form.size, data=form.data, output=form.output, height=form.height, width=form.width
        )
        packing = struct.Struct(f"5q{8 * (MEMBER_FIELDS - 5)}x{count}q{8 * LINK_FIELDS * count}x{8 * form.data}s")
        layout = self._layouts[form] = _Layout(record, packing.size // 8 + form.height * (1 + form.width), packing)
        return layout

    def _write_form(self, calls: Sequence[Call], **fields: int) -> int:
        self.heap.reserve_items(fields["size"])
        formulas = [[loop.address, len(offsets), *offsets] for loop, offsets in calls]
        words = len(Forms._fields) + sum(map(len, formulas))
        form = self.heap.allocate(words)
        rest: list[int] = []
        for name, formula in zip(("evaluate", "linearize", "loss"), formulas, strict=False):
            fields[name] = form + len(Forms._fields) + len(rest)
            rest += formula
        self.heap.graph.integers[form : form + words] = [fields.get(name, 0) for name in Forms._fields] + rest
        self._form_words[form] = words
        return form

    def _new_prior(self, count: int, width: int) -> int:
        """Sizes are rounded up to three binary digits, so that a freed record is likely to be used again."""
        needed = _data_of(0, count) + width * (2 + width)
        unit = 1 << needed.bit_length() - 3
        words = -(-needed // unit) * unit
        prior = self.heap.allocate(words)
        _PRIOR_FIELDS.pack_into(self.heap.bytes, 8 * prior, PRIOR, count)
        self.priors[prior] = words
        return prior

    def _free_row(self, row: int) -> None:
        form = self.forms.pop(row, None)
        self.heap.free(row, self.priors.pop(row) if form is None else self._layouts[form].words)


_PRIOR_FIELDS = struct.Struct(f"2q{8 * (MEMBER_FIELDS - 2)}x")


def numbers_of(M: type[Manifold], variables: np.ndarray) -> Numbers:
    """The places of the numbers of N variables, each as an array of N rows."""
    P, d = M.param_size, M.dof
    ends = np.cumsum([P, P, d, d, d, d, P + 2 * d])
    return Numbers(*np.split(variables[:, None] + VARIABLE_FIELDS + np.arange(ends[-1]), ends[:-1], axis=1))


def state_of(places: Numbers) -> np.ndarray:
    return np.hstack([places.origin, places.step, places.travel])


def _data_of(row: Place, count: int) -> Place:
    return row + MEMBER_FIELDS + (1 + LINK_FIELDS) * count


def _grouped(pairs: Iterable[tuple[int, Key]]) -> dict[Key, np.ndarray]:
    groups = defaultdict(list)
    for place, key in pairs:
        groups[key].append(place)
    return {key: np.array(places) for key, places in groups.items()}
