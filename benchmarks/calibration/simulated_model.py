"""Build a model text one statement at a time, and simulate each variable from its prior by ancestral sampling.

Each formula is valid both in the model notation and as Python over NumPy arrays. The last array axis indexes evaluation
points: a scalar has shape (point_count,), and a vector or a data column has shape (element_count, point_count).
"""

from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from .scipy_distributions import NAMESPACE


class Role(Enum):
    """The kind of variable that a statement defines."""

    LATENT = auto()
    DERIVED = auto()
    OBSERVED = auto()


class Statement(NamedTuple):
    """One definition. `formula` is a distribution, or an expression if the variable is derived."""

    name: str
    formula: str
    role: Role


def evaluate_formula(formula, values):
    return eval(formula, dict(NAMESPACE), values)  # Every formula comes from generators.py, never from input.


class SimulatedModel:
    """A model under construction, with its simulated data and the true values of its latent variables.

    Attributes
    ----------
    scale, center
        A random unit and origin for the observations, which test the library's invariance to both.
    data
        The columns that are passed to the library.
    values
        Every variable and column, in the array layout that formulas use.
    true_values
        The simulated value of each latent variable.
    marginalized_names, marginalize
        The latent variables that the reference integrates out first, and the function that does it. See
        marginalization.py.
    breakpoints
        The values of the first remaining latent variable at which the likelihood is not smooth.
    has_density
        False if the reference cannot evaluate the joint density, so that a longer run must replace it.
    may_be_multimodal
        True if the reference must allow for several modes.
    """

    def __init__(self, rng):
        self.rng = rng
        self.row_count = 1
        self.lines = []
        self.statements = []
        self.data = {}
        self.values = {}
        self.true_values = {}
        self.scale = self.draw_log_uniform(1e-6, 1e9)
        self.center = self.scale * self.choose(0, 0, 3, -30, 1000)
        self.marginalized_names = ()
        self.marginalize = None
        self.breakpoints = ()
        self.has_density = True
        self.may_be_multimodal = False

    @property
    def text(self):
        return "\n".join(self.lines)

    # Random choices

    def choose(self, *options):
        """Return one of `options` uniformly at random. Repeating an option raises its probability."""
        return options[self.rng.integers(len(options))]

    def draw_log_uniform(self, lower, upper):
        """Return a log-uniform draw, rounded to three significant digits."""
        return float(f"{np.exp(self.rng.uniform(np.log(lower), np.log(upper))):.3g}")

    def draw_count(self, lower, upper):
        """Return a log-uniform draw, rounded to an integer."""
        return round(self.draw_log_uniform(lower, upper))

    def sample_distribution(self, formula, shape):
        return np.asarray(evaluate_formula(formula, self.values).rvs(size=shape, random_state=self.rng), float)

    # Data columns and statements

    def add_column(self, name, values):
        values = np.asarray(values)
        self.data[name] = values
        self.values[name] = values[:, None] if values.ndim == 1 else values

    def add_group_column(self, name, level_count):
        """Add an unbalanced grouping factor in which every level occurs at least once."""
        probabilities = self.rng.dirichlet(np.ones(level_count))
        extra_levels = self.rng.choice(level_count, self.row_count - level_count, p=probabilities)
        self.data[name] = self.values[name] = np.concatenate([np.arange(level_count), extra_levels])

    def add_latent(self, name, prior, dimension=None):
        """Add a latent variable and draw it from `prior`. `dimension` is a length or the name of a group column."""
        self.statements.append(Statement(name, prior, Role.LATENT))
        if dimension:
            length = self.data[dimension].max() + 1 if isinstance(dimension, str) else dimension
            self.add_latent_with_value(f"{name}[{dimension}] ~ {prior}", self.sample_distribution(prior, (length, 1)))
        else:
            self.add_latent_with_value(f"{name} ~ {prior}", self.sample_distribution(prior, 1))

    def add_latent_with_value(self, line, value):
        """Add the statement `line`, whose variable the caller has simulated. `value` has a last axis of length 1."""
        name = line.split()[0].split("[")[0]
        self.lines.append(line)
        self.values[name] = value
        self.true_values[name] = value[..., 0]

    def add_derived(self, name, formula):
        self.lines.append(f"{name} = {formula}")
        self.statements.append(Statement(name, formula, Role.DERIVED))
        self.values[name] = evaluate_formula(formula, self.values)

    def add_observed(self, name, likelihood, values=None):
        """Add an observed column, drawn from `likelihood` unless `values` is given."""
        self.lines.append(f"{name} ~ {likelihood}")
        self.statements.append(Statement(name, likelihood, Role.OBSERVED))
        if values is None:
            values = self.sample_distribution(likelihood, (self.row_count, 1))[:, 0]
        self.add_column(name, values)

    def add_censored(self, name, likelihood, typical_limit):
        """Add an observed column that is right-censored at random limits, independent of the latent variables."""
        values = self.sample_distribution(likelihood, (self.row_count, 1))[:, 0]
        limits = typical_limit * self.rng.uniform(0.3, 2, self.row_count)
        self.add_column("alive", (values > limits).astype(int))
        self.add_observed(name, f"Censored({likelihood}, right=alive)", np.minimum(values, limits))

    # Random priors

    def choose_real_prior(self, location, scale):
        """Return the formula of a random prior for a real parameter."""
        return self.choose(
            f"Normal({location:.6g}, {scale:.3g})",
            f"Normal({location:.6g}, {scale:.3g})",
            f"StudentT({self.choose(3, 4, 7)}, {location:.6g}, {scale:.3g})",
            f"Logistic({location:.6g}, {scale / 2:.3g})",
            f"Gumbel({location:.6g}, {scale:.3g})",
            f"Uniform({location - 2 * scale:.9g}, {location + 2 * scale:.9g})",
        )

    def choose_positive_prior(self, scale, allow_heavy_tails=True):
        """Return the formula of a random prior for a positive parameter of order `scale`."""
        shape = self.draw_log_uniform(1.5, 8)
        priors = [
            f"HalfNormal({scale:.3g})",
            f"Exponential({1 / scale:.3g})",
            f"Gamma({shape}, {shape / scale:.3g})",
            f"LogNormal({np.log(scale):.4g}, {self.draw_log_uniform(0.3, 1)})",
            f"Uniform(0, {2 * scale:.3g})",
            f"LogUniform({scale / 20:.3g}, {scale * 3:.3g})",
            f"Weibull({shape / 1.5:.3g}, {scale:.3g})",
            f"Truncated(Normal({scale:.3g}, {scale:.3g}), lower=0)",
        ]
        if allow_heavy_tails:
            priors += [
                f"HalfCauchy({scale / 2:.3g})",
                f"HalfStudentT(3, {scale:.3g})",
                f"InverseGamma({shape + 1:.3g}, {shape * scale:.3g})",
            ]
        return self.choose(*priors)

    def choose_shape_prior(self, typical_value):
        """Return the formula of a narrow prior for a shape parameter, so that draws stay representable in float64."""
        return self.choose(
            f"LogNormal({np.log(typical_value):.4g}, 0.4)",
            f"Gamma(8, {8 / typical_value:.3g})",
            f"Uniform({typical_value / 2}, {typical_value * 3})",
        )
