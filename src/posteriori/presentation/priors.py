"""The prior marginal of a quantity, for display beside its posterior."""

from __future__ import annotations

import copy

from posteriori.errors import PosterioriError
from posteriori.inference.posterior.fitting import Planner
from posteriori.inference.posterior.plan import PlanOptions
from posteriori.inference.posterior.posterior import DataReport, PosteriorMarginal, fit_posterior
from posteriori.inference.queries.marginal import Marginal
from posteriori.modeling.binding.binding import Binding
from posteriori.modeling.notation.parser import parse_expression
from posteriori.modeling.notation.symbol_table import find_names
from posteriori.options import Settings


def compute_prior_marginal(marginal: Marginal) -> Marginal | None:
    """Return the prior of `marginal`, or None if it is improper, cannot be computed, or is `marginal` itself.

    Only the statements that the quantity depends on are kept, so a flat prior elsewhere in the model has no effect.
    """
    if not isinstance(marginal, PosteriorMarginal) or marginal.prior_source is None:
        return None
    planner, binding = marginal.prior_source
    parsed_model = copy.copy(planner.parsed_model)
    expressions = [
        parse_expression(marginal.text),
        *(requirement.expression for requirement in parsed_model.requirements),
    ]
    required_names = parsed_model.find_ancestors(name for expression in expressions for name in find_names(expression))
    if all(name in required_names for name in binding.layouts if name in parsed_model.statements):
        return None
    parsed_model.topological_order = [name for name in parsed_model.topological_order if name in required_names]
    try:
        columns = {
            name: binding.columns[name]
            for name in binding.columns
            if name in required_names or name == binding.counts_column
        }
        prior_binding = Binding(columns, binding.counts_column, binding.frozen_aggregates)
        return fit_posterior(
            Planner(parsed_model), prior_binding, PlanOptions(fix_observed=True), Settings(), DataReport()
        )[marginal.text]
    except PosterioriError:
        return None
