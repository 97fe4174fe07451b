"""The engine interface, and the weighted points, error estimates and failures that an engine returns."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from posteriori.compiler.runtime.program import select_batch
from posteriori.errors import EngineFailure
from posteriori.inference.target.target import Target
from posteriori.utils.arrays import Array

# The default tolerance of the samplers, in posterior sds. It corresponds to an effective sample size of about 1,500 at
# 95% confidence.
DEFAULT_SAMPLING_TOLERANCE = 0.05


@dataclass
class PointBlock:
    """A rectangular block of weighted points, in which each column belongs to one subproblem.

    Quadrature sets `embedded_rule_ratio`, the factor that turns the weights into those of a coarser rule. A sampler
    does not: its columns are independent replicates (randomizations or chains), whose variance gives the error. Points
    with neither coordinates nor replicates are exact.
    """

    segment_ids: Array  # the subproblem index of each column
    weights: Array  # (point_count, column_count); those of one subproblem sum to 1 over all its blocks
    # Takes column indices and computes their points on demand, with shape (dimension, point_count, column_count).
    get_coordinates: Callable[[Array | slice], Array]
    embedded_rule_ratio: Array | None = None
    # (discrete_count, point_count, column_count), if the values were sampled and not fixed by the subproblem.
    discrete_values: Array | None = None
    # Optional, in one dimension, with shape (2, 3, column_count): for this rule and the coarser one, the mass, the
    # mean, and the mean squared deviation from this rule's mean.
    moments: Array | None = None

    def select_columns(self, column_indices: Array) -> PointBlock:
        """Return a block of the given columns, which may repeat."""
        embedded_rule_ratio = (
            None if self.embedded_rule_ratio is None else select_batch(self.embedded_rule_ratio, column_indices)
        )
        discrete_values = None if self.discrete_values is None else self.discrete_values[..., column_indices]
        get_coordinates = self.get_coordinates
        return PointBlock(
            self.segment_ids[column_indices],
            self.weights[:, column_indices],
            lambda selection: get_coordinates(column_indices[selection]),
            embedded_rule_ratio,
            discrete_values,
        )


def make_coordinate_getter(points: Array) -> Callable[[Array | slice], Array]:
    """Return a `PointBlock.get_coordinates` function for points that are already in memory."""
    return lambda column_indices: points[..., column_indices]


@dataclass
class EngineResult:
    """An engine's output by subproblem. A subproblem in `failures` may still have the points of a partial result."""

    log_mass: Array  # the log integral of the target density; NaN if only `estimate_evidence` computes it
    error: Array  # the estimated error of the means and sds of the coordinates, in posterior sds
    error_bound: Array  # the reported bound on that error: the tolerance, or the rounding error if that is larger
    point_blocks: list[PointBlock]
    failures: dict[int, EngineFailure] = field(default_factory=dict)
    # For a sampler: computes the log mass and its error on demand.
    estimate_evidence: Callable[[], tuple[float, float]] | None = None
    notes: list[str] = field(default_factory=list)

    @classmethod
    def from_failure(cls, subproblem_count: int, failure: EngineFailure) -> EngineResult:
        """Return a result without points, in which every subproblem has this failure."""
        missing = np.full(subproblem_count, np.nan)
        return cls(missing, missing.copy(), missing.copy(), [], dict.fromkeys(range(subproblem_count), failure))


def make_timeout_failure() -> EngineFailure:
    return EngineFailure(
        "the time limit passed", "Allow more time with time_limit=, or a larger tolerance.", is_final=True
    )


class Engine(NamedTuple):
    """A numerical method that turns a target density into weighted points with an error estimate.

    Attributes
    ----------
    name
        The value of the option `method` that selects it, and of `posterior.method` for its results.
    description
        A phrase for `explain`, such as "integrated by adaptive quadrature".
    solve
        Takes the target and the tolerance in posterior sds. An expected failure is part of the result; a bug raises.
    priority
        Engines are tried in increasing priority. With None, the engine runs only when `method` names it.
    is_stochastic
        A stochastic engine receives one batch element at a time and returns a single result for it, whose columns are
        at least 16 independent replicates. A deterministic engine receives the whole batch, and returns a result for
        each subproblem with the weights of an embedded coarser rule. Queries estimate their errors accordingly.
    requires_gradient
        Whether the engine needs `target.gradient`.
    max_dimension
        The largest number of continuous coordinates that the engine accepts.
    get_default_tolerance
        Returns the tolerance for a dimension, when the user gives none.
    has_cheap_evidence
        Whether the log evidence is a by-product of the fit, so that a summary can show it at no cost.
    max_threaded_blas_dimension
        Above this dimension a stochastic engine runs with single-threaded BLAS, which would compete with its threads.
    refinement_engine
        The engine that repeats the fit at a tighter tolerance for a query; by default this one.
    """

    name: str
    description: str
    solve: Callable[[Target, float], EngineResult]
    priority: float | None = None
    is_stochastic: bool = True
    requires_gradient: bool = True
    max_dimension: float = math.inf
    get_default_tolerance: Callable[[int], float] = lambda dimension: DEFAULT_SAMPLING_TOLERANCE
    has_cheap_evidence: bool = False
    max_threaded_blas_dimension: int = 0
    refinement_engine: Engine | None = None


def make_improper_failure(target: Target, coordinate: int) -> EngineFailure:
    """Return the failure for an integral that is not known to be finite, and diverges along `coordinate`."""
    name = target.get_variable_name(coordinate)
    return EngineFailure(
        f"the density is improper: its integral diverges as {name} approaches the boundary of its support",
        f"Give {name} a prior with a lighter tail, or add data that bound it.",
        is_final=True,
    )
