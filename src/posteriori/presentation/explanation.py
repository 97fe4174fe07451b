"""The derivation of a posterior: the elimination steps, the closed forms, and what was integrated numerically."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from posteriori.analysis.checking.sensitivity import find_informed_latents
from posteriori.distributions import (
    Beta,
    Dirichlet,
    Distribution,
    Exponential,
    Gamma,
    InverseGamma,
    Normal,
    Pareto,
    Uniform,
)
from posteriori.errors import PosterioriError
from posteriori.inference.engines.registry import get_engine
from posteriori.inference.posterior.groups import Groups
from posteriori.inference.posterior.posterior import Posterior
from posteriori.modeling.problem.problem import Variable
from posteriori.presentation.description import Description
from posteriori.presentation.expression_printer import format_sum
from posteriori.presentation.formatting import (
    MIN_DISPLAY_RELATIVE_ERROR,
    format_count,
    format_label,
    format_list,
    format_number,
)
from posteriori.presentation.posteriors import UNRELIABLE_WARNING
from posteriori.presentation.priors import compute_prior_marginal
from posteriori.presentation.provenance import build_method_facts
from posteriori.presentation.summary_statistics import format_element_names
from posteriori.presentation.tables import Fact, OutputColumn, OutputTable

# Maximum number of variables that a derivation explains; limits its length.
MAX_EXPLAINED_VARIABLES = 8
# Largest support size for which a table of prior, likelihood and posterior is shown.
MAX_BAYES_TABLE_ROWS = 16
ELIMINATION_EXPLANATIONS = {  # keyed by a term in the text of an elimination step
    "conjugate": "the posterior stays in the family of the prior",
    "linear-Gaussian": "Normal or flat variables that enter a Normal mean linearly are found by least squares",
    "Kalman": "each row's state is updated from the last, and then smoothed backward",
    "summed out": "the sum over the values is taken exactly",
}
CONJUGATE_UPDATE_EXPLANATIONS: dict[type[Distribution], str] = {
    Beta: "a gains the successes, and b the failures",
    Gamma: "the shape gains the count of events, and the rate the exposure",
    InverseGamma: "for a variance, the shape gains half the count, and the scale half the sum of squares",
    Dirichlet: "each concentration gains its count",
    Pareto: "the shape gains the count, and the minimum increases to the largest value",
}
# Uniform(0, 1) is a special case of Beta, and Exponential of Gamma.
SPECIAL_CASE_PARAMETERS: dict[type[Distribution], dict[str, float]] = {
    Uniform: {"a": 1.0, "b": 1.0},
    Exponential: {"shape": 1.0},
}
# Fraction of the posterior precision below which the data's term is lost to cancellation.
MIN_DATA_PRECISION_FRACTION = 1e-6
# Largest |log evidence|, in nats, that is exponentiated; keeps the result within float64 range.
MAX_ABS_LOG_EVIDENCE = 600
# Largest error, in posterior sds, for which a table of prior, likelihood and posterior is shown.
MAX_BAYES_TABLE_ERROR = 1e-4
# Error, in posterior sds, below which a posterior is displayed as exact.
MAX_EXACT_ERROR = 1e-9


def _format_values(values: np.ndarray | float) -> str:
    texts = [format_number(float(value)) for value in np.ravel(values)]
    return texts[0] if len(texts) == 1 else f"[{format_list(texts)}]"


def _choose_density_symbol(posterior: Posterior) -> str:
    """Return "p", or "f" if the model has a variable named `p`."""
    return "f" if "p" in posterior.planner.parsed_model.names else "p"


def _build_bayes_rule_fact(posterior: Posterior) -> Fact:
    """Write the posterior as proportional to the product of the model's conditional densities."""
    parsed_model = posterior.planner.parsed_model

    def find_parents(name: str) -> list[str]:
        random_names = {*parsed_model.stochastic_names, *posterior.observed}
        ancestors = parsed_model.find_ancestors(parsed_model.dependencies[name], stop=random_names)
        return [
            other_name
            for other_name in parsed_model.statements
            if other_name in ancestors and other_name in random_names and other_name != name
        ]

    def format_density(names: list[str], given: list[str]) -> str:
        return f"{_choose_density_symbol(posterior)}({format_list(names)}{' | ' * bool(given)}{format_list(given)})"

    factors = [
        format_density([name], find_parents(name))
        for name in parsed_model.statements
        if name in (*posterior.unknowns, *posterior.observed)
    ]
    conditions = [
        *(requirement.expression.span.text for requirement in parsed_model.requirements),
        *posterior.plan.options.conditions,
    ]
    text = f"{format_density(posterior.unknowns, list(posterior.observed))} is proportional to {' '.join(factors)}"
    return Fact("", None, "Bayes' rule", text + f", where {' and '.join(conditions)}" * bool(conditions))


