"""`Smoother`: a problem that is kept solved while it grows, and may forget its past."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from numbers import Real
from typing import Any, NamedTuple, NoReturn, TypeVar, overload
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike

from hatvee import memory, storage
from hatvee.errors import InputError, SingularError, first_index, shown
from hatvee.groups import Array, Manifold
from hatvee.smoother import descent, saddles, shortcut, stored, uncertainty
from hatvee.smoother.core import Core
from hatvee.smoother.forms import Form, rows_of
from hatvee.smoother.handles import Entry, Handles, Marginalized
from hatvee.smoother.solutions import solution_of
from hatvee.solver import Graduated, Solution, Term, Variable
from hatvee.solver.arguments import bind_named, check_limits, chosen_coordinates
from hatvee.solver.priors import prior_residual
from hatvee.solver.stopping import Verdict
from hatvee.solver.terms import BoundTerm, Loss
from hatvee.solver.variables import Declaration, T, common_shape, read_value
from hatvee.uncertainty import Gaussian

M = TypeVar("M", bound=Manifold)

TOLERANCE = 1e-8  # of a full solve, by default
MANY_PATHS = 1e7  # covariances times variables, from which one selected inversion is quicker than a solve for each

_ONLY = np.zeros((), int)  # the positions of a single variable
_ONLY.setflags(write=False)
_NONE_LEFT = Marginalized()


class Report(NamedTuple):
    """What an update has reached."""

    cost: float
    converged: bool
    marginalized: Mapping[Variable, Any]


class Smoother:
    """An estimate that is kept up to date as measurements arrive. An update's time follows what has changed.

    With a `lag`, a variable whose time is more than that before the newest is marginalised: it leaves, and what its
    rows said of the others stays as a prior.

    >>> smoother = hv.Smoother(lag=2.0)
    >>> last = smoother.variable(SE2.identity(), time=0)
    >>> smoother.fix(last)
    >>> forward = SE2.from_xyangle([1, 0, 0])
    >>> for t in range(1, 10):
    ...     x = smoother.variable(smoother[last] @ forward, time=t)
    ...     term = smoother.add(lambda a, b, z: a.between(b) - z, last, x, forward, sigma=0.1)
    ...     report = smoother.update()
    ...     last = x
    >>> smoother[x].translation.round(9), float(smoother.covariance(x)[0, 0].round(9)), smoother
    (array([9., 0.]), 0.09, <smoother of 3 variables and 2 rows, with a lag of 2>)
    """

    def __init__(self, lag: float | None = None):
        if not (lag is None or (isinstance(lag, Real) and float(lag) >= 0)):
            raise InputError(f"the lag is {lag!r:.80}; it must be a time from 0, or None")
        self._core = Core()
        self._handles = Handles(None if lag is None else float(lag))
        self._keys = shortcut.new_keys()
        self._rows: dict[bytes, Sequence[int]] = {}  # of each term that is whole and not empty, by its key
        self._terms: dict[int, Term] = {}  # of each row
        self._empty: WeakKeyDictionary[Term, Form] = WeakKeyDictionary()  # terms with no rows, while a user has them

    # Building

    @overload
    def variable(self, initial: M, name: str | None = None, *, time: ArrayLike | None = None) -> Variable[M]: ...
    @overload
    def variable(
        self, initial: Any, name: str | None = None, scalar: bool = False, *, time: ArrayLike | None = None
    ) -> Variable[Any]: ...
    def variable(
        self,
        initial: Any,
        name: str | None = None,
        scalar: bool = False,
        *,
        time: ArrayLike | None = None,
        **bounds: Any,
    ) -> Variable[Any]:
        """Declare variables by their guesses, as in `Problem`. Without a `time`, they never expire.

        The time is in the units of the lag: one number, or an array that broadcasts to the batch.
        """
        if bounds:
            _refuse_bounds(bounds)
        name = f"variable {self._handles.count}" if name is None else str(name)
        if not scalar and (single := shortcut.single_value(initial)):
            kind, numbers = single
            shape = ()
            rows = [numbers]
        else:
            kind, params = read_value(initial, name, scalar)
            shape = params.shape[:-1]
            rows = [row.tobytes() for row in params.reshape(-1, params.shape[-1])]
        times = () if time is None else _read_times(time, name, shape)

        declaration = shortcut.filled(Declaration, name=name, kind=kind, shape=shape, key=next(self._keys))
        handle: Variable = declaration.handle() if shape else Variable([declaration], _ONLY)
        self._handles.declare(handle, [self._core.add_variable(kind.manifold, row) for row in rows], times)
        return handle

    def add(
        self,
        residual: Callable[..., Array],
        *args: Any,
        sigma: ArrayLike | None = None,
        covariance: ArrayLike | None = None,
        information: ArrayLike | None = None,
        loss: Loss | None = None,
        name: str | None = None,
    ) -> Term:
        """Add the rows e = residual(*args), as in `Problem`. They count from the next `update`."""
        arguments = shortcut.split(self._handles, residual, args, loss, name)
        if (
            arguments
            and (plan := arguments.plans.get(arguments.key))
            and (data := shortcut.row_data(plan, arguments.arrays, sigma, covariance, information))
        ):
            term = shortcut.filled(Term, name=plan.name, shape=(), residual_shape=plan.shape, key=next(self._keys))
            row = self._core.add_row(plan.form, arguments.variables, data)
            self._rows[term.key] = (row,)
            self._terms[row] = term
            return term

        bound = _bind(residual, args, name, loss, sigma=sigma, covariance=covariance, information=information)
        form, variables, all_data = self._rows_of(bound)
        if arguments:
            shortcut.learn(arguments, bound, form)
        pairs = zip(variables.tolist(), all_data, strict=True)
        rows = [self._core.add_row(form, ends, numbers.tobytes()) for ends, numbers in pairs]
        if rows:
            self._rows[bound.term.key] = rows
        else:
            self._empty[bound.term] = form
        self._terms.update(dict.fromkeys(rows, bound.term))
        return bound.term

    def prior(self, variable: Variable, gaussian: Gaussian, loss: Loss | None = None, name: str = "prior") -> Term:
        """Add the rows x ⊖ X̄, on the Gaussian's side and with its covariance. The batch shapes broadcast."""
        self._handles.records(variable)  # refuses what is no variable of this smoother
        residual = prior_residual(variable, gaussian)
        return self.add(residual, variable, gaussian.mean, covariance=gaussian.cov, loss=loss, name=name)

    def remove(self, term: Term) -> None:
        """Take a term back, from the next `update`. None of its rows may have been marginalised."""
        for row in self._rows_of_term(term):
            self._core.remove_row(row)
            del self._terms[row]
        self._rows.pop(term.key, None)

    def fix(self, variable: Variable, coordinates: ArrayLike | slice | None = None) -> None:
        """Hold variables at their present estimates, or only some `coordinates` of their right tangents."""
        records = np.unique(self._handles.records(variable))
        chosen = chosen_coordinates(variable, coordinates)
        if len(records):
            self._core.fix(records, chosen)

    def constrain(self, *args: object, **limits: object) -> NoReturn:
        """A smoother takes no constraints, and raises. Use a tight term, or a `Problem`."""
        raise InputError("a smoother takes no constraints; add a term with a small sigma, or use a Problem")

    # Solving

    def update(self) -> Report:
        """Take in what was added and removed, bring the estimate to the optimum, and let the old variables go.

        The report has the `cost` of all rows so far, whether it has `converged`, and a mapping `marginalized` from
        each variable that has left since the last report to its last value. If a row is not finite at the estimate,
        this raises `InputError` and leaves the estimate as it was. `remove` that term, and update again.
        """
        converged = self._update()
        cost = self._core.total_cost()
        handles = self._handles
        if handles.lag is not None and handles.next_expired():
            self._refresh()
            while due := handles.next_expired():
                self._let_go(due.entry, due.position, due.time)
            self._core.factorize_marginals()
        if not handles.marginalized.params:
            return Report(cost, converged, _NONE_LEFT)
        marginalized, handles.marginalized = handles.marginalized, Marginalized()
        return Report(cost, converged, marginalized)

    def marginalize(self, variable: Variable) -> None:
        """Let these variables go now, and keep what their rows say of the others. Earlier edits are taken in first."""
        members = list(self._handles.members(variable))
        if self._core.new_rows or self._core.removed:
            self._update()
        self._refresh()
        for entry, position in members:
            self._let_go(entry, position, None)
        self._core.factorize_marginals()

    def solve(self, max_iterations: int = 100, tolerance: float | None = None) -> Solution:
        """Take in all edits, and converge to the tolerance of a `Problem`. Nothing expires until the next `update`."""
        check_limits(max_iterations, tolerance)
        self._update()
        tolerance = TOLERANCE if tolerance is None else tolerance
        try:
            end = descent.descend(self._core, tolerance, max_iterations)
        except descent.RowFault as fault:
            raise self._named(fault) from None
        return self._as_solution(saddles.escape(self._core, end, tolerance, max_iterations))

    # Reading

    def __getitem__(self, variable: Variable[T]) -> T:
        """The estimate. Before its first update, a variable has its guess."""
        if type(variable) is Variable and not variable.positions.ndim:
            numbers = self._core.estimate(self._handles.record(variable))
            kind = variable.kind
            return kind.shown(numbers if kind.plain is None else np.frombuffer(numbers).copy())
        records = self._handles.records(variable)
        params = self._core.estimates(records.ravel()) if records.size else np.empty(0)
        return variable.kind.shown(params.reshape(*records.shape, variable.kind.manifold.param_size))

    def __contains__(self, variable: Variable) -> bool:
        try:
            self._handles.records(variable)
        except InputError:
            return False
        return True

    def covariance(self, variable: Variable) -> np.ndarray:
        """The marginal covariances `(*batch, dof, dof)` after the last update, of right perturbations.

        Raises `SingularError` if a free direction moves one of these variables.
        """
        return self.joint(variable)

    def joint(self, *variables: Variable) -> np.ndarray:
        """The covariance of these variables' tangents, end to end. Their batch shapes broadcast."""
        if not variables:
            raise InputError("joint got no variable; it needs at least one")
        self._refresh()
        try:
            if len(variables) == 1 and type(x := variables[0]) is Variable and not x.positions.ndim:
                return uncertainty.spread_of_one(self._core, [self._handles.record(x)], _identity(x.kind.manifold.dof))
            return self._joint_of_batch(variables)
        except uncertainty.Undetermined as error:
            raise _no_covariance(variables, error.group) from None

    def gaussian(self, variable: Variable[T]) -> Gaussian[T]:
        """The estimates with their marginal covariances. A number becomes a vector of length 1."""
        covariance = self.covariance(variable)
        mean: Any = self[variable]
        return Gaussian(np.expand_dims(mean, -1) if variable.kind.plain == () else mean, covariance)

    def weights(self, term: Term) -> np.ndarray:
        """The weight that the loss gives each row of a term: 1 for a plain square, near 0 for an outlier."""
        rows = np.array(self._rows_of_term(term), np.int64)
        if not len(rows):
            return np.ones(term.shape)
        form = self._core.forms[rows[0]]
        return form.evaluate(self._core.params_of(rows), self._core.data_of(rows)).weights.reshape(term.shape)

    def chi2(
        self,
        residual: Callable[..., Array],
        *args: Any,
        sigma: ArrayLike | None = None,
        covariance: ArrayLike | None = None,
        information: ArrayLike | None = None,
    ) -> Any:
        """How surprising each of these rows would be, without adding it: eᵀ(JΣJᵀ + W⁻¹)⁻¹e, for the estimate's Σ.

        For a true measurement it follows the χ² distribution with as many degrees as the residual has numbers.

        >>> smoother = hv.Smoother()
        >>> x = smoother.variable(0.0)
        >>> term = smoother.add(np.subtract, x, 0.0, sigma=3.0)
        >>> report = smoother.update()
        >>> round(float(smoother.chi2(np.subtract, x, 10.0, sigma=4.0)), 9)
        4.0
        """
        bound = _bind(residual, args, None, None, sigma=sigma, covariance=covariance, information=information)
        form, variables, data = self._rows_of(bound)
        if not len(data):
            return np.zeros(bound.term.shape)
        self._refresh()
        r, J = form.linearize([self._core.estimates(records) for records in variables.T], data)
        moving = self._core.heap.graph.variables.width[variables] > 0
        J = np.where(moving.repeat([M.dof for M in form.manifolds], axis=1)[:, None], J, 0.0)
        finite = np.isfinite(r).all(axis=1) & np.isfinite(J).all(axis=(1, 2))
        if not finite.all():
            raise InputError(
                f"{bound.term.label(int(finite.argmin()))}, or its Jacobian, is not finite at the estimate"
            )
        try:
            S = np.eye(form.height) + uncertainty.spread(self._core, variables, J.swapaxes(1, 2))
        except uncertainty.Undetermined as error:
            raise SingularError(
                f"there is no χ² for {bound.term.label(error.group)}: the rows so far leave its residual free"
            ) from None
        return np.einsum("ij,ij->i", r, np.linalg.solve(S, r[:, :, None])[:, :, 0]).reshape(bound.term.shape)[()]

    def __repr__(self) -> str:
        lag = "" if self._handles.lag is None else f", with a lag of {self._handles.lag:g}"
        return f"<smoother of {len(self._core.manifolds):,} variables and {len(self._terms):,} rows{lag}>"

    def __reduce__(self) -> storage.Record:
        terms = [(term, list(rows)) for term, rows in self._whole_terms().items()]
        others = {row: term for row, term in self._terms.items() if term.key not in self._rows}
        graph = stored.core_fields(self._core)
        return storage.record("Smoother", 2, graph=graph, handles=self._handles.fields(), terms=terms, others=others)

    def __copy__(self) -> Smoother:
        """A copy that shared the graph would change along with the original."""
        return copy.deepcopy(self)

    # The steps of the above

    def _rows_of(self, bound: BoundTerm) -> tuple[Form, np.ndarray, np.ndarray]:
        """A term's form, and each row's variables and data."""
        term = bound.term
        variables = np.empty((*term.shape, len(bound.variables)), np.int64)
        for slot, variable in enumerate(bound.variables):
            variables[..., slot] = self._handles.records(variable)
        form, data = rows_of(bound)
        if not np.isfinite(data).all():
            row, column = first_index(~np.isfinite(data))
            raise InputError(f"{term.label(row)}, has {data[row, column]} in its data; every number must be finite")
        return form, variables.reshape(-1, len(bound.variables)), data

    def _rows_of_term(self, term: Term) -> Sequence[int]:
        if not isinstance(term, Term) or (term.key not in self._rows and term.count):
            raise InputError(f"{term!r:.80} is not a term of this smoother, or it has been removed or marginalized")
        return self._rows.get(term.key, ())

    def _whole_terms(self) -> dict[Term, Sequence[int]]:
        return {self._terms[rows[0]]: rows for rows in self._rows.values()}

    def _update(self) -> bool:
        core = self._core
        new_rows = core.new_rows
        try:
            converged = descent.update(core)
        except descent.RowFault as fault:
            raise self._named(fault) from None
        if converged and core.heap.status.idle[0] and saddles.may_be_at_saddle(core, new_rows):
            end = descent.Descent([core.heap.status.cost[0]], Verdict(True, ""))
            return saddles.escape(core, end, None).verdict.converged
        return converged

    def _named(self, fault: descent.RowFault) -> InputError:
        term = self._terms[fault.row]
        rows = self._rows.get(term.key)
        label = term.label(rows.index(fault.row)) if rows else f"the term {term.name!r}"
        return InputError(f"{fault.rule.replace('%s', label, 1)}. The estimate is unchanged; remove the term to go on")

    def _refresh(self) -> None:
        if self._core.is_void and not self._core.refresh():
            raise SingularError("a Jacobian is not finite at the estimate; update says whose")

    def _let_go(self, entry: Entry, position: int, time: float | None) -> None:
        record = entry.records[position]
        params = self._core.estimate(record)
        for row in self._core.marginalize(record):
            if term := self._terms.pop(row, None):
                self._rows.pop(term.key, None)
        self._handles.note_gone(entry, position, params, time)

    def _joint_of_batch(self, variables: Sequence[Variable]) -> np.ndarray:
        records = [self._handles.records(variable) for variable in variables]
        batch = common_shape(variables)
        width = sum(variable.kind.manifold.dof for variable in variables)
        shape = (*batch, width, width)
        memory.require(18 * math.prod(shape), f"a joint covariance of shape {shape}")
        if math.prod(batch) * len(self._core.manifolds) > MANY_PATHS:
            solution = self._as_solution(descent.Descent([0.0], Verdict(True, "")))
            return solution.joint(*variables) if len(variables) > 1 else solution.covariance(*variables)
        groups = np.stack([np.broadcast_to(own, batch).ravel() for own in records], axis=1)
        forces = np.broadcast_to(_identity(width), (len(groups), width, width))
        return uncertainty.spread(self._core, groups, forces).reshape(shape)

    def _as_solution(self, end: descent.Descent) -> Solution:
        self._refresh()
        return solution_of(self._core, self._handles.entries.values(), self._whole_terms(), self._empty, end)


