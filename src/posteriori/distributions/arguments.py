"""Builds a distribution from a call in a model: binds keywords, converts parameterizations and validates shapes."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from posteriori.compiler.graph.array_ops import list_elements, matmul, transpose
from posteriori.compiler.graph.elementwise import log, log1p, logistic, sqrt, square
from posteriori.compiler.graph.linalg import cholesky, identity, upper_inverse
from posteriori.compiler.graph.node import Node, constant, make_placeholder
from posteriori.compiler.graph.probability import stabilize_expression
from posteriori.distributions.base import Distribution
from posteriori.distributions.bounded import Beta
from posteriori.distributions.discrete import Bernoulli, Binomial, Geometric, NegativeBinomial, Poisson
from posteriori.distributions.half_line import HalfNormal
from posteriori.distributions.interval_priors import INTERVAL_SOLVERS, build_from_interval
from posteriori.distributions.mixture import Mixture
from posteriori.distributions.multivariate import LKJ, Multinomial, MultivariateNormal, build_covariance
from posteriori.distributions.positive import Exponential, Gamma, InverseGamma, LogNormal
from posteriori.distributions.registry import FAMILIES
from posteriori.distributions.truncation import Censored, Truncated
from posteriori.errors import ModelError, find_closest_name, suggest_name

# Absolute tolerance between 1 and the diagonal of a correlation matrix, which allows for rounding error.
UNIT_DIAGONAL_ATOL = 1e-8
# Minimum string similarity (0 to 1) at which a keyword is suggested for a misspelled one. It is below the default of
# `find_closest_name`, because a family has few keywords.
MIN_KEYWORD_SIMILARITY = 0.6

_Converter = Callable[..., tuple[Node, ...]]


def _require_positive(node: Node, cause: str, fix: str | None = None) -> Node:
    """Return `node`, or raise ModelError if it is known not to be positive.

    Checking before the conversion lets the message show the user's value instead of a derived parameter.
    """
    if node.bounds[1] <= 0 or (node.op == "constant" and node.bounds[0] <= 0):
        raise ModelError(cause, fix=fix)
    return node


def _compute_beta_concentration(mean: Node, sd: Node) -> Node:
    cause = "no Beta has that mean and sd"
    fix = "The mean must lie between 0 and 1, and the sd below sqrt(mean * (1 - mean))."
    return _require_positive(mean * (1 - mean) / square(sd) - 1, cause, fix)


def _convert_lognormal_moments(mean: Node, sd: Node) -> tuple[Node, Node]:
    variance = log1p(square(sd / mean))
    return log(mean) - 0.5 * variance, sqrt(variance)


def _compute_dispersion(mean: Node, sd: Node) -> Node:
    cause = "the variance of a NegativeBinomial must be above its mean"
    return square(mean) / _require_positive(square(sd) - mean, cause, "Use Poisson where the two are equal.")


def _convert_sd_and_corr(mean: Node, sd: Node, corr: Node) -> tuple[Node, Node]:
    if corr.op == "constant" and not np.allclose(corr.attr[..., 0, 0, 0].diagonal(), 1, 0, UNIT_DIAGONAL_ATOL):
        raise ModelError("corr of MultivariateNormal must have a unit diagonal", fix="Give a covariance as cov=.")
    return mean, build_covariance(sd, corr)


def _invert_precision(precision: Node) -> Node:
    inverse_factor = upper_inverse(cholesky(precision))
    return matmul(inverse_factor, transpose(inverse_factor))


# Alternative parameterizations. Each converter takes the user's keywords as its argument names, and returns the
# family's canonical parameters. `var` or `precision` may replace any `sd`.
_ALTERNATIVE_PARAMETERIZATIONS: dict[type[Distribution], list[_Converter]] = {
    HalfNormal: [lambda scale: (scale,)],
    LogNormal: [_convert_lognormal_moments, lambda median, sigma: (log(median), sigma)],
    Exponential: [lambda mean: (1 / mean,), lambda scale: (1 / scale,)],
    Gamma: [
        lambda shape, scale: (shape, 1 / scale),
        lambda shape, mean: (shape, shape / mean),
        lambda mean, sd: (square(mean / sd), mean / square(sd)),
    ],
    InverseGamma: [lambda mean, sd: (square(mean / sd) + 2, mean * (square(mean / sd) + 1))],
    Beta: [
        lambda mean, sd: (
            mean * _compute_beta_concentration(mean, sd),
            (1 - mean) * _compute_beta_concentration(mean, sd),
        ),
        lambda mean, concentration: (mean * concentration, stabilize_expression(1 - mean) * concentration),
    ],
    Bernoulli: [lambda logit: (logistic(logit),)],
    Binomial: [lambda n, logit: (n, logistic(logit))],
    Poisson: [lambda mean: (mean,)],
    Geometric: [lambda mean: (1 / mean,)],
    NegativeBinomial: [lambda mean, sd: (mean, _compute_dispersion(mean, sd))],
    MultivariateNormal: [
        _convert_sd_and_corr,
        lambda mean, sd: (mean, build_covariance(sd, identity(max(mean.size, sd.size)))),
        lambda mean, precision: (mean, _invert_precision(precision)),
    ],
}
_SD_CONVERTERS: dict[str, Callable[[Node], Node]] = {"var": sqrt, "precision": lambda precision: 1 / sqrt(precision)}
# These keywords must be positive when they belong to an alternative parameterization.
_POSITIVE_KEYWORDS = ("sd", "var", "precision", "scale", "median", "concentration", "mean")
_COMPOSITE_PARAMETERS: dict[type[Distribution], tuple[str, ...]] = {
    Mixture: ("weights", "components"),
    Truncated: ("distribution", "lower", "upper"),
    Censored: ("distribution", "right", "left", "until"),
}
# The ranks of the keywords that have no entry in `domains`.
_KEYWORD_RANKS: dict[type[Distribution], dict[str, int]] = {
    MultivariateNormal: {"sd": 1, "var": 1, "corr": 2, "precision": 2},
    Mixture: {"components": 1},
}
# The description of an argument in error messages, indexed by its rank.
_RANK_DESCRIPTIONS = ("a scalar", "a list of numbers", "a square matrix")


def get_canonical_names(family: type[Distribution]) -> tuple[str, ...]:
    """Return the names of the family's canonical parameters, in positional order."""
    return _COMPOSITE_PARAMETERS.get(family) or tuple(family.domains)