def _explain_conjugate_update(posterior: Posterior, prior: Variable, updated: Variable) -> str:
    """Write the conjugate update with its numbers; for a variable indexed by a factor, at the first level."""
    family = updated.distribution.name
    state = posterior.state
    name = prior.name
    rule = f"{CONJUGATE_UPDATE_EXPLANATIONS[type(updated.distribution)]}\n"
    if updated.parents or prior.parents:
        return f"{rule}given the other latent variables, {name} has a {family} distribution"

    def evaluate_parameters(variable: Variable) -> dict[str, np.ndarray]:
        return {key: state.data.evaluate(node)[..., 0, 0, 0] for key, node in variable.distribution.parameters.items()}

    prior_parameters = evaluate_parameters(prior) | SPECIAL_CASE_PARAMETERS.get(type(prior.distribution), {})
    posterior_parameters = evaluate_parameters(updated)
    if prior.node.plate:
        name = format_element_names(name, (1,), (posterior[name].labels or [0])[:1])[0]
    sum_texts = {
        key: f"{_format_values(prior_parameters[key])} + "
        f"{_format_values(posterior_parameters[key] - prior_parameters[key])}"
        for key in posterior_parameters
        if key != "minimum"
    }
    argument_texts = [
        ", ".join(
            f"{key}={texts.get(key) or _format_values(posterior_parameters[key])}" for key in posterior_parameters
        )
        for texts in (sum_texts, {})
    ]
    return f"{rule}{name} ~ {family}({argument_texts[0]}) = {family}({argument_texts[1]})"


def _explain_normal_update(posterior: Posterior, prior: Variable) -> str | None:
    """Write the posterior mean of a single Normal variable as a precision-weighted average, or return None."""
    if (
        not isinstance(prior.distribution, Normal)
        or prior.parents
        or not prior.is_scalar
        or len(posterior.state.reduced.back_substitutions) > 1
    ):
        return None
    prior_mean, prior_sd = (
        float(posterior.state.data.evaluate(node).flat[0]) for node in prior.distribution.parameters.values()
    )
    mean = posterior[prior.name].mean()
    precision = 1 / posterior[prior.name].var()
    prior_precision = prior_sd**-2
    if precision - prior_precision < MIN_DATA_PRECISION_FRACTION * precision:
        return None
    estimate = (precision * mean - prior_precision * prior_mean) / (precision - prior_precision)
    prior_text, data_text, total_text = map(format_number, (prior_precision, precision - prior_precision, precision))
    return (
        f"precisions (1 / sd^2) add: {prior_text} from the prior + {data_text} from the data = {total_text}\n"
        f"they weight the mean: ({prior_text} * {format_number(prior_mean)} + {data_text} * {format_number(estimate)}) "
        f"/ {total_text} = {format_number(mean)}"
    )


def _explain_closed_forms(posterior: Posterior) -> Iterator[str]:
    """Yield an explanation for each variable that has a closed-form posterior or that no data inform."""
    eliminated_by_node = {variable.node: variable for variable in posterior.state.reduced.eliminated_variables}
    required_nodes = {
        variable.node for variable in posterior.plan.assembled_problem.problem.variables
    } | find_informed_latents(posterior)
    gaussian_names = []
    latent_variables = [
        variable for variable in posterior.plan.translator.variables if variable.name in posterior.unknowns
    ]
    for prior in latent_variables[:MAX_EXPLAINED_VARIABLES]:
        with suppress(PosterioriError):
            updated_variable = eliminated_by_node.get(prior.node)
            family = posterior[prior.name].family if prior.is_scalar else None
            if prior.node not in required_nodes:
                outcome_text = "follows from the other latent variables" if prior.parents else "keeps its prior"
                yield f"nothing observed depends on {prior.name}, so it {outcome_text}" + (
                    f": {family}" if family else ""
                )
            elif updated_variable and type(updated_variable.distribution) in CONJUGATE_UPDATE_EXPLANATIONS:
                yield _explain_conjugate_update(posterior, prior, updated_variable)
            elif family and not prior.distribution.is_discrete:
                yield "\n".join(filter(None, [_explain_normal_update(posterior, prior), f"{prior.name} ~ {family}"]))
            elif prior.node in posterior.state.reduced.back_substitutions and not prior.distribution.is_discrete:
                gaussian_names.append(prior.name)
    if gaussian_names:
        given_text = format_list(
            list(dict.fromkeys(variable.name for variable in posterior.state.unconstrained.problem.variables))
        )
        yield f"given {given_text}, " * bool(given_text) + f"the posterior of {format_list(gaussian_names)} is Normal"


