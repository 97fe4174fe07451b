"""Reference marginals by composite Gauss-Legendre quadrature or by summation.

Each reference is computed at two orders, and the difference bounds its error.
"""

from functools import cache, cached_property

import numpy as np
from scipy import optimize, special

# A panel is bisected while its log density varies by more than this many nats. A rule of order 12 is then exact to
# rounding error for an exponential or a Gaussian.
MAX_PANEL_VARIATION_NATS = 6.0
# A panel whose mass is this many nats below that of the largest panel is omitted.
NEGLIGIBLE_MASS_NATS = 60.0
# The maximum number of bisections of a panel. It is reached only where the density vanishes at a bound.
MAX_BISECTION_COUNT = 24
# The initial panels extend to 2 to this power times the scale, beyond which an x^-6 tail has negligible variance.
MAX_EDGE_EXPONENT = 22
# A mode is not queried if another local maximum is within this many nats of it.
MIN_MODE_GAP_NATS = 0.05
# A mode is not queried if the log density falls by less than `FLAT_MODE_NATS` at `FLAT_MODE_STEP_SDS` from it.
FLAT_MODE_NATS, FLAT_MODE_STEP_SDS = 1e-8, 0.01
# The tolerance of root finding and optimization, in units of the bracket or of the parameters.
SOLVER_TOLERANCE = 1e-13
# The number of nodes of an inner trapezoid rule, per unit of quadrature order.
INNER_NODES_PER_ORDER = 10


@cache
def _get_legendre_rule(order):
    nodes, weights = np.polynomial.legendre.leggauss(order)
    return (nodes + 1) / 2, weights / 2


def make_edges(center, scale, lower=-np.inf, upper=np.inf, breakpoints=()):
    """Return panel edges that grow geometrically from `center`, with the finite bounds and the `breakpoints`."""
    offsets = scale * 2.0 ** np.arange(MAX_EDGE_EXPONENT + 1)
    return np.unique(np.clip(np.r_[center, center - offsets, center + offsets, breakpoints], lower, upper))


