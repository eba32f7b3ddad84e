"""The records that hold a smoother's graph, as kernels and Python both see them.

All records lie in one array of words, the *heap*, and each is named by the place where it begins. Place 0 stands for
none. A field is a view of the heap that begins so many words in, so `variables.front[v]` is a word of the record v.
"""

from __future__ import annotations

from typing import Any, NamedTuple, TypeAlias

from hatvee.native.kernels import Pointer, inline
from hatvee.native.kernels.basics import at

Integers: TypeAlias = Any  # a field of int64
Reals: TypeAlias = Any  # a field of float64

# What a kernel returns. After a shortage, Python provides `status.needed` more words and calls it again.
DONE, FAILED, SHORT_OF_RECORDS, SHORT_OF_MATRICES, SHORT_OF_WORKSPACE = range(5)

FRONT, PRIOR = -1, -2  # the `form` of a member that is no row of a residual


class Status(NamedTuple):
    """The record at place 0."""

    clock: Integers  # gives each search a new mark for what it has seen
    update: Integers  # counts the updates
    epoch: Integers  # counts the factorisations
    checkpoint: Integers  # a variable saves its state when it first changes after this has been advanced
    pinned: Integers  # whether the steps stay as they are, whatever the factor says
    row_count: Integers
    new_rows: Integers  # how many of `work.new_rows` are still to be put in the tree
    hub: Integers  # a variable is eliminated last if this update has given it so many rows
    rows: Integers  # the length of `work.rows`
    variables: Integers  # the length of `work.variables`
    moving: Integers  # whether `relinearize` moves the variables of the rows that it is given
    measuring: Integers  # whether it evaluates all those rows at the estimate
    idle: Integers  # whether a variable that this update touched has a free coordinate with no slope
    queue: Integers  # the first form that has something waiting for its formulas
    merged: Integers  # the first of the fronts that `order` has merged with their parents
    subject: Integers  # the variable that is being marginalised
    prior: Integers  # the row that it leaves
    disturbed: Integers  # whether such a prior has dissolved a front
    width: Integers  # of that prior, or the columns that `spread` is given
    groups: Integers  # of variables, for `spread`
    workspace: Integers  # the length of `work.dense`
    needed: Integers
    damping: Reals
    reference: Reals  # the cost that the tolerances refer to, or 0 for the least of the linear model
    cost: Reals  # of the rows and priors, without the priors' constants
    typical: Reals  # the mean cost of a row
    budget: Reals  # for the sum of the misses
    measured: Reals  # the cost of the rows that were evaluated last
    spent: Reals  # the sum of the priors' constants
    retired: Reals  # the cost of marginalised rows that have left no prior


class Variables(NamedTuple):
    """A variable's estimate is x = θ ⊕ δ. The numbers that follow these fields are listed in `Numbers`."""

    form: Integers  # has its manifold's plus
    size: Integers  # of its params
    dof: Integers
    born: Integers  # the first update that it takes part in
    retracted: Integers  # the epoch in which x was computed
    width: Integers  # its columns in a front: `dof`, or 0 if it is wholly fixed
    front: Integers  # in which it is eliminated
    column: Integers  # its first in that front
    moved: Integers  # the last epoch in which δ changed by enough to matter
    anchored: Integers  # whether a prior holds θ at its first estimate
    saved: Integers  # the checkpoint of its saved state
    queued: Integers  # the next that waits for the same form
    seen: Integers
    first_row: Integers  # a link
    first_prior: Integers  # a link
    touched: Integers  # the last update that gave it rows,
    touches: Integers  # and how many
    # While an order is being found:
    start: Integers  # of its list of elements
    length: Integers  # of that list
    live: Integers  # how many elements hold it
    hits: Integers  # how many of the pivot's elements hold it
    degree: Integers  # a lower bound
    after: Integers  # in its bucket
    before: Integers


class Numbers(NamedTuple):
    """Where a variable's numbers begin. `origin`, `step` and `travel` are its *state*, and lie end to end."""

    estimate: Pointer  # x
    origin: Pointer  # θ, where its rows are linearized
    step: Pointer  # δ
    travel: Pointer  # the sum of the steps by which θ has moved while it was anchored
    fixed: Pointer  # 1 for each coordinate that is
    published: Pointer  # δ as it was when the variable last `moved`
    saved: Pointer  # the state at the checkpoint