def _build_numerical_facts(posterior: Posterior) -> Iterator[Fact]:
    """Yield the facts about the variables that were enumerated or integrated numerically."""
    state = posterior.state
    problem = state.unconstrained.problem
    solution = state.points.solution
    if discrete_names := [variable.name for variable in problem.variables if variable.distribution.is_discrete]:
        yield Fact("", None, "summed", f"over the values of {format_list(discrete_names)}")
    if not (
        names := list(
            dict.fromkeys(variable.name for variable in problem.variables if not variable.distribution.is_discrete)
        )
    ):
        yield Fact("", None, "numerically", "nothing was left to integrate")
        return
    point_count = sum(block.weights.size for block in solution.point_blocks)
    dimension = solution.target.dimension
    method_text = f"{get_engine(posterior.method).description}, with {format_count(point_count, 'point')}"
    lines = [f"{format_list(names)} ({format_count(dimension, 'dimension')}) {method_text}", *solution.notes]
    terms = [term for term in problem.terms if term.placeholders]
    if formula := format_sum(terms, {variable.node: variable.name for variable in problem.variables}, state.data):
        lines.append(f"the log density is {formula}, plus a constant")
    if dimension == 1 and names[0] in posterior.unknowns and not posterior[names[0]].shape:
        with suppress(PosterioriError):
            if np.isfinite(support := posterior[names[0]].ppf([0, 1])).all():
                lines.append(f"{names[0]} lies between {format_number(support[0])} and {format_number(support[1])}")
    yield Fact("", None, "numerically", "\n".join(lines))


def _compute_displayed_evidence(posterior: Posterior) -> float | None:
    """Return the evidence, or None if it is undefined, needs further sampling or is outside the range of float64."""
    with suppress(PosterioriError):
        if (
            posterior.observed
            and get_engine(posterior.method).has_cheap_evidence
            and abs(posterior.log_evidence) < MAX_ABS_LOG_EVIDENCE
        ):
            return math.exp(posterior.log_evidence)
    return None


def _build_bayes_tables(posterior: Posterior, evidence: float) -> Iterator[OutputTable]:
    """Yield a table of prior, likelihood, product and posterior for each scalar variable with a small support."""
    for variable in posterior.plan.translator.variables[:MAX_EXPLAINED_VARIABLES]:
        low, high = variable.node.bounds
        if (
            variable.name in posterior.unknowns
            and variable.is_scalar
            and variable.distribution.is_discrete
            and high - low < MAX_BAYES_TABLE_ROWS
        ):
            marginal = posterior[variable.name]
            values = np.arange(low, high + 1)
            if (
                not variable.distribution.inner_distributions
                and posterior.error <= MAX_BAYES_TABLE_ERROR
                and (prior := compute_prior_marginal(marginal))
            ):
                prior_masses = prior.pmf(values)
                posterior_masses = marginal.pmf(values)
                joint = posterior_masses * evidence
                relative_error = max(posterior.error, MIN_DISPLAY_RELATIVE_ERROR)
                values_by_column = {
                    "prior": prior_masses,
                    "likelihood": joint / prior_masses,
                    "product": joint,
                    "posterior": posterior_masses,
                }
                columns = [
                    OutputColumn(
                        key,
                        column_values,
                        error=relative_error * column_values * (posterior.error > MAX_EXACT_ERROR),
                        missing_mask=np.isnan(column_values),
                    )
                    for key, column_values in values_by_column.items()
                ]
                value_column = OutputColumn("value", list(marginal.outcomes or values.tolist()), variable.name)
                yield OutputTable(
                    variable.name,
                    [value_column, *columns],
                    "The posterior is each product over their sum, the evidence",
                )


def explain_result(result: Posterior | Groups) -> Description:
    """Describe the derivation of a posterior; for groups, that of the first group that did not fail."""
    if isinstance(result, Groups):
        first_label = next(label for label in result.groups if label not in result.failures)
        return _explain_posterior(
            result.group(first_label), f"Derivation, where {result.by} is {format_label(first_label)}"
        )
    return _explain_posterior(result, "Derivation")


def _explain_posterior(posterior: Posterior, title: str) -> Description:
    with np.errstate(all="ignore"):
        facts = [_build_bayes_rule_fact(posterior)] if posterior.unknowns and posterior.observed else []
        for step in posterior.state.reduced.steps:
            reasons = [reason for term, reason in ELIMINATION_EXPLANATIONS.items() if term in step]
            facts.append(Fact("", None, "rule", ": ".join([step, *reasons])))
        facts += [Fact("", None, "closed form", text) for text in _explain_closed_forms(posterior)]
        facts += _build_numerical_facts(posterior)
        evidence = _compute_displayed_evidence(posterior)
        tables = list(_build_bayes_tables(posterior, evidence)) if evidence else []
        if evidence:
            evidence_text = format_number(
                evidence, evidence * max(posterior.log_evidence_error, MIN_DISPLAY_RELATIVE_ERROR)
            )
            facts.append(
                Fact(
                    "",
                    None,
                    "evidence",
                    f"{_choose_density_symbol(posterior)}({format_list(list(posterior.observed))}) = {evidence_text}",
                )
            )
    facts.append(build_method_facts(posterior.method, posterior.steps, posterior.error)[-1]._replace(key=""))
    lines = [f"{fact.label}: {fact.text}" for fact in facts]
    return Description(
        title, [*facts, Fact("working", lines)], tables, warning="" if posterior.is_reliable else UNRELIABLE_WARNING
    )