class ContinuousMarginal:
    """A distribution given by a vectorized, unnormalized log density, which is smooth between the `edges`.

    `nodes` and `weights` are a quadrature rule for expectations of smooth functions.
    """

    is_discrete = False

    def __init__(self, log_density, edges, order):
        self._log_density, self._order = log_density, order
        self._bounds = edges[0], edges[-1]
        self._starts, self._stops = self._refine_panels(edges)
        nodes, widths = self._make_rule(self._starts, self._stops)
        self._node_log_densities = self._evaluate(nodes)
        peak = self._node_log_densities.max()
        masses = np.exp(self._node_log_densities - peak) * widths
        self.log_normalizer = peak + np.log(masses.sum())
        self.nodes, self.weights = nodes, masses / masses.sum()

    def _evaluate(self, x):
        return np.nan_to_num(self._log_density(np.atleast_1d(x)), nan=-np.inf, posinf=-np.inf, neginf=-np.inf)

    def _make_rule(self, starts, stops):
        nodes, weights = _get_legendre_rule(self._order)
        widths = (stops - starts)[:, None]
        return (starts[:, None] + widths * nodes).ravel(), (widths * weights).ravel()

    def _refine_panels(self, edges):
        """Return the starts and the stops of the panels with non-negligible mass, after bisection."""
        values = self._evaluate(edges)
        midpoints = (edges[:-1] + edges[1:]) / 2
        points = np.array([edges[:-1], midpoints, edges[1:]])
        values = np.array([values[:-1], self._evaluate(midpoints), values[1:]])
        for _ in range(MAX_BISECTION_COUNT):
            log_masses = values.max(0) + np.log(points[2] - points[0])
            has_mass = log_masses > log_masses.max() - NEGLIGIBLE_MASS_NATS
            should_split = has_mass & (np.ptp(values, axis=0) > MAX_PANEL_VARIATION_NATS)
            if not should_split.any():
                break
            starts, stops = points[:2, should_split].ravel(), points[1:, should_split].ravel()
            midpoints = (starts + stops) / 2
            new_values = [values[:2, should_split].ravel(), self._evaluate(midpoints), values[1:, should_split].ravel()]
            points = np.hstack([points[:, ~should_split], [starts, midpoints, stops]])
            values = np.hstack([values[:, ~should_split], new_values])
        log_masses = values.max(0) + np.log(points[2] - points[0])
        points = points[:, log_masses > log_masses.max() - NEGLIGIBLE_MASS_NATS]
        return np.sort(points[0]), np.sort(points[2])

    def compute_expectation(self, function, breakpoint=-np.inf):
        """Return the mean of `function`, which may be discontinuous at `breakpoint`."""
        contains_breakpoint = (self._starts < breakpoint) & (breakpoint < self._stops)
        total = (self.weights * function(self.nodes))[~np.repeat(contains_breakpoint, self._order)].sum()
        if contains_breakpoint.any():
            starts, stops = (
                np.r_[self._starts[contains_breakpoint], breakpoint],
                np.r_[breakpoint, self._stops[contains_breakpoint]],
            )
            nodes, widths = self._make_rule(starts, stops)
            total += (widths * np.exp(self._evaluate(nodes) - self.log_normalizer) * function(nodes)).sum()
        return float(total)

    def mean(self):
        return self.compute_expectation(lambda x: x)

    def std(self):
        mean = self.mean()
        return self.compute_expectation(lambda x: (x - mean) ** 2) ** 0.5

    def pdf(self, x):
        return float(np.exp(self._evaluate(x)[0] - self.log_normalizer))

    def cdf(self, threshold):
        return self.compute_expectation(lambda x: x <= threshold, threshold)

    def sf(self, threshold):
        return self.compute_expectation(lambda x: x > threshold, threshold)

    def get_threshold(self, p):
        """Return a node near the quantile at `p`."""
        return float(self.nodes[min(np.searchsorted(self.weights.cumsum(), p), len(self.nodes) - 1)])

    def ppf(self, p):
        index = np.searchsorted(self.weights.cumsum(), p) // self._order
        start, stop = self._starts[max(index - 1, 0)], self._stops[min(index + 1, len(self._stops) - 1)]
        return optimize.brentq(lambda x: self.cdf(x) - p, start, stop, xtol=SOLVER_TOLERANCE * (stop - start))

    def mode(self):
        """Return the global maximum of the density, or NaN if it is flat or nearly tied with another."""
        return self._mode

    @cached_property
    def _mode(self):
        values = np.r_[-np.inf, self._node_log_densities, -np.inf]
        nodes = np.r_[self._starts[0], self.nodes, self._stops[-1]]
        is_local_maximum = (values[1:-1] >= values[:-2]) & (values[1:-1] >= values[2:])
        index, step = values.argmax(), FLAT_MODE_STEP_SDS * self.std()
        candidate_indices = np.flatnonzero(is_local_maximum & (values[1:-1] > values[index] - MIN_MODE_GAP_NATS))
        if np.ptp(candidate_indices) > 1:  # Two adjacent nodes may tie on either side of one peak.
            return np.nan
        start, width = nodes[index - 1], nodes[index + 1] - nodes[index - 1]
        result = optimize.minimize_scalar(
            lambda t: -self._evaluate(start + t * width)[0], bounds=(0, 1), options={"xatol": SOLVER_TOLERANCE}
        )
        mode = start + result.x * width
        neighbors = np.array([x for x in (mode - step, mode + step) if self._bounds[0] < x < self._bounds[1]])
        return np.nan if (self._evaluate(neighbors) > -result.fun - FLAT_MODE_NATS).any() else float(mode)


class DiscreteMarginal:
    """The distribution of non-negative integer `outcomes` with unnormalized `weights`."""

    is_discrete = True

    def __init__(self, outcomes, weights):
        self.weights = np.bincount(outcomes, weights) / weights.sum()
        self.nodes = np.arange(len(self.weights))

    def compute_expectation(self, function, breakpoint=None):
        return float(self.weights @ function(self.nodes))

    mean, std, cdf, sf = ContinuousMarginal.mean, ContinuousMarginal.std, ContinuousMarginal.cdf, ContinuousMarginal.sf
    get_threshold = ppf = ContinuousMarginal.get_threshold

    def pmf(self, x):
        return float(self.weights[int(x)])

    def mode(self):
        second, first = np.sort(self.weights)[-2:]
        return float(self.weights.argmax()) if first > second * np.exp(MIN_MODE_GAP_NATS) else np.nan


