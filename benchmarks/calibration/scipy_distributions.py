"""SciPy implementations of the notation's distributions and functions.

They keep the simulated data and the reference values independent of the library under test. Each class implements only
the methods of a frozen SciPy distribution that the benchmark calls.
"""

import numpy as np
from scipy import special, stats


def is_discrete(distribution):
    return hasattr(getattr(distribution, "dist", distribution), "logpmf")


def log_density(distribution, x):
    return distribution.logpmf(x) if is_discrete(distribution) else distribution.logpdf(x)


class Truncated:
    """A continuous distribution that is truncated below at `lower`."""

    def __init__(self, base, lower):
        self.base = base
        self.lower = lower

    def support(self):
        return self.lower, self.base.support()[1]

    def logpdf(self, x):
        return np.where(x >= self.lower, self.base.logpdf(x) - self.base.logsf(self.lower), -np.inf)

    def rvs(self, size, random_state):
        return self.base.isf(random_state.random(size) * self.base.sf(self.lower))


class Censored:
    """The likelihood of observations that are right-censored where `right` is 1."""

    def __init__(self, base, right):
        self.base = base
        self.right = right

    def logpdf(self, x):
        return np.where(self.right == 1, self.base.logsf(x), self.base.logpdf(x))


class Mixture:
    """A two-component mixture. An integer component is a point mass, and the other must then be discrete."""

    def __init__(self, weights, components):
        self.weights = weights
        self.components = [
            stats.randint(component, component + 1) if isinstance(component, int) else component
            for component in components
        ]

    def logpdf(self, x):
        terms = (np.log(weight) + log_density(component, x) for weight, component in zip(self.weights, self.components))
        return np.logaddexp(*terms)

    def rvs(self, size, random_state):
        is_first = random_state.random(size) < self.weights[0]
        return np.where(
            is_first, *(component.rvs(size=size, random_state=random_state) for component in self.components)
        )


class OrderedLogistic:
    """The number of cutpoints below a logistic variable that is centered at `location`."""

    def __init__(self, location, cutpoints):
        self.location = location
        self.cutpoints = cutpoints

    def rvs(self, size, random_state):
        latent = self.location + random_state.logistic(size=size)
        return sum(latent > cutpoint for cutpoint in self.cutpoints)


class LocationScale:
    """A location-scale family, for Student's t, which is slow in SciPy, and the half-t, which SciPy lacks."""

    def __init__(self, standard_logpdf, standard_rvs, loc, scale, lower=-np.inf):
        self.standard_logpdf = standard_logpdf
        self.standard_rvs = standard_rvs
        self.loc = loc
        self.scale = scale
        self.lower = lower

    def support(self):
        return self.lower, np.inf

    def logpdf(self, x):
        return self.standard_logpdf((x - self.loc) / self.scale) - np.log(self.scale)

    def rvs(self, size, random_state):
        return self.loc + self.scale * self.standard_rvs(random_state, size)


def make_student_t(df, loc, scale):
    log_normalizer = -special.betaln(df / 2, 0.5) - np.log(df) / 2
    return LocationScale(
        lambda z: log_normalizer - (df + 1) / 2 * np.log1p(z * z / df),
        lambda rng, size: rng.standard_t(df, size),
        loc,
        scale,
    )


def make_half_student_t(df, scale):
    standard_t = make_student_t(df, 0, 1)
    return LocationScale(
        lambda z: standard_t.logpdf(z) + np.log(2), lambda rng, size: abs(standard_t.rvs(size, rng)), 0, scale, lower=0
    )


# These are the global names that a formula can use.
NAMESPACE = {
    "Normal": stats.norm,
    "LogNormal": lambda mu, sigma: stats.lognorm(sigma, scale=np.exp(mu)),
    "HalfNormal": lambda sd: stats.halfnorm(scale=sd),
    "Uniform": lambda lower, upper: stats.uniform(lower, upper - lower),
    "LogUniform": stats.loguniform,
    "Beta": stats.beta,
    "Gamma": lambda shape, rate: stats.gamma(shape, scale=1 / rate),
    "InverseGamma": lambda shape, scale: stats.invgamma(shape, scale=scale),
    "Exponential": lambda rate: stats.expon(scale=1 / rate),
    "StudentT": make_student_t,
    "HalfStudentT": make_half_student_t,
    "Cauchy": stats.cauchy,
    "HalfCauchy": lambda scale: stats.halfcauchy(scale=scale),
    "Laplace": stats.laplace,
    "Logistic": stats.logistic,
    "Gumbel": stats.gumbel_r,
    "Weibull": lambda shape, scale: stats.weibull_min(shape, scale=scale),
    "Pareto": lambda shape, minimum: stats.pareto(shape, scale=minimum),
    "Rayleigh": lambda scale: stats.rayleigh(scale=scale),
    "Bernoulli": stats.bernoulli,
    "Binomial": stats.binom,
    "Poisson": stats.poisson,
    "Geometric": stats.geom,
    "NegativeBinomial": lambda mean, dispersion: stats.nbinom(dispersion, dispersion / (dispersion + mean)),
    "BetaBinomial": stats.betabinom,
    "Hypergeometric": stats.hypergeom,
    "DiscreteUniform": lambda lower, upper: stats.randint(lower, upper + 1),
    "Truncated": Truncated,
    "Censored": Censored,
    "Mixture": Mixture,
    "OrderedLogistic": OrderedLogistic,
    "logistic": special.expit,
    **{name: getattr(np, name) for name in ("exp", "expm1", "log", "log1p", "sin", "sqrt", "where")},
}
