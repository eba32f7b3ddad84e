"""Hard fits from rough starts: NIST's certified values, and verdicts that a second solve cannot contradict."""

import re

import numpy as np
from numpy import arctan, cos, exp, pi, sin
from scipy.optimize import least_squares

import hatvee as hv


def saturation(b, x):
    return b[0] * (1 - exp(-b[1] * x))


def chwirut(b, x):
    return exp(-b[0] * x) / (b[1] + b[2] * x)


def two_peaks(b, x):
    return (
        b[0] * exp(-b[1] * x) + b[2] * exp(-((x - b[3]) ** 2) / b[4] ** 2) + b[5] * exp(-((x - b[6]) ** 2) / b[7] ** 2)
    )


def three_decays(b, x):
    return b[0] * exp(-b[1] * x) + b[2] * exp(-b[3] * x) + b[4] * exp(-b[5] * x)


def cubic_ratio(b, x):
    return (b[0] + b[1] * x + b[2] * x**2 + b[3] * x**3) / (1 + b[4] * x + b[5] * x**2 + b[6] * x**3)


def three_cycles(b, x):
    def cycle(period, even, odd):
        return even * cos(2 * pi * x / period) + odd * sin(2 * pi * x / period)

    return b[0] + cycle(12, b[1], b[2]) + cycle(b[3], b[4], b[5]) + cycle(b[6], b[7], b[8])


MODELS = {
    "Bennett5": lambda b, x: b[0] * (b[1] + x) ** (-1 / b[2]),
    "BoxBOD": saturation,
    "Chwirut1": chwirut,
    "Chwirut2": chwirut,
    "DanWood": lambda b, x: b[0] * x ** b[1],
    "ENSO": three_cycles,
    "Eckerle4": lambda b, x: b[0] / b[1] * exp(-0.5 * ((x - b[2]) / b[1]) ** 2),
    "Gauss1": two_peaks,
    "Gauss2": two_peaks,
    "Gauss3": two_peaks,
    "Hahn1": cubic_ratio,
    "Kirby2": lambda b, x: (b[0] + b[1] * x + b[2] * x**2) / (1 + b[3] * x + b[4] * x**2),
    "Lanczos1": three_decays,
    "Lanczos2": three_decays,
    "Lanczos3": three_decays,
    "MGH09": lambda b, x: b[0] * (x**2 + x * b[1]) / (x**2 + x * b[2] + b[3]),
    "MGH10": lambda b, x: b[0] * exp(b[1] / (x + b[2])),
    "MGH17": lambda b, x: b[0] + b[1] * exp(-x * b[3]) + b[2] * exp(-x * b[4]),
    "Misra1a": saturation,
    "Misra1b": lambda b, x: b[0] * (1 - (1 + b[1] * x / 2) ** -2),
    "Misra1c": lambda b, x: b[0] * (1 - (1 + 2 * b[1] * x) ** -0.5),
    "Misra1d": lambda b, x: b[0] * b[1] * x / (1 + b[1] * x),
    "Nelson": lambda b, x, temperature: b[0] - b[1] * x * exp(-b[2] * temperature),
    "Rat42": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)),
    "Rat43": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)) ** (1 / b[3]),
    "Roszman1": lambda b, x: b[0] - b[1] * x - arctan(b[2] / (x - b[3])) / pi,
    "Thurber": cubic_ratio,
}


class Fit:
    """A model of NIST's for y(x), and its samples as rows (y, x)."""

    def __init__(self, name, samples, start):
        self.model, self.samples = MODELS[name], samples
        self.problem = hv.Problem()
        self.b = self.problem.variable(start)
        self.problem.add(self.error, self.b, samples)

    def error(self, b, sample):
        return self.model(b, *(sample[k] for k in range(1, len(sample)))) - sample[0]

    def solve(self, start, **options):
        return self.problem.solve({self.b: start}, **options)

    def scipy_cost(self, start):
        def jacobian(b, samples):  # by complex steps
            return np.transpose([self.error(b + 1e-100j * unit, samples).imag / 1e-100 for unit in np.eye(len(b))])

        with np.errstate(all="ignore"):
            return 2 * least_squares(self.error, start, jacobian, args=(self.samples.T,), max_nfev=100).cost


def read_nist(data, name):
    """The fit, its two starts and its certified values."""
    text = (data / f"nist/{name}.dat").read_text()
    first, second, certified, _ = np.loadtxt(re.findall(r"^ +b\d = (.*)$", text, re.MULTILINE)).T
    samples = np.loadtxt(text.splitlines()[60:])
    if name == "Nelson":
        samples[:, 0] = np.log(samples[:, 0])
    if name == "Roszman1":
        certified[0] %= 1  # Ceres's copy of the file is for another branch of the arctangent
    return Fit(name, samples, first), (first, second), certified


def test_nist_certified_values_are_reached(data):
    missed = []
    for name in MODELS:
        fit, starts, certified = read_nist(data, name)
        for number, start in enumerate(starts, 1):
            solution = fit.solve(start, max_iterations=10_000)
            if not (solution.converged and np.allclose(solution[fit.b], certified, rtol=1e-4, atol=0)):
                missed.append(f"{name} from start {number}: {solution}")
    assert len(missed) <= 1, missed


def test_no_converged_solve_is_halved_by_a_second_one(data, rng):
    reached = 0
    for name in MODELS:
        fit, _, certified = read_nist(data, name)
        least = fit.solve(certified).cost
        for spread in [0.7, 1.5] * 6:
            solution = fit.solve(certified * exp(rng.normal(0, spread, len(certified))))
            if solution.cost < 1.001 * least + 1e-20:
                reached += 1
            elif solution.converged:
                end = solution[fit.b]
                assert min(fit.solve(end).cost, fit.scipy_cost(end)) > solution.cost / 2, (name, solution)
    assert reached > 0.72 * 12 * len(MODELS)  # straight steps alone reach about two in three


def test_minimize_is_not_misled_by_a_tiny_variable(data):
    fit, (first, _), certified = read_nist(data, "Nelson")  # its b[1] is 6e-9

    def cost(b):
        return np.sum(fit.error(b, fit.samples.T) ** 2)

    for start in first, [2.83, 5.1e-9, -0.09]:
        result = hv.minimize(cost, np.array(start))
        assert result.converged and result.cost < 1.001 * cost(certified)
