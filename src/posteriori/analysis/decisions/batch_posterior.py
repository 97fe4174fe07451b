"""Posteriors for a batch of hypothetical data sets, computed in one vectorized fit."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from posteriori.analysis.decisions.experiment import SamplingModel
from posteriori.compiler.graph.node import Node
from posteriori.errors import DataError, ImpossibleDataError
from posteriori.inference.engines.registry import QUADRATURE
from posteriori.inference.posterior.fitting import run_plan
from posteriori.inference.queries.marginal import Marginal
from posteriori.inference.queries.posterior_state import PosteriorState
from posteriori.modeling.problem.conditions import is_indicator
from posteriori.options import Settings
from posteriori.utils.arrays import Array

# Tolerance for posteriors that need one-dimensional quadrature, which is cheap enough for high accuracy.
ONE_DIMENSIONAL_TOLERANCE = 1e-7


class BatchPosterior:
    """One posterior per data set. Results have the data sets on their first axis, and NaN where a fit failed."""

    def __init__(self, sampling_model: SamplingModel, datasets: Array) -> None:
        self.sampling_model = sampling_model
        self.datasets = datasets
        dimension = sampling_model.dimension
        tolerance = ONE_DIMENSIONAL_TOLERANCE if dimension == 1 else None
        method = QUADRATURE.name if dimension <= QUADRATURE.max_dimension else None
        self._partitions, self.failures = run_plan(
            sampling_model.plan,
            sampling_model.make_planned_binding(datasets),
            Settings(tolerance, sampling_model.experiment.seed, method),
        )
        self.errors = np.zeros(len(datasets))  # the largest error of the queries so far, in posterior sds
        self._marginals: dict[tuple[int, Node], Marginal] = {}
        for batch_indices, state in self._partitions:
            failed_indices = (
                np.flatnonzero(np.isin(batch_indices, list(self.failures))).tolist() if self.failures else []
            )
            state.failures = {index: self.failures[int(batch_indices[index])] for index in failed_indices}

    def collect_values(self, query: Callable[[PosteriorState], Array], shape: Sequence[int] = ()) -> Array:
        """Apply `query` to the posterior state of each partition, and return shape (dataset_count, *shape)."""
        values = np.full((len(self.datasets), *shape), np.nan)
        for batch_indices, state in self._partitions:
            if state.valid_mask.any():
                values[batch_indices] = np.reshape(query(state), (len(batch_indices), *shape))
                self.failures |= {int(batch_indices[i]): error for i, error in (state.failures or {}).items()}
                self.errors[batch_indices] = np.fmax(self.errors[batch_indices], state.points.error_bound)
        values[list(self.failures)] = np.nan
        return values

    def query_marginal(
        self, query: Callable[[Marginal], Array], width: int | None = None, node: Node | None = None
    ) -> Array:
        """Apply `query` to the marginal of `node`, by default the target.

        The result has shape (dataset_count, width), where `width` defaults to the size of the target.
        """

        def query_state(state: PosteriorState) -> Array:
            key = id(state), node or self.sampling_model.posterior_target
            if key not in self._marginals:
                self._marginals[key] = Marginal(state, key[1], self.sampling_model.experiment.target, None, None)
            return query(self._marginals[key])

        return self.collect_values(query_state, [width or math.prod(self.sampling_model.target_shape)])

    def compute_probabilities(self, codes: Array) -> Array:
        """Return the probability that the target equals each of `codes`, with shape (dataset_count, len(codes)).

        Each is computed directly, not as a complement, so that small probabilities keep their relative accuracy.
        """
        target = self.sampling_model.posterior_target
        if not is_indicator(target):
            return self.query_marginal(lambda marginal: marginal.pmf(codes[:, None]).T, len(codes))
        return np.hstack(
            [self.query_marginal(Marginal.probability, 1, target if code else 1 - target) for code in codes]
        )

    @cached_property
    def mean(self) -> Array:
        """The posterior mean of the target, with shape (dataset_count, target_size)."""
        return self.query_marginal(
            Marginal.probability if is_indicator(self.sampling_model.posterior_target) else Marginal.mean
        )

    @cached_property
    def moments(self) -> tuple[Array, Array]:
        """The posterior mean and variance of the target, each with shape (dataset_count, target_size)."""
        if is_indicator(self.sampling_model.posterior_target):
            return self.mean, self.mean * self.query_marginal(
                Marginal.probability, node=1 - self.sampling_model.posterior_target
            )
        mean = self.mean
        variance = self.query_marginal(Marginal.var)
        self.errors = np.fmax(self.errors, np.fmax.reduce(self.query_marginal(lambda marginal: marginal.error), 1))
        return mean, variance

    @property
    def log_evidence(self) -> Array:
        """The log marginal likelihood of each data set: -inf if it is impossible, and NaN if the fit failed."""
        log_evidence = self.collect_values(lambda state: state.points.solution.compute_log_evidence()[0])
        log_evidence[
            [index for index, error in self.failures.items() if isinstance(error, DataError | ImpossibleDataError)]
        ] = -np.inf
        return log_evidence - self.sampling_model.prior_log_mass