def _get_signatures(family: type[Distribution]) -> dict[tuple[str, ...], _Converter | None]:
    """Map each complete tuple of keywords to its converter, or to None for the canonical parameters."""
    signatures: dict[tuple[str, ...], _Converter | None] = {get_canonical_names(family): None}
    for convert in _ALTERNATIVE_PARAMETERIZATIONS.get(family, ()):
        signatures[convert.__code__.co_varnames[: convert.__code__.co_argcount]] = convert
    return signatures


def _list_keywords(family: type[Distribution]) -> list[str]:
    keywords = [keyword for signature in _get_signatures(family) for keyword in signature]
    return list(
        dict.fromkeys(
            [
                *keywords,
                *(_SD_CONVERTERS if "sd" in keywords else ()),
                *(["between"] if family in INTERVAL_SOLVERS else []),
            ]
        )
    )


def _format_usage(family: type[Distribution]) -> str:
    """Return the `fix` text of an error, which lists every call signature of `family`."""
    canonical_names, *alternatives = _get_signatures(family)
    calls = [
        ", ".join(canonical_names),
        *(", ".join(f"{keyword}=" for keyword in signature) for signature in alternatives),
    ]
    calls += ["between=[low, high]"] if family in INTERVAL_SOLVERS else []
    return "Write " + " or ".join(f"{family.name}({call})" for call in calls) + "."


def get_parameter_rank(name: str, position_or_keyword: int | str) -> int:
    """Return the rank of an argument of the family `name`, such as 1 for a vector, or 0 if it is not recognized."""
    return _get_rank(FAMILIES[name], position_or_keyword) if name in FAMILIES else 0


def _get_rank(family: type[Distribution], position_or_keyword: int | str) -> int:
    keyword = position_or_keyword
    if isinstance(keyword, int):
        keyword = dict(enumerate(get_canonical_names(family))).get(keyword, "")
    if keyword == "between":
        return 1
    domain = family.domains.get(keyword)
    return domain.rank if domain else _KEYWORD_RANKS.get(family, {}).get(keyword, 0)