@storage.reader("Smoother", 2)
def _read_smoother(
    graph: storage.Fields, handles: storage.Fields, terms: list[tuple[Term, list[int]]], others: dict[int, Term]
) -> Smoother:
    """`terms` are those that are whole, with their rows. `others` has the term of each further row."""
    loaded = stored.load_core(**graph)
    smoother = object.__new__(Smoother)
    smoother._core = loaded.core
    smoother._empty = WeakKeyDictionary()
    smoother._keys = shortcut.new_keys()
    smoother._handles = Handles.load(handles, loaded.variables)
    smoother._rows = {term.key: [loaded.rows[row] for row in rows] for term, rows in terms}
    smoother._terms = {loaded.rows[row]: term for term, rows in terms for row in rows}
    smoother._terms.update({loaded.rows[row]: term for row, term in others.items()})
    return smoother


def _bind(
    residual: Callable[..., Array], args: Sequence[Any], name: str | None, loss: Loss | None, **noise: Any
) -> BoundTerm:
    if isinstance(loss, Graduated):
        raise InputError("a smoother takes no Graduated loss; test the row with chi2, or give it hv.Cauchy")
    return bind_named(residual, args, name, loss, **noise)


def _refuse_bounds(options: Mapping[str, Any]) -> None:
    if unknown := options.keys() - {"lower", "upper"}:
        raise TypeError(f"Smoother.variable() got an unexpected keyword argument {unknown.pop()!r}")
    if any(bound is not None for bound in options.values()):
        raise InputError("a smoother takes no bounds; estimate a transformed variable, or use a Problem")


