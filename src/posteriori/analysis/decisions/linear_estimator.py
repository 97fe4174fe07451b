"""Linear least mean squares estimation. The risk of a linear rule needs only means and covariances."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from posteriori.analysis.decisions.experiment import SamplingModel
from posteriori.compiler.graph.array_ops import gather, list_elements, reduce_sum
from posteriori.compiler.graph.elementwise import add_n, multiply_no_nan
from posteriori.compiler.graph.node import Node, make_data_leaf
from posteriori.compiler.graph.plates import Plate
from posteriori.errors import InferenceError
from posteriori.inference.queries.conditional_moments import derive_conditional_moments
from posteriori.inference.queries.scalar_marginal import ScalarMarginal
from posteriori.numerics.segments import zero_nonfinite
from posteriori.utils.arrays import Array

# Maximum number of inputs with separate coefficients; the cost of their covariance matrix is quadratic in it.
MAX_INPUT_COUNT = 400
# Tolerance of the prior moments, indexed by the number of dimensions that are integrated numerically.
TOLERANCE_BY_DIMENSION = (None, 1e-9, 1e-7, 1e-6)
# Tolerance of prior moments that are estimated by Monte Carlo; trades accuracy against run time.
SAMPLING_TOLERANCE = 0.005


class PriorMoments(NamedTuple):
    """The prior mean and variance of several scalars, with their largest numerical error."""

    mean: Array
    variance: Array
    error: float  # in sds


def concatenate_moments(moments: Sequence[PriorMoments]) -> PriorMoments:
    means, variances, errors = zip(*moments)
    return PriorMoments(np.concatenate(means), np.concatenate(variances), max(errors))


def count_numerical_dimensions(sampling_model: SamplingModel, node: Node) -> int:
    """Return the number of continuous dimensions that remain for the moments of `node` after closed-form averaging."""
    state = sampling_model.prior_state
    remaining_variables = state.get_or_build(
        ("moments", node), lambda: derive_conditional_moments(state, node)
    ).remaining_variables
    if any(variable.node.plate or variable.distribution.has_atoms for variable in remaining_variables):
        return len(TOLERANCE_BY_DIMENSION)
    return state.points.solution.target.dimension + sum(
        variable.node.size for variable in remaining_variables if not variable.distribution.is_discrete
    )


def compute_prior_moments(
    sampling_model: SamplingModel, node: Node, leaf_values: dict[Node, Array] | None = None
) -> PriorMoments:
    """Return the prior moments of `node`, for each batch element of the values that are bound to its leaves."""
    dimension = count_numerical_dimensions(sampling_model, node)
    leaf_values = leaf_values or {}
    batch_size = max([value.shape[-1] for value in leaf_values.values()], default=1)
    state = sampling_model.build_prior_state(
        batch_size, TOLERANCE_BY_DIMENSION[dimension] if dimension < len(TOLERANCE_BY_DIMENSION) else SAMPLING_TOLERANCE
    )
    for leaf, value in leaf_values.items():
        state.data.bind_value(leaf, value)
    mean, variance, error, _ = ScalarMarginal(state, node, f"the error in {sampling_model.experiment.target}").moments
    return PriorMoments(mean[0], variance[0], float(np.nan_to_num(error).max()))


def split_into_scalars(sampling_model: SamplingModel, node: Node) -> list[Node]:
    """Return a scalar node for each element of `node`, row by row."""
    if not node.plate:
        return list_elements(node)
    return [
        element
        for row in range(sampling_model.prior_translator.binding.data.plate_lengths[node.plate])
        for element in list_elements(gather(node, row))
    ]


# Maximum number of weights in one chunk of linear combinations; bounds memory.
MAX_WEIGHT_ELEMENTS = 4_000_000
# A covariance matrix whose ratio of smallest to largest eigenvalue is below this value is whitened and recomputed.
MIN_EIGENVALUE_RATIO = 1e-4
# Lower bound on the covariance eigenvalues, which keeps the whitening transform finite for collinear inputs.
MIN_EIGENVALUE = 1e-15
# The pseudoinverse of the covariance treats eigenvalues below this fraction of the largest as zero.
PSEUDOINVERSE_RTOL = 1e-9


class LinearCombinations:
    """Linear combinations of the target's elements and the inputs. Exchangeable rows form one input, their mean."""

    def __init__(self, sampling_model: SamplingModel) -> None:
        self.sampling_model = sampling_model
        self.row_count = sampling_model.experiment.row_count
        self.targets = split_into_scalars(sampling_model, sampling_model.prior_target)
        groups: list[Array] = []
        for name, node in zip(sampling_model.shapes, sampling_model.data_nodes):
            element_indices = np.arange(np.prod(sampling_model.shapes[name], dtype=int))
            groups.append(
                (element_indices % node.size if sampling_model.is_exchangeable else element_indices)
                + (groups[-1].max() + 1 if groups else 0)
            )
        self.input_indices = np.concatenate(groups)  # the input to which each element of the data belongs
        self.input_count = int(self.input_indices.max()) + 1

    def _build_combination(self, weights: Array, rows: Sequence[int] | None = None) -> tuple[Node, dict[Node, Array]]:
        """Return the node of a linear combination, and the values of its weight leaves for each row of `weights`.

        If `rows` is given, the mean of those rows replaces the mean of all rows.
        """
        sampling_model = self.sampling_model
        terms = []
        leaf_values: dict[Node, Array] = {}

        def add_term(node: Node, weight: Array, plate: Plate | None = None) -> None:
            leaf = make_data_leaf(("combination", len(leaf_values)), plate)
            leaf_values[leaf] = np.atleast_2d(weight.T)[:, None]
            terms.append(reduce_sum(multiply_no_nan(leaf, node)))

        for position, node in enumerate(self.targets):
            add_term(node, weights[:, position])
        column_index = len(self.targets)
        for name, node in zip(sampling_model.shapes, sampling_model.data_nodes):
            width = node.size if sampling_model.is_exchangeable else int(np.prod(sampling_model.shapes[name]))
            for offset, element in enumerate(list_elements(node)):
                if element.plate and not sampling_model.is_exchangeable:
                    add_term(
                        element, weights[:, column_index + offset : column_index + width : node.size], element.plate
                    )
                elif element.plate and rows:
                    add_term(
                        add_n([gather(element, row) for row in rows]), weights[:, column_index + offset] / len(rows)
                    )
                else:
                    add_term(element, weights[:, column_index + offset] / (self.row_count if element.plate else 1))
            column_index += width
        return add_n(terms), leaf_values

    def compute_moments(self, weights: Array) -> PriorMoments:
        """Return the moments of each combination in `weights`, of shape (count, target_size + input_count)."""
        chunk_size = max(MAX_WEIGHT_ELEMENTS // self.sampling_model.dataset_size, 1)
        if len(weights) > chunk_size:
            return concatenate_moments(
                [
                    self.compute_moments(weights[start : start + chunk_size])
                    for start in range(0, len(weights), chunk_size)
                ]
            )
        node, leaf_values = self._build_combination(weights)
        if not self.sampling_model.is_exchangeable or count_numerical_dimensions(self.sampling_model, node) < len(
            TOLERANCE_BY_DIMENSION
        ):
            return compute_prior_moments(self.sampling_model, node, leaf_values)
        # The variance of a mean of exchangeable rows is a + b / row_count, so row counts 1 and 2 determine a and b.
        one_row, two_rows = (
            compute_prior_moments(self.sampling_model, *self._build_combination(weights, rows))
            for rows in ([0], [0, 1])
        )
        variance = (2 - 2 / self.row_count) * two_rows.variance + (2 / self.row_count - 1) * one_row.variance
        error_amplification = np.nan_to_num(
            (2 * two_rows.variance + one_row.variance) / np.abs(variance), posinf=1.0
        ).max()
        return PriorMoments(one_row.mean, variance, max(one_row.error, two_rows.error) * max(error_amplification, 1.0))

    def compute_error_moments(self, slopes: Array, intercept: Array) -> PriorMoments:
        """Return the moments of the linear estimate minus the target, for each element of the target."""
        moments = self.compute_moments(np.hstack([-np.eye(len(self.targets)), slopes]))
        return moments._replace(mean=moments.mean + intercept)

    def expand_coefficients(self, slopes: Array) -> Array:
        """Convert the slopes of the inputs to one coefficient per element of the data."""
        return slopes[:, self.input_indices] / np.bincount(self.input_indices)[self.input_indices]

    def _compute_covariance(self, basis: Array) -> Array:
        """Return the covariance matrix of the combinations in `basis`, by the polarization identity.

        The combinations must have similar variances, or cancellation loses accuracy.
        """
        i, j = np.triu_indices(len(basis))
        sum_variances = np.zeros((len(basis), len(basis)))
        sum_variances[i, j] = sum_variances[j, i] = self.compute_moments(basis[i] + basis[j]).variance
        return (sum_variances - np.diag(sum_variances) / 4 - np.diag(sum_variances)[:, None] / 4) / 2

    def solve_least_squares(self) -> tuple[Array, Array]:
        """Solve the normal equations, and return the slopes (target_size, input_count) and the intercepts."""
        target_size = len(self.targets)
        experiment = self.sampling_model.experiment
        if self.input_count + target_size > MAX_INPUT_COUNT:
            raise InferenceError(
                f"a linear rule from {self.input_count:,} distinct inputs exceeds the limit of {MAX_INPUT_COUNT}",
                fix='Use fewer rows, or rule="lms".',
            )
        mean, variance, _ = self.compute_moments(np.eye(target_size + self.input_count))
        if not np.isfinite(variance).all():
            name = experiment.target if not np.isfinite(variance[:target_size]).all() else " or ".join(experiment.given)
            raise InferenceError(
                f"there is no linear rule: the variance of {name} is infinite or does not exist",
                fix='Use priors and noise with lighter tails, or rule="median".',
            )
        sd = np.sqrt(np.where(variance > 0, variance, np.inf))
        basis = np.diag(1 / sd)
        for is_last_pass in (False, True):
            covariance = self._compute_covariance(basis)
            eigenvalues, eigenvectors = np.linalg.eigh(covariance[target_size:, target_size:])
            if is_last_pass or eigenvalues[0] > MIN_EIGENVALUE_RATIO * eigenvalues[-1]:
                break
            # Whiten nearly collinear inputs, as under a vague prior, to avoid catastrophic cancellation.
            basis[target_size:] = (eigenvectors / np.sqrt(np.maximum(eigenvalues, MIN_EIGENVALUE))).T @ basis[
                target_size:
            ]
        inverse_eigenvalues = np.where(
            eigenvalues > PSEUDOINVERSE_RTOL * max(eigenvalues[-1], 1e-300), 1 / eigenvalues, 0.0
        )
        slopes = (
            covariance[:target_size, target_size:]
            @ (eigenvectors * inverse_eigenvalues)
            @ eigenvectors.T
            @ basis[target_size:, target_size:]
        )
        slopes *= zero_nonfinite(sd[:target_size, None])
        return slopes, mean[:target_size] - slopes @ mean[target_size:]