def _bind_arguments(
    family: type[Distribution], positional: Sequence[Any], keywords: Mapping[str, Any]
) -> dict[str, Any]:
    """Return all arguments by keyword. Raise ModelError for a surplus, duplicate or unrecognized argument."""
    canonical_names = get_canonical_names(family)
    if len(positional) > len(canonical_names):
        limit_text = f"{len(canonical_names) or 'no'} argument{'' if len(canonical_names) == 1 else 's'}"
        raise ModelError(f"{family.name} takes {limit_text}, not {len(positional)}", fix=_format_usage(family))
    arguments = dict(zip(canonical_names, positional))
    for keyword, value in keywords.items():
        if keyword in arguments:
            raise ModelError(f"{keyword} of {family.name} is given twice", fix=_format_usage(family))
        if keyword not in _list_keywords(family):
            closest_keyword = find_closest_name(keyword, _list_keywords(family), MIN_KEYWORD_SIMILARITY)
            suggestion = f"Did you mean {closest_keyword}? " if closest_keyword else ""
            raise ModelError(f"{family.name} has no parameter {keyword}", fix=suggestion + _format_usage(family))
        arguments[keyword] = value
    return arguments


def _check_shapes(family: type[Distribution], arguments: Mapping[str, Any]) -> None:
    """Raise ModelError unless every argument is a node of the expected rank and the sizes are compatible."""
    requires_exact_rank = family in (Multinomial, LKJ)
    sizes: dict[str, int] = {}
    for keyword, node in arguments.items():
        rank = _get_rank(family, keyword)
        if not isinstance(node, Node):
            raise ModelError(
                f"{keyword} of {family.name} must be {_RANK_DESCRIPTIONS[rank]}", fix=_format_usage(family)
            )
        is_shared_scalar = family is MultivariateNormal and rank == 1 and not node.shape
        if (
            (rank or requires_exact_rank)
            and not is_shared_scalar
            and (len(node.shape) != rank or len(set(node.shape)) > 1)
        ):
            shape_text = f"has shape {list(node.shape)}" if node.shape else "is a scalar"
            raise ModelError(
                f"{keyword} of {family.name} must be {_RANK_DESCRIPTIONS[rank]}, but {shape_text}",
                fix=_format_usage(family),
            )
        if rank and node.shape:
            sizes[keyword] = node.shape[0]
    try:
        np.broadcast_shapes(*(node.shape for keyword, node in arguments.items() if keyword not in sizes))
        are_compatible = len(set(sizes.values())) < 2
    except ValueError:
        are_compatible = False
    if not are_compatible:
        shapes_text = ", ".join(
            f"{keyword} has {list(node.shape)}" for keyword, node in arguments.items() if node.shape
        )
        raise ModelError(
            f"the sizes of the parameters of {family.name} differ: {shapes_text}",
            fix="Give the parameters the same length.",
        )


def _convert_parameters(family: type[Distribution], arguments: dict[str, Node]) -> Sequence[Node]:
    """Return the canonical parameters in positional order, converting from the signature that `arguments` matches."""
    signatures, original_keywords = _get_signatures(family), list(arguments)
    for keyword, node in arguments.items():
        if (
            keyword in _POSITIVE_KEYWORDS
            and keyword not in get_canonical_names(family)
            and _get_rank(family, keyword) < 2
        ):
            value_text = "" if node.scalar_value is None else f", not {node.scalar_value:g}"
            _require_positive(node, f"{keyword} of {family.name} must be positive{value_text}")
    for keyword, to_sd in _SD_CONVERTERS.items():
        if keyword in arguments and "sd" not in arguments and _get_rank(family, keyword) < 2:
            arguments["sd"] = to_sd(arguments.pop(keyword))
    for signature, convert in signatures.items():
        if set(signature) == set(arguments):
            return convert(**arguments) if convert else [arguments[keyword] for keyword in signature]
    for signature in signatures:
        if set(arguments) < set(signature):
            missing_text = " and ".join(keyword for keyword in signature if keyword not in arguments)
            raise ModelError(f"{family.name} is missing its {missing_text}", fix=_format_usage(family))
    raise ModelError(
        f"{family.name} cannot take {', '.join(original_keywords[:-1])} and {original_keywords[-1]} together",
        fix=_format_usage(family),
    )


