"""The choice of engines for a fit, and of the order in which they are tried."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from posteriori.compiler.runtime.program import DataContext
from posteriori.inference.engines.base import Engine
from posteriori.inference.engines.cost_model import has_expensive_factorization, is_quadrature_expensive
from posteriori.inference.engines.registry import get_automatic_engines, get_engine
from posteriori.inference.target.unconstrained import UnconstrainedProblem
from posteriori.options import Settings

# The smallest tolerance, in posterior sds, at which sampling may be cheaper than quadrature.
MIN_CHEAP_SAMPLING_TOLERANCE = 0.01


class EngineStage(NamedTuple):
    """Engines that run in turn on one form of the problem. Only the first may be deterministic."""

    engines: tuple[Engine, ...]
    requires_gradient: bool  # if so, the problem is reduced only by rules that keep its density differentiable


def select_stages(unconstrained: UnconstrainedProblem, data: DataContext, settings: Settings) -> list[EngineStage]:
    """Return the stages of a fit. A batch element goes on to the next stage if every engine of one fails on it."""
    if settings.method:
        return [EngineStage((get_engine(settings.method),), requires_gradient=False)]
    engines = get_automatic_engines()
    if (settings.tolerance or 1) >= MIN_CHEAP_SAMPLING_TOLERANCE:
        if has_expensive_factorization(unconstrained, data):
            # Sampling the linear-Gaussian block is cheaper than factorizing it at every point.
            sampling_stage = EngineStage(tuple(get_samplers()), requires_gradient=True)
            return [sampling_stage, *_group_into_stages(engine for engine in engines if not engine.requires_gradient)]
        if is_quadrature_expensive(unconstrained, data, is_loose=bool(settings.tolerance)):
            engines.sort(key=lambda engine: (engine.requires_gradient, not engine.is_stochastic))
    return _group_into_stages(engines)


def get_samplers() -> list[Engine]:
    """Return the automatic engines that are stochastic, in the order of their priority."""
    return [engine for engine in get_automatic_engines() if engine.is_stochastic]


def _group_into_stages(engines: Iterable[Engine]) -> list[EngineStage]:
    stages: list[EngineStage] = []
    for engine in engines:
        if stages and engine.is_stochastic and engine.requires_gradient == stages[-1].requires_gradient:
            stages[-1] = stages[-1]._replace(engines=(*stages[-1].engines, engine))
        else:
            stages.append(EngineStage((engine,), engine.requires_gradient))
    return stages
