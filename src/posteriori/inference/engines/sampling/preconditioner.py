"""Linear maps from whitened coordinates, in which the posterior is roughly standard normal.

A preconditioner is a block-arrow matrix: a few *shared* coordinates are dense, and the *local* ones form small groups
that are independent given those. Its memory and work are therefore linear in the number of groups.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from posteriori.compiler.graph.plates import Plate
from posteriori.inference.target.marginal_density import ContinuousDensity
from posteriori.inference.target.target import Target
from posteriori.numerics.segments import zero_nonfinite
from posteriori.utils.arrays import Array

# Up to this dimension the preconditioner is one dense matrix, which captures all correlations at a quadratic cost.
MAX_FULLY_DENSE_DIMENSION = 64
# The most shared coordinates in the dense block, whose cost is quadratic in its size.
MAX_SHARED_DIMENSION = 256
# The most coordinates in one group's local block, whose cost is quadratic in its size.
MAX_GROUP_DIMENSION = 16
# The step of the gradient differences that estimate the Hessian, in whitened units.
FINITE_DIFFERENCE_STEP = 1e-3


# Array elements per batch of gradient differences; bounds memory.
CHUNK_SIZE = 1 << 20
# The ridge added to the whitened covariances for numerical stability, when draws far outnumber the shared coordinates.
MIN_RIDGE = 1e-10
# Covariance shrinkage toward the identity: the ridge added with at most four draws per shared coordinate.
SMALL_SAMPLE_RIDGE = 0.1


@dataclass(frozen=True)
class Preconditioner:
    """A factor of the posterior covariance, which maps whitened offsets z to offsets x.

    `x[shared] = dense_block @ z[shared]`, and in each group `x[local] = coupling @ z[shared] + local_blocks @
    z[local]`.
    """

    shared_indices: Array  # (shared_count,)
    local_indices: Array  # (group_count, group_size)
    dense_block: Array  # (shared_count, shared_count)
    coupling: Array  # (group_count, group_size, shared_count)
    local_blocks: Array  # (group_count, group_size, group_size)

    @classmethod
    def from_dense(cls, scale_factor: Array) -> Preconditioner:
        dimension = len(scale_factor)
        return cls(
            np.arange(dimension),
            np.zeros((0, 1), np.intp),
            scale_factor,
            np.zeros((0, 1, dimension)),
            np.zeros((0, 1, 1)),
        )

    @classmethod
    def from_diagonal(cls, target: Target, scale: Array) -> Preconditioner:
        """Return a diagonal preconditioner with the block layout that suits `target`."""
        shared, local = _choose_layout(target)
        local_blocks = scale[local][..., None] * np.eye(local.shape[1])
        return cls(shared, local, np.diag(scale[shared]), np.zeros((*local.shape, len(shared))), local_blocks)

    @property
    def dimension(self) -> int:
        return self.shared_indices.size + self.local_indices.size

    @cached_property
    def log_determinant(self) -> float:
        return float(np.linalg.slogdet(self.dense_block)[1] + np.linalg.slogdet(self.local_blocks)[1].sum())

    @cached_property
    def marginal_sds(self) -> Array:
        """The sd of each coordinate."""
        local = np.square(self.coupling).sum(-1) + np.square(self.local_blocks).sum(-1)
        return np.sqrt(self._assemble(np.square(self.dense_block).sum(1), local))

    @cached_property
    def inverse(self) -> Preconditioner:
        # Equilibrate the rows, whose scales may differ by many orders of magnitude.
        row_scales = np.abs(self.dense_block).max(1, keepdims=True, initial=0.0)
        dense_block = np.linalg.inv(self.dense_block / row_scales) / row_scales.T
        local_blocks = np.linalg.inv(self.local_blocks)
        return replace(
            self,
            dense_block=dense_block,
            coupling=-local_blocks @ self.coupling @ dense_block,
            local_blocks=local_blocks,
        )

    def _assemble(self, shared: Array, local: Array) -> Array:
        """Scatter the shared and local values into one array whose first axis is the dimension."""
        assembled = np.empty((self.dimension, *shared.shape[1:]))
        assembled[self.shared_indices], assembled[self.local_indices] = shared, local
        return assembled

    def __call__(self, whitened: Array) -> Array:
        """Map whitened offsets with shape (dimension, point_count) to offsets in the coordinates."""
        if not self.local_indices.size:
            return self.dense_block @ whitened
        shared = whitened[self.shared_indices]
        local = np.einsum("gij,gjn->gin", self.local_blocks, whitened[self.local_indices]) + np.tensordot(
            self.coupling, shared, 1
        )
        return self._assemble(self.dense_block @ shared, local)

    def pull_back_gradient(self, gradient: Array) -> Array:
        """Map gradients with shape (dimension, point_count) to whitened coordinates, by the transposed matrix."""
        local = gradient[self.local_indices]
        shared = self.dense_block.T @ gradient[self.shared_indices] + np.tensordot(
            self.coupling, local, ((0, 1), (0, 1))
        )
        return self._assemble(shared, np.einsum("gji,gjn->gin", self.local_blocks, local))

    def _compose(self, dense_block: Array, coupling: Array, local_blocks: Array) -> Preconditioner:
        """Return the product of this matrix and another with the same layout."""
        coupling = self.coupling @ dense_block + self.local_blocks @ coupling
        return Preconditioner(
            self.shared_indices,
            self.local_indices,
            self.dense_block @ dense_block,
            coupling,
            self.local_blocks @ local_blocks,
        )

    def triangularize(self, leading_indices: Array) -> Preconditioner:
        """Return a factor of the same covariance whose dense block is triangular, with `leading_indices` first."""
        leading_rows = np.searchsorted(self.shared_indices, leading_indices)
        order = np.append(leading_rows, np.delete(np.arange(len(self.shared_indices)), leading_rows))
        rotation = np.empty(self.dense_block.shape)
        rotation[:, order] = np.linalg.qr(self.dense_block[order].T).Q
        return replace(self, dense_block=self.dense_block @ rotation, coupling=self.coupling @ rotation)

    def adapt_to_curvature(self, density: ContinuousDensity, points: Array, rng: np.random.Generator) -> Preconditioner:
        """Return the preconditioner that whitens the mean negative Hessian at `points` (dimension, point_count).

        It takes one gradient difference per shared coordinate and per element of a group. All groups are perturbed
        together with random signs, so that the terms between groups average out.
        """
        (group_count, group_size), point_count = self.local_indices.shape, points.shape[1]
        base_gradient = density.value_and_gradient(points)[1][:, None]

        def multiply_hessian(whitened: Array) -> Array:
            perturbed = points[:, None] + FINITE_DIFFERENCE_STEP * self(whitened.reshape(len(whitened), -1)).reshape(
                whitened.shape
            )
            change = zero_nonfinite(base_gradient - density.value_and_gradient(perturbed)[1]) / FINITE_DIFFERENCE_STEP
            return self.pull_back_gradient(change.reshape(len(whitened), -1)).reshape(change.shape)

        shared_columns = np.empty((self.dimension, len(self.shared_indices)))
        chunk_size = max((CHUNK_SIZE) // points.size, 1)
        for start in range(0, len(self.shared_indices), chunk_size):
            whitened = np.arange(self.dimension)[:, None] == self.shared_indices[start : start + chunk_size]
            shared_columns[:, start : start + chunk_size] = multiply_hessian(whitened[..., None].astype(float)).mean(-1)
        local_hessians = np.empty((group_count, group_size, group_size))
        signs = rng.choice([-1.0, 1.0], (group_count, 1, point_count))
        for element_index in range(group_size if group_count else 0):
            whitened = np.zeros((self.dimension, 1, point_count))
            whitened[self.local_indices[:, element_index]] = signs
            local_hessians[..., element_index] = (multiply_hessian(whitened)[self.local_indices, 0] * signs).mean(-1)
        local_blocks = _compute_matrix_power(local_hessians, -0.5)
        cross_terms = local_blocks @ shared_columns[self.local_indices]
        dense_block = _compute_matrix_power(
            shared_columns[self.shared_indices] - np.tensordot(cross_terms, cross_terms, ((0, 1), (0, 1))), -0.5
        )
        return self._compose(dense_block, -local_blocks @ cross_terms @ dense_block, local_blocks)

    def adapt_to_draws(self, offsets: Array, gradients: Array) -> Preconditioner:
        """Return the preconditioner under which centered draws and gradients have equal covariances.

        This is the Fisher adaptation of Seyboldt, Carlson and Carpenter, which is exact for a Gaussian however few the
        draws. Both arguments have shape (dimension, draw_count).
        """
        whitened, whitened_gradients = self.inverse(offsets), self.pull_back_gradient(gradients)
        scale = estimate_diagonal_scale(whitened, whitened_gradients, np.ones(len(whitened)))
        whitened = whitened[self.shared_indices] / scale[self.shared_indices, None]
        whitened_gradients = whitened_gradients[self.shared_indices] * scale[self.shared_indices, None]
        ridge = (
            whitened.shape[1]
            * (MIN_RIDGE if whitened.shape[1] > 4 * len(whitened) else SMALL_SAMPLE_RIDGE)
            * np.eye(len(whitened))
        )
        draw_scatter = whitened @ whitened.T + ridge
        gradient_scatter = whitened_gradients @ whitened_gradients.T + ridge
        # The optimal covariance is the geometric mean of the draw covariance and the inverse gradient covariance.
        root = _compute_matrix_power(gradient_scatter, 0.5, 0.0)
        inverse_root = _compute_matrix_power(gradient_scatter, -0.5, 0.0)
        dense_block = scale[self.shared_indices, None] * _compute_matrix_power(
            inverse_root @ _compute_matrix_power(root @ draw_scatter @ root, 0.5, 0.0) @ inverse_root, 0.5, 0.0
        )
        local_blocks = scale[self.local_indices][..., None] * np.eye(self.local_indices.shape[1])
        return self._compose(dense_block, np.zeros_like(self.coupling), local_blocks)


def estimate_diagonal_scale(offsets: Array, gradients: Array, fallback: Array) -> Array:
    """Return the scale that equalizes the variances of offsets and gradients along axis 1, or else `fallback`."""
    scale = (np.square(offsets).sum(1) / np.square(gradients).sum(1)) ** 0.25
    return np.where((scale > 0) & (scale < np.inf), scale, fallback)


# The lower bound on eigenvalues in whitened units; it limits the growth of a scale to a factor of 100 per adaptation.
MIN_EIGENVALUE = 1e-4


def _compute_matrix_power(matrices: Array, exponent: float, min_eigenvalue: float = MIN_EIGENVALUE) -> Array:
    """Return a power of the symmetric part of each matrix, with its eigenvalues made positive."""
    eigenvalues, eigenvectors = np.linalg.eigh(zero_nonfinite(matrices + matrices.swapaxes(-1, -2)) / 2)
    eigenvalues = np.abs(eigenvalues)
    eigenvalues = np.maximum(eigenvalues, min_eigenvalue + 1e-15 * eigenvalues.max(-1, keepdims=True, initial=1e-100))
    return eigenvectors * eigenvalues[..., None, :] ** exponent @ eigenvectors.swapaxes(-1, -2)


def _choose_layout(target: Target) -> tuple[Array, Array]:
    """Return the shared and the local coordinate indices.

    The groups are the levels of the plate with the most coordinates, or else single elements of long vectors.
    """
    all_indices = np.arange(target.dimension)
    plates: dict[Plate, list[Array]] = {}
    for node, coordinate_slice, shape in zip(target.unconstrained.coordinates, target.slices, target.shapes):
        if node.plate:
            plates.setdefault(node.plate, []).append(all_indices[coordinate_slice].reshape(-1, shape[-1]))
    local = np.zeros((0, 1), np.intp)
    if plates and target.dimension > MAX_FULLY_DENSE_DIMENSION:
        local = max((np.vstack(index_arrays).T for index_arrays in plates.values()), key=np.size)
    if local.shape[1] > MAX_GROUP_DIMENSION:
        local = np.zeros((0, 1), np.intp)
    if target.dimension - local.size > MAX_SHARED_DIMENSION:
        variable_blocks = sorted((all_indices[coordinate_slice] for coordinate_slice in target.slices), key=len)
        shared_block_count = int(
            (np.cumsum([len(block) for block in variable_blocks]) <= MAX_FULLY_DENSE_DIMENSION).sum()
        )
        local = np.concatenate(variable_blocks[shared_block_count:])[:, None]
    return np.delete(all_indices, local.ravel()), np.ascontiguousarray(local)