def _build_mixture(arguments: dict[str, Any]) -> Distribution:
    fix = "Write Mixture([w, 1 - w], [first, second])."
    for keyword in get_canonical_names(Mixture):
        if keyword not in arguments:
            raise ModelError(f"Mixture is missing its {keyword}", fix=fix)
    weights, components = arguments["weights"], arguments["components"]
    _check_shapes(Mixture, {"weights": weights})
    if isinstance(components, Node) and len(components.shape) == 1:
        components = list_elements(components)
    if not isinstance(components, list | tuple) or not all(
        isinstance(component, Node | Distribution) for component in components
    ):
        raise ModelError("components of Mixture must be a list of distributions or numbers", fix=fix)
    if len(components) != weights.size:
        raise ModelError(
            f"Mixture has {weights.size} weights for {len(components)} components", fix="Give one weight per component."
        )
    mixture = Mixture(weights, components)
    if len({component.event_shape for component in mixture.components}) > 1:
        raise ModelError("the components of Mixture must all have the same shape", fix=fix)
    if not mixture.is_proper:
        raise ModelError(
            "an improper distribution cannot be a component of Mixture", fix="Use a wide proper distribution."
        )
    if mixture.event_shape and (mixture.has_atoms or any(component.is_simplex for component in mixture.components)):
        raise ModelError(
            "a Mixture of vectors takes MultivariateNormal or Multinomial components",
            fix="Choose the parameters with a Categorical latent variable instead.",
        )
    return mixture


def _build_wrapper(family: type[Distribution], arguments: dict[str, Any]) -> Distribution:
    """Validate the arguments of `Truncated` or `Censored`, and build the distribution."""
    inner = arguments.pop("distribution", None)
    example = "Truncated(Normal(0, 1), lower=0)" if family is Truncated else "Censored(Exponential(rate), right=flag)"
    if not isinstance(inner, Distribution):
        raise ModelError(
            f"the first argument of {family.name} must be a distribution", fix=f"Write, for example, {example}."
        )
    if not arguments:
        raise ModelError(
            f"{family.name} needs {' or '.join(get_canonical_names(family)[1:])}",
            fix=f"Write, for example, {example}.",
        )
    _check_shapes(family, arguments)
    if isinstance(inner, Censored):
        raise ModelError(f"{family.name} cannot wrap Censored", fix="Put one Censored outermost.")
    if inner.event_shape:
        raise ModelError(f"{family.name} needs a univariate distribution, not {inner.name}", fix="Use require instead.")
    if (family is Censored and not inner.is_proper) or inner.log_interval_mass(
        make_placeholder("any value"), constant(math.inf)
    ) is None:
        raise ModelError(
            f"{family.name} needs a cdf, which {inner.name} lacks", fix="Use another family, or its own bounds."
        )
    return Truncated(inner, **arguments) if family is Truncated else Censored(inner, **arguments)


def build_distribution(name: str, positional: Sequence[Any], keywords: Mapping[str, Any]) -> Distribution:
    """Return the distribution for the call `name(*positional, **keywords)`.

    Arguments are nodes, except the inner distribution of Truncated and Censored and the component list of Mixture.
    Values are not checked against their domains here, because most are not yet known.
    """
    if name not in FAMILIES:
        raise ModelError(f"{name} is not a distribution", fix=suggest_name(name, FAMILIES))
    family = FAMILIES[name]
    arguments = _bind_arguments(family, positional, keywords)
    if family in _COMPOSITE_PARAMETERS:
        return _build_mixture(arguments) if family is Mixture else _build_wrapper(family, arguments)
    _check_shapes(family, arguments)
    if list(arguments) == ["between"]:
        return build_from_interval(family, arguments["between"])
    parameters = _convert_parameters(family, arguments)
    if family is LKJ and not ((size := parameters[0].scalar_value or 0) >= 2 and size % 1 == 0):
        raise ModelError("size of LKJ must be a constant integer, 2 or more", fix="Write, for example, LKJ(3, 2).")
    return family(*parameters)
