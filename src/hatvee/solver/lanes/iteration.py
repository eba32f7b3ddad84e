"""One turn of a part's solve, for traced values: `judge` the trial whose rows have been summed, and `propose` the next.

Most parts need only plain Gauss-Newton steps. The *smooth* pair of functions takes those, and is quick to compile and
to run. It leaves a part as `ROUGH` at the first step for which the full method would do anything more.
"""

from __future__ import annotations

import numpy as np

from hatvee.groups import Array
from hatvee.solver import secants, stopping, trust_region
from hatvee.solver.bounds import Path, caution
from hatvee.solver.lanes import faces
from hatvee.solver.lanes import state as codes
from hatvee.solver.lanes.factor import Factor
from hatvee.solver.lanes.state import BEND, FACE, FRESH, RUNNING, SECANT, SHORTER, WHOLE, Layout, State
from hatvee.solver.line_search import PROBE, SHORT
from hatvee.solver.probes import is_sloped
from hatvee.solver.stopping import EPSILON


def judge_smooth(layout: Layout, s: State) -> State:
    fresh = s.phase == FRESH
    gained = _gain(layout, s)
    status = np.where(fresh, RUNNING, _test_convergence(s, s.slope, gained))
    going_on = ~fresh & (status == RUNNING)
    slow = secants.is_late(s.slope, s.cost) & secants.has_missed(gained, s.slope)
    smooth = trust_region.is_well_predicted(gained, s.slope) & ~slow
    stepped = (going_on & smooth) | _takes_last_step(s, status, gained)
    s = _move(s, fresh | stepped)
    return _end_turn(layout, s, np.where(going_on & ~smooth, codes.ROUGH, status), stepped)


def propose_smooth(layout: Layout, s: State) -> State:
    matrix = layout.square(s.trial_matrix)
    factor = Factor(matrix, layout.held(s))
    delta = factor.solve(-s.trial_gradient)
    s = _examine(layout, s, np.diagonal(matrix), delta)
    rough = np.any(factor.free)
    if layout.bounded:
        rough = rough | (Path(0.0, delta, layout.room(s)).first_stop < 1)
    s = s._replace(status=np.where(rough, codes.ROUGH, RUNNING), phase=WHOLE)
    return _cleared(s._replace(slope=-_dot(s.trial_gradient, delta), trial=layout.plus(s.point, delta, s.box)))


def judge(layout: Layout, s: State) -> State:
    judged = _judge_trial(layout, s)
    return faces.either(s.phase == FACE, s._replace(stepped=False), judged) if layout.bounded else judged


def _judge_trial(layout: Layout, s: State) -> State:
    whole = s.phase == WHOLE
    bent = (s.phase == BEND) | (s.phase == SHORTER)
    secant = s.phase == SECANT
    undamped = s.damping == 0
    gained = _gain(layout, s)
    promised = _decrease(s, s.length)

    # Only the Gauss-Newton step can end a solve. It is tried once more after all damping has failed.
    status = _test_convergence(s, promised, gained)
    status = np.where((status == RUNNING) & (s.failed == codes.ALL_DAMPING), codes.STANDSTILL, status)
    status = np.where(whole & undamped, status, RUNNING)
    last_step = _takes_last_step(s, status, gained)

    # Damped steps are kept to while they are worth something, or after a failure, until rounding would hide them.
    least_promise = np.where(s.failed == codes.NOTHING, s.tolerance, EPSILON) * np.abs(s.cost)
    futile = whole & ~undamped & ((promised <= least_promise) | (s.damping >= trust_region.MOST_DAMPING))

    # The search along a step
    judged = whole & ~futile & (status == RUNNING)
    accepted = judged & trust_region.is_well_predicted(gained, promised)
    accepted = accepted | (bent & (s.length > 0) & trust_region.is_acceptable(gained, promised))
    to_bend = judged & ~accepted
    to_shorten = bent & ~accepted & (s.length > trust_region.LENGTHS[-1])
    rejected = bent & ~accepted & ~to_shorten
    to_secant = (accepted | last_step) & (s.has_secant > 0)
    succeeded = ((accepted | last_step) & ~to_secant) | secant

    moves = (s.phase == FRESH) | accepted | (secant & (gained > 0)) | last_step
    s = _move(s, moves)._replace(
        gradient=np.where(moves, s.trial_gradient, s.gradient),
        matrix=np.where(moves, s.trial_matrix, s.matrix),
        taken=np.where(moves, s.offset, s.taken),
        gain=np.where(secant, s.gain + np.maximum(gained, 0.0), gained),
    )
    s = _learn(s, promised, succeeded, rejected, futile)

    # The general loop would call this an exact fit too, but only after it had tried all damping.
    vanished = stopping.is_exact_fit(s.cost, s.start_cost, stopping.NEARLY_ZERO_COST)
    status = np.where(rejected & undamped & vanished, codes.EXACT_FIT, status)
    s = _end_turn(layout, s, np.where(secant, s.ending, np.where(to_secant, RUNNING, status)), succeeded)
    return s._replace(
        ending=status,
        phase=np.where(to_bend, BEND, np.where(to_shorten, SHORTER, np.where(to_secant, SECANT, WHOLE))),
        length=np.where(to_shorten, s.length / 2, s.length),
        trial=np.where(to_bend, layout.plus(s.point, PROBE * s.delta, s.box), s.trial),  # to measure the bend
    )


