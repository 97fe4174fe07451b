"""The registry of the distribution families that a model may call by name."""

from __future__ import annotations

from typing import TypeVar

from posteriori.compiler.graph.node import Node, make_placeholder
from posteriori.distributions.base import Distribution, Domain
from posteriori.distributions.bounded import Beta, LogUniform, Triangular, Uniform
from posteriori.distributions.categorical import Categorical, OrderedLogistic
from posteriori.distributions.discrete import Bernoulli, Binomial, DiscreteUniform, Geometric, NegativeBinomial, Poisson
from posteriori.distributions.family import Family
from posteriori.distributions.half_line import Flat, HalfCauchy, HalfFlat, HalfNormal, HalfStudentT
from posteriori.distributions.hypergeometric import BetaBinomial, Hypergeometric
from posteriori.distributions.location_scale import Cauchy, Gumbel, Laplace, Logistic, Normal, StudentT
from posteriori.distributions.mixture import Mixture
from posteriori.distributions.multivariate import LKJ, Dirichlet, Multinomial, MultivariateNormal
from posteriori.distributions.positive import Exponential, Gamma, InverseGamma, LogNormal, Pareto, Rayleigh, Weibull
from posteriori.distributions.truncation import Censored, Truncated
from posteriori.errors import PosterioriError

FamilyClass = TypeVar("FamilyClass", bound=type[Family])

_BUILT_IN_FAMILIES: tuple[type[Distribution], ...] = (
    *(Normal, StudentT, Cauchy, Laplace, Logistic, Gumbel, HalfNormal, HalfStudentT, HalfCauchy, Flat, HalfFlat),
    *(LogNormal, Gamma, InverseGamma, Exponential, Weibull, Pareto, Rayleigh, Uniform, LogUniform, Triangular, Beta),
    *(Bernoulli, Binomial, Poisson, Geometric, NegativeBinomial, BetaBinomial, Hypergeometric, DiscreteUniform),
    *(Categorical, OrderedLogistic, Multinomial, Dirichlet, MultivariateNormal, LKJ, Mixture, Truncated, Censored),
)
FAMILIES: dict[str, type[Distribution]] = {family.name: family for family in _BUILT_IN_FAMILIES}
# The name of the notation's density formula, which is parsed as a distribution but is not a family.
CUSTOM_DENSITY_NAME = "Density"
# Maps the members of release 0.1.0 to their current names. Nothing calls a member with the earlier name.
_RENAMED_MEMBERS = {
    "conditions": "get_conditions",
    "at_log_odds": "quantile_from_logit",
    "draw": "draw_samples",
    "typical": "get_location_scale",
    "marks": "get_breakpoint_hints",
}
# The methods that build graph formulas, and the number of nodes that each takes.
_FORMULA_ARITIES = {
    **dict.fromkeys(("support", "get_conditions", "expectation", "variance", "get_location_scale"), 0),
    **dict.fromkeys(("log_density", "log_cdf", "log_sf", "quantile_from_logit", "quantile", "get_breakpoint_hints"), 1),
}
# The length of each axis of a vector or matrix parameter with which the formulas are checked.
_PLACEHOLDER_AXIS_LENGTH = 3


def register_distribution(family: FamilyClass) -> FamilyClass:
    """Make a distribution family available by its name to every model that is parsed afterwards.

    A process that loads a saved or pickled posterior of such a model must register the family first.

    Parameters
    ----------
    family
        A subclass of `posteriori.distributions.Family` whose draws are scalars. It defines `name`, `domains` and
        `log_density`, and at least one way to draw: `draw_samples`, `quantile_from_logit`, or both `log_cdf` and
        `log_sf`.

    Returns
    -------
    type
        `family` itself, so that this function can be used as a class decorator.

    Raises
    ------
    PosterioriError
        If a required member is missing, a member has a name from release 0.1.0, a formula fails on graph nodes, or the
        name is already registered.
    """
    if not (isinstance(family, type) and issubclass(family, Family)):
        raise PosterioriError(f"family is {family!r}, but it must be a subclass of posteriori.distributions.Family")
    _check_name(family)
    _check_parameters(family)
    _check_methods(family)
    _check_formulas(family)
    FAMILIES[family.name] = family
    return family


def _check_name(family: type[Family]) -> None:
    name = getattr(family, "name", None)
    if not (isinstance(name, str) and name.isidentifier()):
        raise PosterioriError(f"{family.__name__}.name is {name!r}, but it must be an identifier such as 'Lomax'")
    if name == CUSTOM_DENSITY_NAME or FAMILIES.get(name, family) is not family:
        # Cached plans hold instances of the earlier class, and would continue to use its formulas.
        raise PosterioriError(
            f"a distribution named {name} is already registered", fix="Choose another name, or restart the process."
        )


def _check_parameters(family: type[Family]) -> None:
    for parameter_name, domain in family.domains.items():
        if not isinstance(domain, Domain):
            raise PosterioriError(
                f"{family.name}.domains[{parameter_name!r}] is {domain!r}, but it must be a Domain such as POSITIVE"
            )
        if hasattr(family, parameter_name):
            raise PosterioriError(
                f"the parameter {parameter_name} of {family.name} would hide the member {parameter_name} of its class",
                fix="Rename the parameter.",
            )


def _check_methods(family: type[Family]) -> None:
    def is_overridden(method_name: str) -> bool:
        return getattr(family, method_name) is not getattr(Family, method_name)

    if issubclass(family, _BUILT_IN_FAMILIES):
        raise PosterioriError(
            f"{family.name} is a subclass of a built-in family, whose closed forms would be applied to it",
            fix="Subclass Family instead.",
        )
    for old_name, new_name in _RENAMED_MEMBERS.items():
        if hasattr(family, old_name):
            raise PosterioriError(
                f"{family.name} defines {old_name}, which is never called", fix=f"Rename it to {new_name}."
            )
    if is_overridden("event_shape"):
        raise PosterioriError(f"{family.name} defines event_shape, but a registered family must have scalar draws")
    if not is_overridden("log_density"):
        raise PosterioriError(f"{family.name} does not define log_density")
    has_both_tails = is_overridden("log_cdf") and is_overridden("log_sf")
    if not (has_both_tails or is_overridden("draw_samples") or is_overridden("quantile_from_logit")):
        raise PosterioriError(
            f"{family.name} has no way to draw samples",
            fix="Define draw_samples, quantile_from_logit, or both log_cdf and log_sf.",
        )


def _check_formulas(family: type[Family]) -> None:
    """Build each formula that `family` defines from placeholder nodes, so that errors are raised at registration."""
    fix = (
        "Write the formula with the functions of posteriori.distributions.functions, such as log, where and constant. "
        "The parameters and x are graph nodes, which NumPy, SciPy and math functions do not accept."
    )
    parameters = [
        make_placeholder(("parameter", index), None, (_PLACEHOLDER_AXIS_LENGTH,) * domain.rank)
        for index, domain in enumerate(family.domains.values())
    ]
    distribution, x = family(*parameters), make_placeholder("x", None, ())
    for method_name, arity in _FORMULA_ARITIES.items():
        if getattr(family, method_name) is getattr(Family, method_name):
            continue
        try:
            result = getattr(distribution, method_name)(*[x] * arity)
        except Exception as error:
            cause = f"{family.name}.{method_name} fails on graph nodes with {type(error).__name__}: {error}"
            raise PosterioriError(cause, fix=fix) from error
        if method_name == "support" and not all(isinstance(bound, Node) for bound in result):
            raise PosterioriError(f"{family.name}.support returns {result!r}, but the bounds must be nodes", fix=fix)
