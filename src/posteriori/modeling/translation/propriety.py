"""Symbolic detection of an improper posterior whose ridge is too narrow and curved for the engines to detect.

As the mean of a truncated Normal moves beyond its bound in proportion to its variance, the distribution tends to an
exponential one and the likelihood to a constant. Under a flat prior on the mean, the mass of that ridge is
proportional to the prior mean of the variance, which may be infinite.
"""

from __future__ import annotations

import math

from posteriori.compiler.graph.analysis import extract_affine_form
from posteriori.compiler.graph.node import Node
from posteriori.distributions import LogNormal, Normal, Truncated
from posteriori.distributions.truncation import is_infinite_bound
from posteriori.errors import InferenceError
from posteriori.modeling.problem.problem import Variable
from posteriori.modeling.translation.translator import Translator


def check_truncation_propriety(translator: Translator, constrained_latents: frozenset[Node]) -> None:
    """Raise InferenceError if a truncated Normal or LogNormal observation makes the posterior improper.

    Variables that appear in another observation, or in `constrained_latents`, are assumed to stay bounded.
    """
    for observation in translator.observations:
        distribution = observation.distribution
        if not isinstance(distribution, Truncated) or not isinstance(distribution.inner, Normal | LogNormal):
            continue
        other_nodes = [node for other in translator.observations if other is not observation for node in other.nodes]
        bounded_latents = constrained_latents.union(*(node.placeholders for node in other_nodes))
        free_variables = [variable for variable in translator.variables if variable.node not in bounded_latents]
        mean, sd = distribution.inner.parameter_nodes
        location_names = [
            variable.name for variable in free_variables if _can_shift_mean_past_bound(variable, mean, distribution)
        ]
        scale_names = [
            variable.name
            for variable in free_variables
            if variable.node in sd.placeholders - mean.placeholders and _has_infinite_prior_variance(variable)
        ]
        if location_names and scale_names and sd.bounds[1] == math.inf:
            raise InferenceError(
                f"the posterior is improper: as {location_names[0]} moves beyond the bound of {observation.name} and "
                f"{scale_names[0]} grows with it, the likelihood does not decay",
                fix=f"Give {location_names[0]} a proper prior, or {scale_names[0]} one with a light tail, "
                "such as HalfNormal.",
            )


def _can_shift_mean_past_bound(variable: Variable, mean: Node, distribution: Truncated) -> bool:
    """Return True if `variable` has a flat prior and can move every row's `mean` past a truncation bound.

    A vector variable is assumed to contain an intercept.
    """
    if variable.distribution.is_proper or variable.node not in mean.placeholders:
        return False
    coefficient: float | None = 1.0
    if variable.is_scalar:
        affine_form = None if mean.shape else extract_affine_form(mean, [variable.node])
        coefficient = affine_form.coefficients[0].scalar_value if affine_form else None
    if not coefficient:
        return False
    min_shift, max_shift = sorted(coefficient * bound for bound in variable.node.bounds)
    is_lower_redundant = isinstance(distribution.inner, LogNormal) and distribution.lower.bounds[1] <= 0
    has_lower_bound = not is_infinite_bound(distribution.lower) and not is_lower_redundant
    has_upper_bound = not is_infinite_bound(distribution.upper)
    return (min_shift == -math.inf and has_lower_bound) or (max_shift == math.inf and has_upper_bound)


def _has_infinite_prior_variance(variable: Variable) -> bool:
    variance = variable.distribution.variance()
    return not variable.distribution.is_proper or (variance is not None and variance.scalar_value == math.inf)
