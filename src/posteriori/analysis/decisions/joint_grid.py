"""A fast path for the Bayes risk of the posterior mean: one trapezoid grid over a scalar latent and a scalar datum."""

from __future__ import annotations

import numpy as np

from posteriori.analysis.decisions.experiment import SamplingModel
from posteriori.compiler.runtime.program import Program
from posteriori.inference.engines.quadrature import trapezoid
from posteriori.inference.queries.rewrites import find_required_variables
from posteriori.inference.queries.weighted_points import get_or_build
from posteriori.inference.target.target import Target
from posteriori.inference.target.unconstrained import UnconstrainedProblem
from posteriori.modeling.problem.problem import Problem
from posteriori.options import Settings

# Half-width of the trapezoid grid, before the sinh substitution, which maps it to an unconstrained value of about 40.
GRID_HALF_WIDTH = 10.0
# Step sizes of the trapezoid grid, before the sinh substitution; the first that reaches GRID_RTOL is used.
GRID_STEP_SIZES = (0.25, 0.125)
# Relative tolerance of the trapezoid rule; with a larger error, the caller falls back to adaptive quadrature.
GRID_RTOL = 1e-7
BOUNDARY_ERROR_FACTOR = 100  # multiplies the loss on the grid's boundary, to bound the omitted tails
# The trapezoid grid is rejected if its total probability differs from 1 by more than this value.
MAX_MISSING_MASS = 1e-11


def integrate_posterior_variance(sampling_model: SamplingModel) -> tuple[float, float] | None:
    """Return the expected posterior variance of the target and its error, or None if this method does not apply.

    The grid must contain all the mass, and agree with the grid of twice the step size.
    """
    datum = sampling_model.data_nodes[0]
    latent = sampling_model.prior_target
    translator = sampling_model.prior_translator
    variables = find_required_variables([datum, latent], translator.variables)
    is_continuous_scalar = all(
        variable.is_scalar and not variable.distribution.is_discrete and not variable.distribution.has_atoms
        for variable in variables
    )
    if (
        sampling_model.dataset_size > 1
        or len(variables) != 2
        or not is_continuous_scalar
        or datum.op != "placeholder"
        or sampling_model.target_shape
    ):
        return None
    if translator.observations or translator.parsed_model.requirements:
        return None
    state = sampling_model.prior_state

    def build_program() -> tuple[UnconstrainedProblem, Program]:
        unconstrained = UnconstrainedProblem(Problem((), (), ()).extend(variables), outermost=datum)
        return unconstrained, Program(
            [unconstrained.log_density + unconstrained.constant_term, *unconstrained.to_coordinates([latent])],
            unconstrained.inputs,
        )

    unconstrained, program = get_or_build(state.unconstrained, ("joint", datum, latent), build_program)
    target = Target(unconstrained, state.data, Settings())
    subproblem_index = np.zeros(1, np.intp)
    for step in GRID_STEP_SIZES:
        half_count = round(GRID_HALF_WIDTH / step)
        nodes = trapezoid.build_grid_nodes(trapezoid.TrapezoidRule(step, (-half_count,) * 2, (half_count,) * 2))
        shape = (2 * half_count + 1,) * 2
        log_density, value = (
            output[0] for output in target.run_program(program, nodes.abscissae[..., None], subproblem_index)
        )
        weight = np.nan_to_num(np.exp(log_density + nodes.log_weights)).reshape(shape)
        value = np.where(weight > 0, np.broadcast_to(value, nodes.log_weights.shape).reshape(shape), 0.0)
        risks = []
        for grid_weights, grid_values in ((4 * weight[::2, ::2], value[::2, ::2]), (weight, value)):
            mean = (grid_weights * grid_values).sum(1) / np.maximum(grid_weights.sum(1), 1e-300)
            losses = grid_weights * np.square(grid_values - mean[:, None])
            risks.append(losses.sum())
        boundary_loss = losses[[0, -1]].sum() + losses[:, [0, -1]].sum()
        error = (
            abs(risks[1] - risks[0])
            + BOUNDARY_ERROR_FACTOR * boundary_loss
            + risks[1] * (4 * abs(weight.sum() - 1) + 1e-14)
        )
        if error <= GRID_RTOL * risks[1] and abs(weight.sum() - 1) < MAX_MISSING_MASS:
            return float(risks[1]), float(error)
    return None