def propose(layout: Layout, s: State) -> State:
    matrix = layout.square(s.matrix)
    diagonal = np.diagonal(matrix)
    shift = trust_region.damping_shift(s.damping, diagonal, s.cost, layout.magnitudes(s.point))
    if layout.bounded:
        shift = shift + np.where(s.damping > 0, caution(layout.room(s), s.gradient, diagonal), 0.0)
    damped = matrix + np.diag(shift)
    held = layout.held(s) | (diagonal == 0)
    if not layout.bounded:
        factor = Factor(damped, held)
        delta = factor.without_free_part(factor.solve(-s.gradient))
        curvature = -_dot(s.gradient, delta) - _dot(shift * delta, delta)
        return _cleared(_propose_trial(layout, s, factor, delta, curvature))

    s = faces.begin(layout, s)
    factor = Factor(damped, held | s.blocked)
    direction = factor.without_free_part(factor.solve(-s.gradient - damped @ s.partial))
    face = faces.advance(layout, s, damped, direction)
    s = s._replace(phase=np.where(s.phase == FACE, WHOLE, s.phase))
    proposed = _propose_trial(layout, s, factor, face.delta, _dot(face.delta, matrix @ face.delta))
    return _cleared(faces.either(face.unfinished, face.state, proposed))


def _propose_trial(layout: Layout, s: State, factor: Factor, delta: Array, curvature: Array) -> State:
    """The trial that the phase asks for, given the step δ from the point, and its δᵀHδ."""
    new = s.phase == WHOLE
    diagonal = np.diagonal(layout.square(s.matrix))
    magnitudes = layout.magnitudes(s.point)
    slope = -_dot(s.gradient, delta)
    bend = np.where(s.phase == BEND, factor.solve(s.force) / PROBE**2, s.bend)

    s = _examine(layout, s, diagonal, delta, factor)
    s = _improve_by_secants(s, delta, new)
    s = s._replace(
        origin=np.where(new, s.point, s.origin),
        origin_gradient=np.where(new, s.gradient, s.origin_gradient),
        delta=np.where(new, delta, s.delta),
        slope=np.where(new, slope, s.slope),
        curvature=np.where(new, curvature, s.curvature),
        bend=factor.without_free_part(bend),
    )
    length, along_bend = _follow_bend(s, diagonal, magnitudes)
    secant = s.phase == SECANT
    offset = np.where(new, delta, np.where(secant, s.secant, along_bend))
    length = np.where(new, 1.0, np.where(secant, s.length, length))
    trial = layout.plus(s.origin, offset, s.box)
    return s._replace(length=length, offset=offset, trial=trial, force=np.zeros(layout.size))


# Judging


def _is_finite(layout: Layout, s: State) -> Array:
    """Whether the trial has a cost and a Jacobian."""
    return np.abs(s.trial_cost + np.sum(s.trial_gradient) + np.trace(layout.square(s.trial_matrix))) < np.inf


def _gain(layout: Layout, s: State) -> Array:
    return np.where(_is_finite(layout, s), s.cost - s.trial_cost, -np.inf)


def _decrease(s: State, length: Array) -> Array:
    """How far the model's cost falls along length · δ."""
    return length * (2 * s.slope - length * s.curvature)


def _test_convergence(s: State, promised: Array, gained: Array) -> Array:
    """The status after a trial of the Gauss-Newton step."""
    status = np.where(stopping.within_rounding(promised, gained, s.error), codes.WITHIN_ROUNDING, RUNNING)
    return np.where(stopping.within_tolerance(promised, gained, s.cost, s.tolerance), codes.WITHIN_TOLERANCE, status)


def _takes_last_step(s: State, status: Array, gained: Array) -> Array:
    return (status != RUNNING) & stopping.is_worth_last_step(s.slope, gained, s.cost, s.tolerance, s.iterations == 0)


def _move(s: State, moves: Array) -> State:
    return s._replace(point=np.where(moves, s.trial, s.point), cost=np.where(moves, s.trial_cost, s.cost))


def _learn(s: State, promised: Array, succeeded: Array, rejected: Array, futile: Array) -> State:
    """The damping and the secants, after a step that `succeeded`, was `rejected` at all lengths, or was `futile`."""
    damping = np.where(succeeded, trust_region.damping_after_success(s.damping, s.gain, promised, s.length), s.damping)
    damping = np.where(rejected, trust_region.damping_after_failure(s.damping), damping)
    failed = np.where(rejected & (s.damping == 0), codes.GAUSS_NEWTON, s.failed)
    failed = np.where(futile & (s.failed == codes.GAUSS_NEWTON), codes.ALL_DAMPING, failed)
    missed = secants.has_missed(s.gain, promised) | (s.products[-1] > 0)
    slow = succeeded & secants.is_late(_decrease(s, 1.0), s.cost + s.gain) & missed
    return s._replace(
        damping=np.where(futile, 0.0, damping),
        failed=np.where(succeeded, codes.NOTHING, failed),
        slow=slow,
        products=np.where((succeeded & ~slow) | rejected | futile, 0.0, s.products),
    )


