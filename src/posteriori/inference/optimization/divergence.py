"""The analysis of whether a posterior with improper priors has a finite integral. It runs before any engine.

By Tonelli's theorem, the integral diverges if it does over some coordinates at generic values of the others. So the
analysis fixes the variables with proper priors, and its dimension is that of the rest, however many effects the model
has. Effects are fixed once as they are declared, to detect divergence as a scale tends to infinity, and once in
non-centered form, to detect divergence as a scale tends to zero.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from posteriori.compiler.graph.analysis import prove_concavity
from posteriori.compiler.graph.array_ops import broadcast, reduce_sum
from posteriori.compiler.graph.elementwise import add_n
from posteriori.compiler.graph.node import Node, substitute, substitute_all, walk_graph
from posteriori.compiler.runtime.program import DataContext
from posteriori.errors import InferenceError
from posteriori.inference.elimination.sufficient_statistics import build_log_density_terms
from posteriori.inference.optimization.conditional_density import ConditionalDensity
from posteriori.inference.optimization.tail_profiles import (
    compute_conditional_sds,
    find_divergent_poles,
    find_divergent_profiles,
    find_divergent_rays,
    find_divergent_scales,
    find_recession_directions,
)
from posteriori.inference.target.row_deduplication import deduplicate_rows
from posteriori.inference.target.target import Target
from posteriori.inference.target.unconstrained import UnconstrainedProblem
from posteriori.modeling.binding.input_keys import InputKind, get_input_kind
from posteriori.modeling.problem.problem import ONE, Variable
from posteriori.options import Settings
from posteriori.utils.arrays import Array

# The range of the standardized values at which variables are fixed. It is near the center of the prior, and excludes 0.
GENERIC_SCORE_RANGE = (0.05, 0.25)
# The relative perturbation of a fixed coordinate per unit of standardized value: some tens of units in the last place.
RELATIVE_JITTER = 1e-13
# The tolerance of the conditional mode, in sds. It is tight, so that a plateau is not classified as a regular maximum.
MODE_TOLERANCE_SDS = 1e-2
# The most Newton iterations for the conditional mode; enough to cross 30 orders of magnitude from the start.
MAX_MODE_ITERATIONS = 100
# The most coordinates that are maximized jointly, at a cubic cost. With more, only the non-plate ones are.
MAX_FREE_DIMENSION = 300
# The most coordinates whose profiles are traced; those on a log scale come first, and then the least identified.
MAX_PROFILE_COUNT = 4
# A coordinate is not identified if its marginal sd exceeds its conditional sd by this factor, set by rounding error.
MAX_SD_RATIO = 1e11
# The largest dimension in which the effects are integrated out too. It covers the models with so few groups that a flat
# prior on their scale may give an improper posterior.
MAX_MARGINALIZED_DIMENSION = 24
# The span of an unbounded discrete variable over which the continuous ones are analyzed.
UNBOUNDED_DISCRETE_SPAN = 10


class _Parameterization(NamedTuple):
    """One form of the density, with the role of each continuous variable in the analysis."""

    unconstrained: UnconstrainedProblem
    is_flat: list[bool]  # the variable has an improper prior
    is_free: list[bool]  # the variable is integrated over
    is_standardized: list[bool]  # the coordinate is in units of the variable's prior
    concavity_conditions: list[Node] | None  # if all are non-negative, the density is concave in the free variables


def find_improper_errors(
    unconstrained: UnconstrainedProblem, data: DataContext, settings: Settings
) -> dict[int, InferenceError]:
    """Return an error for each batch element whose posterior has an infinite integral."""
    errors: dict[int, InferenceError] = {}
    if not unconstrained.coordinates:
        return errors
    batch_indices, discrete_values = _choose_discrete_values(unconstrained, data)
    for form in unconstrained.get_or_build("propriety", lambda: _build_parameterizations(unconstrained)):
        target = Target(form.unconstrained, data, settings, batch_indices, discrete_values)
        if not target.dimension or len(errors) == data.batch_size:
            break
        divergent_axes = _find_divergent_axes(deduplicate_rows(target) if data.batch_size == 1 else target, form)
        for index in np.flatnonzero(divergent_axes >= 0):
            variable = unconstrained.transformed[target.get_variable_index(divergent_axes[index])].variable
            errors.setdefault(int(batch_indices[index]), _make_improper_error(variable))
    return errors


def _make_improper_error(variable: Variable) -> InferenceError:
    name = variable.name
    fix = f"Give {name} a proper prior, or add data that bound it."
    if variable.distribution.is_proper:
        fix = f"Replace the flat priors by proper ones, or give {name} a prior that keeps it away from that boundary."
    return InferenceError(
        f"the posterior is improper: the integral diverges as {name} approaches the boundary of its support", fix=fix
    )


def _choose_discrete_values(unconstrained: UnconstrainedProblem, data: DataContext) -> tuple[Array, Array]:
    """Return the batch indices and the values of subproblems at the ends and the middle of the discrete ranges."""
    fractions = np.tile([0.0, 0.5, 1.0] if unconstrained.enumerated else [0.0], data.batch_size)
    batch_indices = np.repeat(np.arange(data.batch_size), len(fractions) // data.batch_size)
    values = np.zeros((len(unconstrained.enumerated), len(fractions)))
    for index, enumerated in enumerate(unconstrained.enumerated):
        bounds = enumerated.bounds_program(data, list(values[:index, None, None]), batch_indices)
        lower, upper = np.ceil(bounds[0][0, 0]), np.floor(bounds[1][0, 0])
        lower = np.where(np.isfinite(lower), lower, np.minimum(upper, 0) - UNBOUNDED_DISCRETE_SPAN)
        upper = np.where(np.isfinite(upper), upper, lower + UNBOUNDED_DISCRETE_SPAN)
        values[index] = np.rint(lower + fractions * (upper - lower))
    return batch_indices, values


def _build_parameterizations(unconstrained: UnconstrainedProblem) -> list[_Parameterization]:
    """Return the declared form of the density, and its non-centered form if some prior depends on a flat variable."""
    variables = [block.variable for block in unconstrained.transformed]
    parents = frozenset().union(*(variable.parents for variable in variables))
    is_flat = [not variable.distribution.is_proper for variable in variables]
    # The integral over the flat variables may grow with a parameter of the likelihood faster than its prior decays.
    is_free = [
        flat or (any(is_flat) and variable.is_scalar and variable.node not in parents and _has_heavy_tail(variable))
        for variable, flat in zip(variables, is_flat)
    ]
    free_coordinates = [node for node, free in zip(unconstrained.coordinates, is_free) if free]
    forms = [(unconstrained, [False] * len(variables))]
    noncentered_density, is_standardized = _build_noncentered_density(unconstrained)
    if any(is_standardized):
        forms.append((unconstrained.replace_density(noncentered_density), is_standardized))
    return [
        _Parameterization(form, is_flat, is_free, mask, prove_concavity(form.log_density, free_coordinates))
        for form, mask in forms
    ]


def _has_heavy_tail(variable: Variable) -> bool:
    variance = variable.distribution.variance()
    return variance is not None and variance.scalar_value == math.inf


def _build_noncentered_density(unconstrained: UnconstrainedProblem) -> tuple[Node, list[bool]]:
    """Write each variable whose prior scale depends on a flat variable as `location + scale * coordinate`.

    The prior of such a coordinate is a constant factor, so it is omitted. The location of a time series uses the
    previous coordinate instead of the previous value; the path still tends to a limit as the scale vanishes. Return the
    log density, and a mask of the variables that were rewritten.
    """
    flat_nodes = {
        block.variable.node for block in unconstrained.transformed if not block.variable.distribution.is_proper
    }
    terms, definitions = list(unconstrained.problem.terms), dict(unconstrained.definitions)
    is_standardized = []
    for variable, transform in unconstrained.transformed:
        node, distribution = variable.node, variable.distribution
        is_candidate = distribution.is_proper and not distribution.event_shape
        location_scale = distribution.get_location_scale() if is_candidate and variable.parents & flat_nodes else None
        prior_terms = []
        if location_scale and _is_standardizable(variable, *location_scale, flat_nodes):
            prior_terms = _find_prior_terms(variable, location_scale[1], terms)
        is_standardized.append(bool(prior_terms))
        if location_scale and prior_terms:
            for term in prior_terms:
                terms.remove(term)
            value = broadcast(location_scale[0] + location_scale[1] * transform.coordinate, node.plate, node.shape)
            definitions[node] = substitute(value, definitions)
        else:
            terms.append(reduce_sum(transform.log_jacobian))
    terms = substitute_all([*terms, *unconstrained.indicator_constraints], definitions)
    return add_n([term for term in terms if term.placeholders]), is_standardized


def _find_prior_terms(variable: Variable, scale: Node, terms: list[Node]) -> list[Node]:
    """Return the latent `terms` that form the prior of `variable`, or none if they cannot be identified.

    A term that was split or rewritten is identified by its inputs: the variable, its `scale`, and no other column.
    """

    def find_inputs(term: Node) -> frozenset[Node]:
        return term.placeholders.union(node for node in walk_graph([term]) if get_input_kind(node) is InputKind.COLUMN)

    prior_terms: list[Node] = []
    for expected in build_log_density_terms(variable.distribution, variable.node, ONE):
        if expected.placeholders:
            required, allowed = scale.placeholders | {variable.node}, find_inputs(expected)
            similar_terms = [term for term in terms if required <= find_inputs(term) <= allowed]
            matches = [expected] if expected in terms else similar_terms
            if not matches or not set(matches).isdisjoint(prior_terms):
                return []
            prior_terms += matches
    return prior_terms


def _is_standardizable(variable: Variable, location: Node, scale: Node, flat_nodes: set[Node]) -> bool:
    """Return True if flat variables set the scale of the prior of `variable`, and no separate shape parameter."""
    return (
        not scale.placeholders.isdisjoint(flat_nodes)
        and variable.parents & flat_nodes <= location.placeholders | scale.placeholders
        and {location.plate, scale.plate} <= {None, variable.node.plate}
    )


def _find_divergent_axes(target: Target, form: _Parameterization) -> Array:
    """Return, per subproblem, a coordinate along which the integral diverges, or -1."""
    analysis = _Analysis(target, form)
    if analysis.is_concave and target.dimension > 1:
        analysis.search_rays(analysis.density, analysis.has_ray & ~analysis.is_free)
    else:
        analysis.search_rays(analysis.density, analysis.has_ray)
    analysis.search_poles()
    if len(analysis.free_axes) and target.dimension > 1:
        analysis.search_from_mode()
        if target.dimension <= MAX_MARGINALIZED_DIMENSION and not any(form.is_standardized):
            analysis.search_scales_of_effects()
    return analysis.divergent_axes


class _Analysis:
    """The searches for a divergence in one form of a density. Each records its findings in `divergent_axes`."""

    def __init__(self, target: Target, form: _Parameterization) -> None:
        self.target = target
        self.divergent_axes = np.full(target.subproblem_count, -1)
        self.is_flat, self.is_free, is_standardized = (
            target.expand_to_coordinates(mask) for mask in (form.is_flat, form.is_free, form.is_standardized)
        )
        variables = [block.variable for block in target.unconstrained.transformed]
        self.is_scalar = target.expand_to_coordinates([variable.is_scalar for variable in variables])
        self.is_effect = ~self.is_flat & ~self.is_scalar
        if self.is_free.sum() > MAX_FREE_DIMENSION:
            self.is_free &= target.expand_to_coordinates([not variable.node.plate for variable in variables])
            self.is_free &= self.is_free.cumsum() <= MAX_FREE_DIMENSION
        self.free_axes = np.flatnonzero(self.is_free)
        # A scalar with a proper prior can diverge too, since the flat variables that were eliminated leave a factor.
        self.has_ray = self.is_flat | (self.is_scalar & ~is_standardized)
        conditions = form.concavity_conditions
        self.is_concave = conditions is not None and all(
            (value >= 0).all() for value in target.data.evaluate_all(conditions)
        )
        # Sines of integers are deterministic, and satisfy no special relation.
        self.scores = np.interp(np.sin(1.0 + np.arange(target.dimension)), [-1, 1], GENERIC_SCORE_RANGE)[:, None]
        subproblem_indices = np.arange(target.subproblem_count)
        origin = target.make_initial_points(self.scores, subproblem_indices)[:, 0]
        origin = self._add_jitter(np.where(is_standardized[:, None], self.scores, origin))
        free_axes = self.free_axes[:, None].repeat(target.subproblem_count, 1)
        self.density = ConditionalDensity(target, origin, free_axes, subproblem_indices)

    def _add_jitter(self, points: Array) -> Array:
        """Perturb `points`, in which rounding may have made a coordinate equal to another or to an observation."""
        return points * (1 + RELATIVE_JITTER * self.scores)

    def _find_pending_columns(self, density: ConditionalDensity) -> Array:
        return np.flatnonzero(self.divergent_axes[density.subproblem_indices] < 0)

    def _record(self, density: ConditionalDensity, axes: Array, is_divergent: Array) -> None:
        self.divergent_axes[density.subproblem_indices[is_divergent]] = axes[is_divergent]

    def _make_rays(self, density: ConditionalDensity, mask: Array) -> tuple[ConditionalDensity, Array]:
        """Return a column for each pending subproblem, coordinate in `mask` and direction, with the directions."""
        axes, columns, signs = np.meshgrid(
            np.flatnonzero(mask), self._find_pending_columns(density), [1.0, -1.0], indexing="ij"
        )
        return density.select_columns(columns.ravel())._replace(free_axes=axes.ravel()[None]), signs.ravel()

    def search_rays(self, density: ConditionalDensity, mask: Array) -> None:
        """Follow each coordinate in `mask` in both directions, with all the others fixed."""
        for is_logarithmic in (False, True):
            rays, signs = self._make_rays(density, mask & (self.target.is_logarithmic == is_logarithmic))
            if len(signs):
                axes = rays.free_axes[0]
                self._record(rays, axes, find_divergent_rays(rays, signs, is_logarithmic, self.is_flat[axes]))

    def search_poles(self) -> None:
        """Test each signed scalar at 0, where it may cancel the effect of an eliminated flat variable."""
        rays, signs = self._make_rays(self.density, self.has_ray & ~self.is_free & ~self.target.is_logarithmic)
        if len(signs):
            self._record(rays, rays.free_axes[0], find_divergent_poles(rays, signs))

    def search_from_mode(self) -> None:
        """Maximize over the free coordinates, and follow rays and profiles from there unless the density is concave
        and has a regular, non-singular maximum.
        """
        density = self.density.select_columns(self._find_pending_columns(self.density))
        if not len(density.subproblem_indices):
            return
        mode = density.find_mode(MODE_TOLERANCE_SDS, MAX_MODE_ITERATIONS)
        conditional_sds = compute_conditional_sds(mode.scale_factor)
        marginal_sds = np.linalg.norm(mode.scale_factor, axis=1)
        sd_ratios = marginal_sds / conditional_sds * self.is_flat[self.free_axes, None]
        is_singular = sd_ratios.max(0) > MAX_SD_RATIO
        # A concave log density with a strict maximum has exponential tails.
        may_diverge = ~(self.is_concave & mode.is_regular) | is_singular
        if self.is_concave:
            self.search_rays(density.select_columns(np.flatnonzero(may_diverge)), self.is_free)
        density = density._replace(origin=mode.position)
        # Near the mode the log density has less rounding error than at the origin. The mode itself is not generic.
        near_mode = density.make_points((self.scores[self.free_axes] * conditional_sds)[:, None])[:, 0]
        near_mode = self._add_jitter(near_mode)
        self.search_rays(density._replace(origin=near_mode).select_columns(np.flatnonzero(may_diverge)), self.has_ray)
        if not mode.is_regular.all():
            is_singular |= ~mode.is_regular & find_recession_directions(density, marginal_sds)
        is_pending = may_diverge & (self.divergent_axes[density.subproblem_indices] < 0)
        self._record(density, self.free_axes[sd_ratios.argmax(0)], is_pending & is_singular)
        pending = np.flatnonzero(is_pending & ~is_singular & np.isfinite(sd_ratios).all(0))
        is_flat = self.is_flat[self.free_axes]
        profile_count = min(MAX_PROFILE_COUNT, is_flat.sum())
        if len(pending) and profile_count and len(self.free_axes) > 1:
            priorities = sd_ratios + MAX_SD_RATIO * (is_flat & self.target.is_logarithmic[self.free_axes])[:, None]
            indices = np.sort(np.argsort(-priorities[:, pending], 0)[:profile_count], 0).ravel()
            columns = np.tile(pending, profile_count)
            profiles = density.select_columns(columns)
            is_divergent = find_divergent_profiles(profiles, mode.scale_factor[..., columns], indices, self.is_concave)
            self._record(profiles, self.free_axes[indices], is_divergent)

    def search_scales_of_effects(self) -> None:
        """Follow each positive flat scalar with the effects integrated out, since some may be unbounded by the data."""
        free_axes = np.flatnonzero(self.is_free | self.is_effect)
        is_scale = (self.is_flat & self.is_scalar & self.target.is_logarithmic)[free_axes]
        grids = np.meshgrid(np.flatnonzero(is_scale), self._find_pending_columns(self.density), indexing="ij")
        indices, columns = (grid.ravel() for grid in grids)
        if self.is_effect.any() and len(columns):
            profiles = self.density.select_columns(columns)
            profiles = profiles._replace(free_axes=free_axes[:, None].repeat(len(columns), 1))
            self._record(profiles, free_axes[indices], find_divergent_scales(profiles, indices))
