"""Running the laws, comparing the two sides of each equation, and saying what broke."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from hatvee.errors import HatveeError, InputError
from hatvee.expr import Shape
from hatvee.groups import Manifold
from hatvee.groups.manifold import batch_shape
from hatvee.runtime.libraries import to_numpy
from hatvee.testing.oracles import A
from hatvee.testing.samples import Sample, samples

Convert = Callable[[np.ndarray], Any]

_TOLERANCES = {"float64": 1e-12, "float32": 1e-4}


class LawError(HatveeError, AssertionError):
    """A group breaks a law.

    >>> from hatvee.testing import LawError
    >>> issubclass(LawError, AssertionError)
    True
    """


class Equation(NamedTuple):
    """What a law yields. `slack` is the error of an oracle that is itself approximate."""

    text: str
    actual: Any
    expected: Any
    slack: float = 0.0


@dataclass(frozen=True)
class Law:
    """One law, under its number in the guide.

    >>> from hatvee.testing import LAWS
    >>> LAWS[0], LAWS[0].applies(SE3)
    (law 1 (group_axioms), True)
    """

    number: int
    equations: Callable[[Sample], Iterator[tuple[Any, ...]]]
    applies: Callable[[Any], bool]

    def __repr__(self) -> str:
        return f"law {self.number} ({self.equations.__name__})"

    def check(
        self, group: type[Manifold], shape: int | Shape = 8, convert: Convert = np.asarray, seed: int = 0
    ) -> None:
        """Raise `LawError` if the group breaks this law. The arguments are those of `check`.

        >>> from hatvee.testing import LAWS
        >>> LAWS[0].check(SO2, shape=(2, 3))
        """
        if self not in laws_of(group):
            raise InputError(f"{self} does not apply to {group}; laws_of({group}) lists those that do")
        for sample in samples(group, batch_shape(shape), convert, seed):
            self._check(sample)

    def _check(self, sample: Sample) -> None:
        try:
            for equation in self.equations(sample):
                if fault := _fault(Equation(*equation), sample):
                    raise LawError(f"{sample.G} breaks {self}, {equation[0]}: {fault}")
        except (InputError, np.linalg.LinAlgError) as error:  # an earlier result was not finite, say
            raise LawError(f"{sample.G} breaks {self}, as one of its results was refused: {error}") from error


LAWS: list[Law] = []


def law(number: int, applies: Callable[[Any], bool]) -> Callable[[Any], None]:
    """Add the function below to the laws."""
    return lambda equations: LAWS.append(Law(number, equations, applies))


def laws_of(group: type[Manifold]) -> list[Law]:
    """The laws that apply to a group or a manifold, for a test framework to run one by one.

    >>> from hatvee.testing import laws_of
    >>> laws_of(hv.Sphere(3))
    [law 10 (plus_undoes_minus), law 13 (jacobians_of_plus_and_minus)]
    """
    if not (isinstance(group, type) and issubclass(group, Manifold) and hasattr(group, "dof")):
        raise InputError(f"the laws got {group!r:.80}; they need a group or a manifold, such as SE3")
    return [law for law in LAWS if law.applies(group)]


def check(group: type[Manifold], shape: int | Shape = 8, convert: Convert = np.asarray, seed: int = 0) -> list[Law]:
    """Try every law that applies, and return them. If any is broken, raise a `LawError` that lists each such law.

    `shape` is the batch shape; a small one is run several times, to meet every hard point. `convert` turns a float64
    NumPy array into what the group should be tried on, such as a tensor or float32.

    >>> from hatvee import testing
    >>> len(testing.check(SO2)) > 20
    True
    """
    laws = laws_of(group)
    faults = dict[Law, str]()
    for sample in samples(group, batch_shape(shape), convert, seed):
        for law in laws:
            try:
                law._check(sample)
            except LawError as error:
                faults.setdefault(law, str(error))
    if faults:
        raise LawError("\n".join(faults[law] for law in laws if law in faults))
    return laws


def _fault(equation: Equation, sample: Sample) -> str | None:
    """How the equation fails, if it does. Errors are relative to each element's largest entry, or 1, and to 1 + ‖τ‖."""
    actual = A(equation.actual)
    expected = A(equation.expected)
    tau = A(sample.tau)
    batch = tau.shape[:-1]
    if expected.ndim and actual.shape != expected.shape:
        return f"the shape is {actual.shape}; it should be {expected.shape}"
    if not actual.size:
        return None

    def largest(entries: np.ndarray) -> np.ndarray:
        return abs(np.broadcast_to(entries, actual.shape)).reshape(*batch, -1).max(-1)

    tolerance = max(_TOLERANCES[to_numpy(sample.tau).dtype.name], equation.slack)
    limits = tolerance * np.fmax(largest(expected), 1) * (1 + np.linalg.norm(tau, axis=-1))
    errors = largest(actual - expected)
    if np.all(errors <= limits):
        return None
    worst = np.unravel_index(np.argmax(errors / limits), batch)  # a NaN comes first
    return (
        f"the error is {errors[worst]:.1e}, over the limit of {limits[worst]:.1e}, "
        f"in the sample with τ = {np.array2string(tau[worst], precision=4, separator=', ', max_line_width=999)}"
    )