def _read_times(time: Any, name: str, shape: tuple[int, ...]) -> list[float]:
    if not shape and isinstance(time, float | int) and math.isfinite(time):
        return [float(time)]
    try:
        times = np.broadcast_to(np.asarray(time).astype(np.float64, casting="same_kind"), shape)
    except (TypeError, ValueError):
        raise InputError(
            f"the time of the variable {name!r} is {time!r:.80}; it must be numbers that broadcast to shape {shape}"
        ) from None
    if not np.isfinite(times).all():
        raise InputError(f"the time of the variable {name!r} is {shown(times)}; it must be finite")
    return times.ravel().tolist()


def _no_covariance(variables: Sequence[Variable], group: int) -> SingularError:
    batch = common_shape(variables)
    free = {}
    labels = []
    for variable in variables:
        position = np.broadcast_to(variable.positions, batch).flat[group]
        source = 0 if variable.sources is None else np.broadcast_to(variable.sources, batch).flat[group]
        labels.append(variable.declarations[source].label(int(position)))
        free[variable.declarations[source].name] = np.array([position])
    return SingularError(
        f"there is no covariance for {' with '.join(labels)}: the rows of the updates so far leave a direction free "
        "that moves it. Fix a variable, or add a measurement or a prior, and update",
        directions=1,
        free=free,
    )


@lru_cache(maxsize=16)
def _identity(size: int) -> np.ndarray:
    return np.eye(size)