def _end_turn(layout: Layout, s: State, status: Array, stepped: Array) -> State:
    fresh = s.phase == FRESH
    start_cost: Array = np.where(fresh & (s.iterations == 0), s.cost, s.start_cost)
    exact = (fresh | stepped) & (status == RUNNING) & stopping.is_exact_fit(s.cost, start_cost)
    status = np.where(fresh & ~_is_finite(layout, s), codes.FAULTY, np.where(exact, codes.EXACT_FIT, status))
    doubt = np.where(status == codes.STANDSTILL, np.maximum(s.doubt, codes.KINK), s.doubt)
    return s._replace(
        status=status,
        doubt=np.where(status == codes.EXACT_FIT, codes.NO_DOUBT, doubt),
        start_cost=start_cost,
        stepped=stepped,
        iterations=s.iterations + stepped,
    )


# Proposing


def _examine(layout: Layout, s: State, diagonal: Array, delta: Array, factor: Factor | None = None) -> State:
    """What a verdict on the Gauss-Newton step δ needs: the cost's rounding error, and the doubt that would remain."""
    magnitudes = layout.magnitudes(s.point)
    error = stopping.rounding_error(s.cost, np.sum(stopping.last_digit_costs(diagonal, magnitudes, delta)))
    movable = ~layout.held(s)
    doubt = np.where(np.any(movable & stopping.is_idle(diagonal, magnitudes, s.cost)), codes.PLATEAU, codes.NO_DOUBT)
    doubt = np.where(np.any(movable & stopping.is_soft(diagonal, s.cost)), codes.SADDLE, doubt)
    if factor:
        scale = np.abs(s.cost) + _dot(diagonal * delta, delta)  # the errors of V let the step's own slope leak in
        sloped = is_sloped(factor.V @ s.gradient, (factor.V * factor.V) @ diagonal, scale, s.tolerance)
        doubt = np.where(np.any(factor.free), codes.SADDLE, doubt)
        doubt = np.where(np.any(factor.free & sloped), codes.SLOPE, doubt)
    doubt = np.where(np.any(movable & (diagonal == 0)), codes.BLIND, doubt)
    return s._replace(error=error, doubt=np.where(stopping.is_all_rounding(s.cost, error), codes.NO_DOUBT, doubt))


def _improve_by_secants(s: State, delta: Array, new: Array) -> State:
    """As `Secants.improve`, for a `new` step δ. The state still holds the step before it."""
    y = s.gradient - s.origin_gradient
    product = _dot(s.taken, y)
    convex = (s.slow > 0) & (product > 0)
    concave = (s.slow > 0) & ~convex
    pair = np.stack([s.taken, y, s.delta - delta])
    pairs = np.where(convex, np.concatenate([s.pairs[1:], pair[None]]), s.pairs)
    products = np.where(convex, np.append(s.products[1:], product), s.products)
    divisors = np.where(products > 0, products, np.inf)  # so that an absent pair adds nothing
    memory = [secants.Pair(pair[0], pair[1], pair[2], sy) for pair, sy in zip(pairs, divisors, strict=True)]
    secant = np.where(concave, secants.STRETCH * delta, secants.two_loop_recursion(memory, s.gradient, delta, _dot))
    return s._replace(
        pairs=pairs,
        products=products,
        has_secant=np.where(new, concave | (products[-1] > 0), s.has_secant > 0),
        secant=np.where(new, secant, s.secant),
    )


def _follow_bend(s: State, diagonal: Array, magnitudes: Array) -> tuple[Array, Array]:
    """As `search_along`: the next fraction t that may be tried, or 0, and its offset t δ + t² bend."""
    bend_ratio = np.sqrt(_dot(diagonal * s.bend, s.bend) / _dot(diagonal * s.delta, s.delta))
    reach = np.max(np.abs(s.delta) / trust_region.sizes(magnitudes))
    length = 0.0 * s.length
    for t in reversed(trust_region.LENGTHS):
        length = np.where((t <= s.length) & (trust_region.is_gentle(t * bend_ratio) | (t * reach <= SHORT)), t, length)
    return length, length * s.delta + np.where(trust_region.is_gentle(length * bend_ratio), length**2 * s.bend, 0.0)


def _cleared(s: State) -> State:
    """Ready for the rows of a new trial."""
    gradient = np.zeros(s.trial_gradient.shape)
    return s._replace(trial_cost=0.0, trial_gradient=gradient, trial_matrix=np.zeros(s.trial_matrix.shape))


def _dot(a: Array, b: Array) -> Array:
    return np.sum(a * b)