def compute_normal_log_density(x, mean, sd):
    return -0.5 * ((x - mean) / sd) ** 2 - np.log(sd) - 0.5 * np.log(2 * np.pi)


def make_normal_mixture(weights, means, sds, order):
    """Return the marginal of a mixture of Gaussians."""

    def compute_log_density(x):
        return np.log(np.exp(compute_normal_log_density(x[:, None], means, sds)) @ weights)

    return ContinuousMarginal(compute_log_density, make_edges(weights @ means, weights @ sds), order)


def make_pair_maximum(weights, means, covariances, order):
    """Return the marginal of the larger element of a mixture of bivariate Gaussians (Clark, 1961).

    `means` has shape (component_count, 2), and `covariances` has shape (component_count, 2, 2).
    """

    def compute_log_density(x):
        density = 0.0
        for first, second in [(0, 1), (1, 0)]:
            variance = covariances[:, first, first]
            slope = covariances[:, 0, 1] / variance
            conditional_sd = np.sqrt(covariances[:, second, second] - slope**2 * variance)
            z = (x[:, None] - means[:, second] - slope * (x[:, None] - means[:, first])) / conditional_sd
            density += np.exp(compute_normal_log_density(x[:, None], means[:, first], variance**0.5)) * special.ndtr(z)
        return np.log(density @ weights)

    edges = make_edges(weights @ means.max(1), weights @ covariances[:, 0, 0] ** 0.5)
    return ContinuousMarginal(compute_log_density, edges, order)


class BivariatePosterior:
    """A smooth, unimodal density of two variables. Each marginal integrates the other on a sinh-transformed grid.

    `log_density` broadcasts over its two arguments. If `is_second_positive`, the second is a scale.
    """

    def __init__(self, log_density, start, order, is_second_positive=False):
        transform = np.exp if is_second_positive else np.positive

        def compute_loss(point):
            return -float(log_density(np.array(point[0]), np.array(transform(point[1]))))

        center = optimize.minimize(compute_loss, start, method="Powell").x
        options = {"xatol": SOLVER_TOLERANCE**0.5, "fatol": np.inf}
        center = optimize.minimize(compute_loss, center, method="Nelder-Mead", options=options).x
        self.mode = float(center[0]), float(transform(center[1]))
        sds = np.sqrt(np.diag(np.linalg.inv(_compute_hessian(compute_loss, center))))

        # The range grows with the order, so that the difference between two orders includes the truncation error.
        t, step = np.linspace(-1, 1, INNER_NODES_PER_ORDER * order, retstep=True)
        half_range = 4 + order / 10
        first, second = center[:, None] + 2 * sds[:, None] * np.sinh(half_range * t)
        log_widths = np.log(2 * sds[:, None] * np.cosh(half_range * t) * half_range * step)
        log_widths[1] += second if is_second_positive else 0
        second = transform(second)

        def evaluate(x, y):
            return np.nan_to_num(log_density(x, y), nan=-np.inf, posinf=-np.inf, neginf=-np.inf)

        lower, second_sd = (0, sds[1] * self.mode[1]) if is_second_positive else (-np.inf, sds[1])
        self.marginals = [
            ContinuousMarginal(
                lambda x: special.logsumexp(evaluate(x[:, None], second) + log_widths[1], 1),
                make_edges(self.mode[0], sds[0]),
                order,
            ),
            ContinuousMarginal(
                lambda y: special.logsumexp(evaluate(first, y[:, None]) + log_widths[0], 1),
                make_edges(self.mode[1], second_sd, lower),
                order,
            ),
        ]
        weights = special.softmax(evaluate(first[:, None], second) + log_widths[0, :, None] + log_widths[1])
        first_indices, second_indices = np.nonzero(weights)
        self._points, self._weights = (first[first_indices], second[second_indices]), weights[weights > 0]

    def compute_expectation(self, function):
        return float(self._weights @ function(*self._points))


def _compute_hessian(function, point, step=1e-4):
    """Return the Hessian by central differences."""
    steps = step * np.eye(len(point))
    return np.array(
        [
            [
                function(point + a + b) - function(point + a - b) - function(point - a + b) + function(point - a - b)
                for a in steps
            ]
            for b in steps
        ]
    ) / (4 * step**2)
