"""Distribution families, whose densities, tails, quantiles and moments are formulas in the expression graph.

To add a family, subclass `Family`, write its formulas with `posteriori.distributions.functions`, and pass the class to
`register_distribution`.
"""

from posteriori.distributions.arguments import build_distribution, get_parameter_rank
from posteriori.distributions.base import Distribution, Domain, GaussianForm, ParameterCondition
from posteriori.distributions.bounded import Beta, LogUniform, Triangular, Uniform
from posteriori.distributions.categorical import Categorical, OrderedLogistic
from posteriori.distributions.discrete import Bernoulli, Binomial, DiscreteUniform, Geometric, NegativeBinomial, Poisson
from posteriori.distributions.family import (
    INTEGER,
    NONNEGATIVE,
    NONNEGATIVE_INTEGER,
    POSITIVE,
    PROBABILITY,
    REAL,
    Family,
)
from posteriori.distributions.half_line import Flat, HalfCauchy, HalfFlat, HalfNormal, HalfStudentT
from posteriori.distributions.hypergeometric import BetaBinomial, Hypergeometric
from posteriori.distributions.location_scale import Cauchy, Gumbel, Laplace, Logistic, Normal, StudentT
from posteriori.distributions.mixture import Mixture, PointMass
from posteriori.distributions.multivariate import LKJ, Dirichlet, Multinomial, MultivariateNormal
from posteriori.distributions.positive import Exponential, Gamma, InverseGamma, LogNormal, Pareto, Rayleigh, Weibull
from posteriori.distributions.registry import FAMILIES, register_distribution
from posteriori.distributions.truncation import Censored, Truncated

__all__ = [
    "FAMILIES",
    "INTEGER",
    "LKJ",
    "NONNEGATIVE",
    "NONNEGATIVE_INTEGER",
    "POSITIVE",
    "PROBABILITY",
    "REAL",
    "Bernoulli",
    "Beta",
    "BetaBinomial",
    "Binomial",
    "Categorical",
    "Cauchy",
    "Censored",
    "Dirichlet",
    "DiscreteUniform",
    "Distribution",
    "Domain",
    "Exponential",
    "Family",
    "Flat",
    "Gamma",
    "GaussianForm",
    "Geometric",
    "Gumbel",
    "HalfCauchy",
    "HalfFlat",
    "HalfNormal",
    "HalfStudentT",
    "Hypergeometric",
    "InverseGamma",
    "Laplace",
    "LogNormal",
    "LogUniform",
    "Logistic",
    "Mixture",
    "Multinomial",
    "MultivariateNormal",
    "NegativeBinomial",
    "Normal",
    "OrderedLogistic",
    "ParameterCondition",
    "Pareto",
    "PointMass",
    "Poisson",
    "Rayleigh",
    "StudentT",
    "Triangular",
    "Truncated",
    "Uniform",
    "Weibull",
    "build_distribution",
    "get_parameter_rank",
    "register_distribution",
]