class Members(NamedTuple):
    """What a front is summed from: the rows that it owns, and its children. Each has a list of variables."""

    form: Integers  # a record, FRONT or PRIOR
    count: Integers  # of its variables
    pivots: Integers  # how many of them, from the first, it eliminates
    width: Integers  # the columns of all its variables
    height: Integers  # a row's residuals; the stride of a front's matrix
    owner: Integers  # a front
    next: Integers  # among the owner's members
    previous: Integers
    seen: Integers
    leader: Integers  # while an order is being found, a front that has absorbed it, or itself
    cost: Reals  # of the linear model: for a row at δ = 0, and for a front at the best δ of its pivots
    gap: Reals  # the true cost less the linear model's, at the last test. This and the miss are sums over a subtree.
    miss: Reals  # the squared error of the linear model, in units of the noise
    worst: Reals  # the greatest miss of one row


class Rows(NamedTuple):
    """The further fields of a row, whose linear model is weight ‖r + J δ‖² + offset.

    Its variables follow, then a link for each, its data, r, and J by rows.
    """

    residual: Integers  # the place of r
    queued: Integers
    untested: Integers
    strained: Integers  # whether its anchored variables have gone too far from their first estimates
    weight: Reals
    offset: Reals
    rounding: Reals  # the miss that rounding explains
    checked: Reals  # ‖J δ‖² when J was last compared with that at the estimate


class Fronts(NamedTuple):
    """The further fields of a front. Its variables follow, with 0 for one that has left, and then their columns."""

    first: Integers  # member
    matrix: Integers  # a block of `Graph.matrices`, or 0 before it is factorised
    solved: Integers  # the last epoch in which its pivots' steps were computed
    place: Integers  # of its pivots in `work.dense`


class Links(NamedTuple):
    """An entry in the list of a variable's rows."""

    row: Integers
    next: Integers
    previous: Integers


class Forms(NamedTuple):
    """The formulas of rows or variables of one kind. They run on a *batch* of items, each laid out in `size` words.

    A formula is the place of its loop's address, the number of its operands, and the offset of each in an item.
    """

    size: Integers
    data: Integers  # words of a row's data
    output: Integers  # the offset of the whitened residual, or of x. Before it lie a square, a cost and a weight.
    height: Integers
    width: Integers
    evaluate: Integers  # a formula
    linearize: Integers  # a formula
    loss: Integers  # a formula, or 0
    users: Integers  # rows
    waiting: Integers  # the first item in its queue
    next: Integers  # form with a queue


class Pool(NamedTuple):
    """Blocks of `words` that kernels take and give back. Python supplies the range that new ones are cut from."""

    words: Pointer
    free: Pointer  # the first free block of each grade
    range: Pointer  # its start and its end


class Work(NamedTuple):
    """Lists and numbers that last for a call or two. None can be too short, as they grow with the heap."""

    new_rows: Pointer
    rows: Pointer
    variables: Pointer
    fronts: Pointer
    stack: Pointer
    lists: Pointer
    buckets: Pointer
    vector: Pointer
    batch: Pointer  # the items that a formula is running on
    operands: Pointer  # their addresses, and then their strides
    items: Pointer  # their numbers
    dense: Pointer  # for a prior or a covariance


class Graph(NamedTuple):
    """The one argument of every kernel."""

    integers: Pointer  # the heap
    reals: Pointer  # the heap too
    status: Status
    variables: Variables
    members: Members
    rows: Rows
    fronts: Fronts
    links: Links
    forms: Forms
    records: Pool  # for fronts
    matrices: Pool
    work: Work


VARIABLE_FIELDS = len(Variables._fields)
MEMBER_FIELDS = len(Members._fields) + len(Rows._fields)
LINK_FIELDS = len(Links._fields)
ROOT = len(Status._fields)  # a front with no variables. It also holds all that is waiting to be eliminated.
BATCH_WORDS = 4096  # of the items that a formula runs on at once, so that they stay in the cache
SHORTEST_BATCH = 16
LONGEST_BATCH = 512


@inline
def numbers_of(g: Graph, v: int) -> Numbers:
    size = g.variables.size[v]
    dof = g.variables.dof[v]
    estimate = at(g.reals, v + VARIABLE_FIELDS)
    step = at(estimate, 2 * size)
    return Numbers(
        estimate, at(estimate, size), step, at(step, dof), at(step, 2 * dof), at(step, 3 * dof), at(step, 4 * dof)
    )


@inline
def variables_of(g: Graph, member: int) -> Pointer:
    return at(g.integers, member + MEMBER_FIELDS)


@inline
def columns_of(g: Graph, front: int) -> Pointer:
    """The first column of each of a front's variables, and last its width."""
    return at(variables_of(g, front), g.members.count[front])


@inline
def link_of(g: Graph, row: int, slot: int) -> int:
    return row + MEMBER_FIELDS + g.members.count[row] + LINK_FIELDS * slot


@inline
def data_of(g: Graph, row: int) -> int:
    return link_of(g, row, g.members.count[row])


@inline
def new_mark(g: Graph) -> int:
    g.status.clock[0] += 1
    return g.status.clock[0]
