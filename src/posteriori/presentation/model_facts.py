"""Summary facts about the model: priors with keyword arguments, counts of censored values, and prior-data conflicts."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from posteriori.compiler.graph.array_ops import broadcast, reduce_sum
from posteriori.compiler.graph.elementwise import minimum, multiply_no_nan
from posteriori.compiler.graph.node import make_placeholder
from posteriori.compiler.runtime.program import Program
from posteriori.distributions import FAMILIES, Censored
from posteriori.distributions.arguments import get_canonical_names
from posteriori.modeling.notation.parser import Expression
from posteriori.modeling.problem.problem import Variable
from posteriori.presentation.formatting import format_count, format_list
from posteriori.presentation.tables import Fact

if TYPE_CHECKING:
    from posteriori.inference.posterior.posterior import Posterior

# A posterior median in a prior tail of smaller probability is reported as a conflict. If the prior is right, this
# happens for at most one variable in 250.
CONFLICT_TAIL_PROBABILITY = 2e-3
# A conflict also needs the log prior density to be this many nats below its value at the prior's center. This exempts a
# value near the bound of a flat prior, whose tail is small although nothing contradicts it.
CONFLICT_DENSITY_GAP_NATS = 3.0
# The number of priors that the displayed summary lists. JSON has them all.
MAX_DISPLAYED_PRIORS = 12
# The number of characters after which a displayed prior is truncated, as a long table of probabilities would be.
MAX_PRIOR_CHARACTERS = 160
_TRIAL_VALUE = make_placeholder("trial value")


def spell_with_keywords(expression: Expression) -> str:
    """Return the source text of `expression`, with a keyword before each positional argument of a distribution."""
    source, start, end = expression.span
    keyword_by_offset = {}
    for call in expression.find_calls(FAMILIES):
        for argument, keyword, name in zip(call.args, call.keywords, get_canonical_names(FAMILIES[call.value])):
            if keyword is None and not argument.is_call(FAMILIES):
                # The span of an argument may exclude its parentheses, so the keyword follows the preceding separator.
                prefix = source[call.span.start : argument.span.start]
                separator_index = prefix.index("(") if argument is call.args[0] else prefix.rindex(",")
                space_count = len(prefix) - separator_index - 1 - len(prefix[separator_index + 1 :].lstrip())
                keyword_by_offset[call.span.start + separator_index + 1 + space_count] = f"{name}="
    text = "".join(keyword_by_offset.get(offset, "") + source[offset] for offset in range(start, end))
    return " ".join(text.split())


def build_prior_fact(posterior: Posterior) -> Fact:
    """Return the prior of each latent variable, with keyword arguments that make its parameterization explicit."""
    statements = posterior.planner.parsed_model.statements
    priors = {
        name: spell_with_keywords(statements[name].expression)
        for name in posterior.unknowns
        if statements[name].kind == "~"
    }
    lines = [
        f"{name} ~ {text[:MAX_PRIOR_CHARACTERS]}{'...' * (len(text) > MAX_PRIOR_CHARACTERS)}"
        for name, text in priors.items()
    ]
    if len(lines) > MAX_DISPLAYED_PRIORS:
        lines[MAX_DISPLAYED_PRIORS:] = [f"and {len(lines) - MAX_DISPLAYED_PRIORS:,} more"]
    return Fact("priors", priors, "priors", "\n".join(lines))


def build_censoring_facts(posterior: Posterior) -> list[Fact]:
    """Return the number of censored values of each observed variable, if the posterior has kept its rows."""
    counts = {}
    for observation in posterior.plan.translator.observations if posterior.keeps_rows else ():
        distribution, value = observation.distribution, observation.value
        if isinstance(distribution, Censored):
            is_censored = broadcast(distribution.is_censored(value), value.plate, value.shape)
            total = reduce_sum(multiply_no_nan(observation.weight, is_censored))
            if not total.placeholders:
                counts[observation.name] = round(posterior.state.data.evaluate(total).item())
    texts = [f"{name} ({format_count(count, 'value')})" for name, count in counts.items()]
    return [Fact("censored", counts, "censored", format_list(texts))] if counts else []


def _build_conflict_program(variable: Variable) -> Program | None:
    """Compile the smaller log prior tail and the log density drop from the median, for a fixed continuous prior."""
    prior = variable.distribution
    if variable.parents or prior.is_discrete or prior.has_atoms or prior.event_shape or not prior.is_proper:
        return None
    if any(node.plate or node.shape for node in prior.parameter_nodes):
        return None
    lower_tail, upper_tail = (prior.guarded_log_tail(_TRIAL_VALUE, upper) for upper in (False, True))
    center = prior.quantile_from_logit(_TRIAL_VALUE * 0)
    if lower_tail is None or upper_tail is None or center is None:
        return None
    density_gap = prior.guarded_log_density(center) - prior.guarded_log_density(_TRIAL_VALUE)
    return Program([minimum(lower_tail, upper_tail), density_gap], [_TRIAL_VALUE])


def describe_prior_conflicts(posterior: Posterior, medians: Mapping[str, np.ndarray]) -> list[str]:
    """Return a note for each variable whose posterior median, given by name, lies far in the tail of its prior."""
    state, notes = posterior.state, []
    constrained_nodes = frozenset().union(*(constraint.slack.placeholders for constraint in posterior.plan.constraints))
    for variable in posterior.plan.translator.variables if posterior.observed else ():
        if variable.name not in medians or variable.node in constrained_nodes:
            continue
        program = state.get_or_build(("prior conflict", variable.node), partial(_build_conflict_program, variable))
        values = medians[variable.name][np.isfinite(medians[variable.name])]
        if not program or not len(values):
            continue
        log_tails, density_gaps = (
            np.resize(output, len(values)) for output in program(state.data, [values[None, :, None]])
        )
        # The threshold is divided among the elements of a vector (a Bonferroni correction).
        is_conflict = (log_tails < math.log(CONFLICT_TAIL_PROBABILITY / len(values))) & (
            density_gaps > CONFLICT_DENSITY_GAP_NATS
        )
        if is_conflict.any():
            index = np.where(is_conflict, log_tails, 0).argmin()
            tail_text = f"{math.exp(log_tails[index]):.1g}" if math.exp(log_tails[index]) else "below 1e-300"
            notes.append(
                f"the prior of {variable.name} conflicts with the data: the posterior median {values[index]:.4g} is in "
                f"a prior tail of probability {tail_text}. Check the prior and the units."
            )
    return notes
