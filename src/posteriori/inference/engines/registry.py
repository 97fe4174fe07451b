"""The registry of engines, and the built-in ones. A sampler's module is imported when it first runs."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from posteriori.inference.engines.base import Engine, EngineResult, PointBlock, make_coordinate_getter
from posteriori.inference.engines.quadrature import engine as quadrature
from posteriori.inference.target.target import Target
from posteriori.inference.target.unconstrained import MAX_QUADRATURE_DIMENSION
from posteriori.numerics.segments import EPSILON, zero_nonfinite
from posteriori.utils.lazy_import import import_without_collection

# The error bound of a closed form or a finite sum, in posterior sds. It allows for the rounding of special functions.
EXACT_TOLERANCE = 1e-10

ENGINES: dict[str, Engine] = {}


def register_engine(engine: Engine) -> Engine:
    """Add `engine` to the registry and return it. Its name becomes a valid value of the option `method`."""
    if engine.name in ENGINES or engine.name == EXACT.name:
        raise ValueError(f"an engine named {engine.name!r} is already registered")
    ENGINES[engine.name] = engine
    return engine


def get_engine(name: str) -> Engine:
    """Return the engine whose results have this `method`."""
    return EXACT if name == EXACT.name else ENGINES[name]


def get_automatic_engines() -> list[Engine]:
    """Return the engines that are tried when the user names none, in the order of their priority."""
    engines = [engine for engine in ENGINES.values() if engine.priority is not None]
    return sorted(engines, key=lambda engine: engine.priority or 0)


def _solve_exactly(target: Target, tolerance: float) -> EngineResult:
    """Evaluate a target that has no continuous coordinates. Each subproblem is a single point."""
    subproblem_indices = np.arange(target.subproblem_count)
    empty_points = np.zeros((0, 1, target.subproblem_count))
    log_mass = target.log_density(empty_points, subproblem_indices)[0]
    rounding_error = 4 * EPSILON * np.abs(zero_nonfinite(log_mass)) * bool(target.unconstrained.discrete_nodes)
    block = PointBlock(subproblem_indices, np.ones((1, target.subproblem_count)), make_coordinate_getter(empty_points))
    return EngineResult(log_mass, rounding_error, np.maximum(rounding_error, EXACT_TOLERANCE), [block])


def _import_solver_lazily(package_name: str) -> Callable[[Target, float], EngineResult]:
    def solve(target: Target, tolerance: float) -> EngineResult:
        return import_without_collection(f"{__package__}.{package_name}.engine").solve(target, tolerance)

    return solve


# Used in place of any engine when elimination leaves no continuous variable, so it is not registered.
EXACT = Engine(
    name="exact",
    description="summed exactly",
    solve=_solve_exactly,
    is_stochastic=False,
    requires_gradient=False,
    max_dimension=0,
    get_default_tolerance=lambda dimension: EXACT_TOLERANCE,
    has_cheap_evidence=True,
)
# The first stage of quadrature alone, for queries where nested adaptive integration is too expensive.
GRID_QUADRATURE = Engine(
    name="quadrature",
    description="integrated by adaptive quadrature",
    solve=partial(quadrature.solve, grid_only=True),
    is_stochastic=False,
    requires_gradient=False,
    max_dimension=MAX_QUADRATURE_DIMENSION,
    get_default_tolerance=quadrature.get_default_tolerance,
    has_cheap_evidence=True,
)
QUADRATURE = register_engine(
    GRID_QUADRATURE._replace(solve=quadrature.solve, priority=10, refinement_engine=GRID_QUADRATURE)
)
IMPORTANCE_SAMPLING = register_engine(
    Engine(
        name="importance",
        description="integrated by quasi-Monte Carlo importance sampling",
        solve=_import_solver_lazily("importance"),
        priority=20,
        requires_gradient=False,
        has_cheap_evidence=True,
        max_threaded_blas_dimension=10,
    )
)
NUTS = register_engine(
    Engine(
        name="nuts", description="sampled by the no-U-turn sampler", solve=_import_solver_lazily("nuts"), priority=30
    )
)
