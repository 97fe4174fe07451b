"""Local power-scaling sensitivity of the posterior to the prior (after Kallioinen et al., 2023).

The derivative of a posterior expectation with respect to the prior's exponent is its covariance with the log prior. It
is computed for a quantity's normal scores, whose moments exist for any distribution. Power scaling does not change a
uniform prior, so bounded priors are also checked for posterior mass at their bounds.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from posteriori.analysis.checking.draws import JointDraws, count_elements, limit_draw_count
from posteriori.analysis.checking.rows import require_reliable
from posteriori.compiler.graph.array_ops import reduce_sum
from posteriori.compiler.graph.node import Node, walk_graph
from posteriori.compiler.graph.plates import is_row_plate
from posteriori.distributions import DiscreteUniform, LogUniform, Truncated, Uniform
from posteriori.errors import InferenceError
from posteriori.inference.engines.sampling.qmc import uniform_to_normal
from posteriori.inference.posterior.posterior import Posterior
from posteriori.inference.queries.marginal import Marginal
from posteriori.inference.queries.posterior_state import PosteriorState
from posteriori.inference.queries.rewrites import is_standard_normal
from posteriori.modeling.problem.problem import Variable
from posteriori.utils.arrays import Array

# Posterior draws for the power-scaling derivatives; trades Monte Carlo error against run time.
DRAW_COUNT = 4000
# Threshold on `PriorInfluence.pull` (in posterior sds) and `PriorInfluence.share` above which a quantity is reported as
# sensitive; trades false negatives against false positives.
SENSITIVITY_THRESHOLD = 0.3
# A prior bound is reported if the posterior density there, times the posterior sd, exceeds this value.
BOUNDARY_DENSITY_THRESHOLD = 0.1
# Width, in posterior sds, of the histogram bin that estimates the posterior density at a prior bound.
BOUNDARY_WIDTH_SDS = 0.2
# A variable with more elements than this is analyzed only if it is requested by name.
MAX_DEFAULT_ELEMENTS = 500
BOUNDED_PRIOR_FAMILIES = (Uniform, LogUniform, DiscreteUniform, Truncated)


class PriorInfluence(NamedTuple):
    """The power-scaling sensitivity of one scalar: `pull` for its location and `share` for its scale.

    With a Normal prior and likelihood, `share` is the prior's fraction of the posterior precision, and `pull` is that
    fraction of the distance from the posterior mean to the prior mean, in posterior sds.
    """

    name: str
    element_index: tuple[Any, ...]  # a level's label or an index, for each axis
    pull: float
    share: float
    error: float  # 95% bound on the Monte Carlo error of `pull` and of `share`
    prior: str  # the variable whose prior has the largest influence

    @property
    def is_sensitive(self) -> bool:
        """Whether the posterior is sensitive to the prior."""
        return max(abs(self.pull), abs(self.share)) > max(SENSITIVITY_THRESHOLD, 2 * self.error)


@dataclass(frozen=True, repr=False, eq=False)
class PriorSensitivity:
    """The result of a prior sensitivity analysis."""

    influences: list[PriorInfluence]
    limits: dict[str, list[float]]  # prior bounds with appreciable posterior density, by variable
    untouched: list[str]  # variables on which no observation depends
    skipped: list[str]  # variables with more than MAX_DEFAULT_ELEMENTS elements

    def __getitem__(self, name: str) -> PriorInfluence:
        """Return the influence on `name`; for a vector, on its most sensitive element."""
        matches = [influence for influence in self.influences if influence.name == name]
        if not matches:
            raise InferenceError(f"{name!r} was not examined", fix=f"Request it with prior_sensitivity({name!r}).")
        return max(
            matches, key=lambda influence: (influence.is_sensitive, max(abs(influence.pull), abs(influence.share)))
        )

    @property
    def leaning(self) -> list[str]:
        """The names whose posterior is sensitive to a prior."""
        sensitive_names = (influence.name for influence in self.influences if influence.is_sensitive)
        return list(dict.fromkeys([*sensitive_names, *self.limits, *self.untouched]))


def _find_prior_variables(posterior: Posterior) -> list[Variable]:
    """Return the variables whose distributions are power-scaled.

    The distributions of group effects, centered or not, and of per-row noise count as part of the model instead.
    """
    translator = posterior.plan.translator
    nodes = [node for observation in posterior.plan.translator.observations for node in observation.nodes]
    products = [
        node.args for node in walk_graph(nodes) if node.op == "mul" and all(arg.placeholders for arg in node.args)
    ]
    product_latents = frozenset().union(*(arg.placeholders for args in products for arg in args))
    return [
        variable
        for variable in translator.variables
        if variable.distribution.is_proper
        and not is_row_plate(variable.node.plate)
        and (
            variable.is_scalar
            or not (variable.parents or (is_standard_normal(variable) and variable.node in product_latents))
        )
    ]


def find_informed_latents(posterior: Posterior) -> frozenset[Node]:
    """Return the latent variables that the observations depend on, directly or through other variables."""
    translator = posterior.plan.translator
    informed_latents = frozenset().union(
        *(node.placeholders for observation in translator.observations for node in observation.nodes)
    )
    for variable in reversed(translator.variables):
        informed_latents |= variable.parents if variable.node in informed_latents else frozenset()
    return informed_latents


def _compute_normal_scores(values: Array) -> Array:
    """Return the standardized normal scores of `values`, using midranks for ties."""
    _, inverse_indices, tie_counts = np.unique(values, return_inverse=True, return_counts=True)
    scores = uniform_to_normal((tie_counts.cumsum() - tie_counts / 2) / len(values))[inverse_indices]
    return (scores - scores.mean()) / scores.std() if len(tie_counts) > 1 else np.zeros(len(values))


def _compute_influences(
    marginal: Marginal, draws: JointDraws, log_priors: dict[str, Array], posterior_error: float
) -> list[PriorInfluence]:
    """Compute the sensitivity of each element of `marginal`. Each of `log_priors` has shape (draw_count,)."""
    values = np.moveaxis(draws.evaluate_node(marginal.node), -2, 0).reshape(-1, draws.draw_count)
    influences = []
    centered_log_priors = np.array(
        [log_prior - log_prior.mean() for log_prior in log_priors.values()] or [np.zeros(draws.draw_count)]
    )
    total_log_prior = centered_log_priors.sum(0)
    for element_index, element_draws in zip(np.ndindex(marginal.shape), values):
        scores = _compute_normal_scores(element_draws)
        # For a discrete variable, the squared score reflects location and not scale, so it is omitted.
        moments = np.stack([scores, (1 - scores * scores) * (not marginal.is_discrete)])
        derivatives = centered_log_priors @ moments.T / draws.draw_count
        error = float((moments * total_log_prior).std(1).max() * (2 / math.sqrt(draws.draw_count) + posterior_error))
        labeled_index = (marginal.labels[element_index[0]], *element_index[1:]) if marginal.labels else element_index
        dominant_prior = [*log_priors, ""][int(np.abs(derivatives).max(1).argmax())]
        mean_shift, precision_fraction = derivatives.sum(0).tolist()
        influences.append(
            PriorInfluence(marginal.text, labeled_index, mean_shift, precision_fraction, error, dominant_prior)
        )
    return influences


def _find_active_bounds(posterior: Posterior, variable: Variable, draws: JointDraws) -> list[float]:
    """Return the bounds of the prior of `variable` at which the posterior has appreciable density.

    Zero and the bounds of a parameter's domain are excluded, since they are not a choice of prior.
    """
    translator = posterior.plan.translator
    domain_bounds = {0.0}
    for distribution in filter(
        None,
        [observation.distribution for observation in translator.observations]
        + [latent.distribution for latent in translator.variables],
    ):
        for name, node in distribution.parameters.items():
            domain_bounds |= (
                {distribution.domains[name].low, distribution.domains[name].high}
                if variable.node in node.placeholders
                else set()
            )
    values = draws.evaluate_node(variable.node)
    active_bounds = []
    values = np.log(values) if isinstance(variable.distribution, LogUniform) else values
    bin_width = BOUNDARY_WIDTH_SDS * values.std(-1, keepdims=True)
    for bound_node in variable.distribution.support():
        bound = np.nan if bound_node.placeholders else posterior.state.data.evaluate(bound_node)[..., 0]
        if np.isfinite(bound).all() and not {*np.ravel(bound).tolist()} <= domain_bounds:
            transformed_bound = np.log(bound) if isinstance(variable.distribution, LogUniform) else bound
            boundary_mass = (np.abs(values - transformed_bound) <= bin_width).mean(-1, keepdims=True)
            if boundary_mass.max() > BOUNDARY_DENSITY_THRESHOLD * BOUNDARY_WIDTH_SDS:
                active_bounds.append(float(np.broadcast_to(bound, boundary_mass.shape).flat[boundary_mass.argmax()]))
    return active_bounds


def _draw_with_log_priors(
    state: PosteriorState, priors: Sequence[Variable], nodes: Sequence[Node]
) -> tuple[JointDraws, dict[str, Array]]:
    """Return joint draws for `nodes`, and the log density of each prior at those draws."""
    log_densities = [reduce_sum(variable.distribution.log_density(variable.node)) for variable in priors]
    draws = JointDraws(
        state, [*nodes, *log_densities, *(variable.node for variable in priors)], limit_draw_count(state, DRAW_COUNT)
    )
    log_priors = dict[str, Array]()
    for variable, log_density in zip(priors, log_densities):
        log_priors[variable.name] = log_priors.get(variable.name, 0.0) + draws.evaluate_node(log_density)[0]
        if not np.isfinite(log_priors[variable.name]).all():
            cause = (
                f"the posterior of {variable.name} reaches values at which its prior density overflows or underflows"
            )
            raise InferenceError(cause, fix="It is sensitive to that prior: choose one with less mass at its extremes.")
    return draws, log_priors


def compute_prior_sensitivity(posterior: Posterior, expressions: Sequence[str]) -> PriorSensitivity:
    """Compute the sensitivity of `expressions`, or of all latent variables that are not per-row if it is empty."""
    require_reliable(posterior)
    state = posterior.state
    values = posterior.plan.translator.values
    informed_latents = find_informed_latents(posterior)
    all_priors = _find_prior_variables(posterior)
    posterior_error = float(posterior.state.points.error_bound[0])
    names = [] if expressions else [name for name in posterior.unknowns if not is_row_plate(values[name].plate)]
    uninformed_names = [
        variable.name
        for variable in all_priors
        if variable.name in names and not (variable.node.placeholders | variable.parents) & informed_latents
    ]
    names = [name for name in names if not values[name].placeholders.isdisjoint(informed_latents)]
    skipped_names = [name for name in names if count_elements([values[name]], state.data) > MAX_DEFAULT_ELEMENTS]
    priors = [variable for variable in all_priors if variable.node in informed_latents]
    with np.errstate(all="ignore"):
        marginals = [posterior[name] for name in names if name not in skipped_names]
        draws, log_priors = _draw_with_log_priors(state, priors, [marginal.node for marginal in marginals])
        influences = [
            influence
            for marginal in marginals
            for influence in _compute_influences(marginal, draws, log_priors, posterior_error)
        ]
        limits = {
            variable.name: _find_active_bounds(posterior, variable, draws)
            for variable in priors
            if isinstance(variable.distribution, BOUNDED_PRIOR_FAMILIES)
        }
        for marginal in map(posterior.__getitem__, expressions):
            relevant_priors = [
                variable for variable in all_priors if variable.node in informed_latents | marginal.node.placeholders
            ]
            influences += _compute_influences(
                marginal, *_draw_with_log_priors(marginal.state, relevant_priors, [marginal.node]), posterior_error
            )
    return PriorSensitivity(
        influences, {name: bounds for name, bounds in limits.items() if bounds}, uninformed_names, skipped_names
    )
