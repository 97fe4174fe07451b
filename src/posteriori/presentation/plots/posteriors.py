"""Selection of the panels for a posterior or a grouped posterior."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from posteriori.errors import PosterioriError
from posteriori.inference.posterior.groups import Groups
from posteriori.inference.posterior.posterior import Posterior
from posteriori.presentation.plots.chart import Chart
from posteriori.presentation.plots.curves import (
    build_curve_chart,
    find_observed_column,
    find_predictors,
    has_hidden_states,
    is_scalar_per_row,
)
from posteriori.presentation.plots.joint import build_joint_chart
from posteriori.presentation.plots.marginals import build_marginal_charts


def build_requested_charts(
    posterior: Posterior, names: Sequence[str], against: Any = None, new: Any = None
) -> list[Chart]:
    """Return the panels for `names`: curves for observed variables, a joint plot for two scalars, or marginals."""
    names = names or list(posterior.observed)
    if against is not None or new is not None or any(name in posterior.observed for name in names):
        return [build_curve_chart(posterior, name, against, new) for name in names]
    if len(names) == 2 and not any(posterior[name].shape for name in names):
        return [build_joint_chart(posterior, *names)]
    return [chart for name in names for chart in _build_expression_charts(posterior, name)]


def _build_expression_charts(posterior: Posterior, text: str) -> list[Chart]:
    if is_scalar_per_row(posterior, text) and not posterior[text].is_discrete and posterior.binding.has_rows:
        return [build_curve_chart(posterior, text, None)]
    return build_marginal_charts(posterior[text])


def _build_fit_charts(posterior: Posterior, name: str, new: Any) -> list[Chart]:
    """Return the fitted curve of the observed variable `name`, or else that of an expression for its location.

    Return no panel if that location is a latent variable, which has its own panel.
    """
    location_names = [
        text
        for text in (*posterior.unknowns, *posterior.derived_names)
        if find_observed_column(posterior, text) == name
    ]
    for text in [name, *location_names[:1]] if set(location_names).isdisjoint(posterior.unknowns) else ():
        with suppress(PosterioriError):
            if find_predictors(posterior, text) or has_hidden_states(posterior, text):
                return [build_curve_chart(posterior, text, None, new)]
    return []


def build_posterior_charts(posterior: Posterior, ask: Sequence[str] = (), new: Any = None) -> Iterator[Chart]:
    """Yield the default panels: fitted curves, marginals, a joint plot if there are two scalars, and predictions."""
    for name in posterior.observed:
        yield from _build_fit_charts(posterior, name, new) if posterior.unknowns and posterior.binding.has_rows else ()
    scalar_names = []
    for text in dict.fromkeys([*posterior.unknowns, *posterior.derived_names, *ask]):
        with suppress(PosterioriError):  # the summary reports the error
            marginal = posterior[text]
            scalar_names += [text] * (text in posterior.unknowns and not marginal.shape)
            if text in posterior.unknowns or not (marginal.node.bounds == (0, 1) and marginal.is_discrete):
                yield from (
                    _build_expression_charts(posterior, text)
                    if text not in posterior.derived_names or not marginal.shape
                    else ()
                )
    if len(scalar_names) == 2:
        yield build_joint_chart(posterior, *scalar_names)
    for name in posterior.observed if new is not None else ():
        with suppress(PosterioriError):
            charts = build_marginal_charts(posterior.predict(name, new))
            yield from (chart._replace(caption=f"The prediction of {name} for the new rows.") for chart in charts)


def build_group_charts(groups: Groups, ask: Sequence[str] = ()) -> Iterator[Chart]:
    """Yield panels that compare the groups, for each variable and each expression in `ask`."""
    representative = groups.representative_posterior
    for text in dict.fromkeys([*representative.unknowns, *representative.derived_names, *ask]):
        with suppress(PosterioriError):  # raised for a per-row quantity, whose shape differs between groups
            yield from build_marginal_charts(groups[text])
