"""The contract of every registered elimination rule, checked against SciPy and brute-force enumeration.

Each sample model has a positive hyperparameter `scale`. It is a constant in tests of the posterior, and a latent
variable that stays in the problem in tests of the reduced density.
"""

from collections.abc import Callable
from itertools import product
from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from posteriori import Model
from posteriori.compiler.graph.autodiff import differentiate
from posteriori.compiler.graph.elementwise import add_n
from posteriori.compiler.runtime.program import Program
from posteriori.inference.elimination import rule as rule_module
from posteriori.inference.elimination.assembly import assemble_problem
from posteriori.inference.elimination.rule import RULES, EliminationContext, apply_rules
from posteriori.modeling.binding.binding import Binding
from posteriori.modeling.binding.prediction import make_columns
from posteriori.modeling.translation.parse_model import parse_model
from posteriori.modeling.translation.translator import Translator

Y = np.array([0.1, 2.3, 1.7, -0.4, 0.9])
COUNTS = np.array([3, 1, 4, 2])
SCALE = 0.8
SCALE_PRIOR_TEXT = "scale ~ LogNormal(0, 1)"
SCALE_PRIOR = stats.lognorm(1)
CHAIN_LENGTH = 11  # The number of binary variables in a chain: 2^11 joint values require variable elimination.
FINITE_DIFFERENCE_STEP = 1e-5


class Reference(NamedTuple):
    log_evidence: float
    mean: object  # The posterior mean of `Sample.query`.
    max_log_joint: float


class Sample(NamedTuple):
    text: str
    y: object
    query: str
    compute_reference: Callable[[float], Reference]  # Maps a value of `scale` to the exact results.


def enumerate_binary_states(variable_count):
    return np.array(list(product((0, 1), repeat=variable_count)))


def summarize_enumeration(states, log_joint):
    return Reference(special.logsumexp(log_joint), special.softmax(log_joint) @ states, log_joint.max())


def compute_chain_log_prior(states):
    previous_states = np.pad(states[:, :-1], ((0, 0), (1, 0)))
    return stats.bernoulli.logpmf(states, 0.2 + 0.5 * previous_states).sum(axis=1)


def compute_mixture_reference(scale):
    states = enumerate_binary_states(len(Y))
    log_joint = (stats.bernoulli.logpmf(states, 0.3) + stats.norm.logpdf(Y, 2 * states, scale)).sum(axis=1)
    return summarize_enumeration(states, log_joint)


def compute_hidden_markov_reference(scale):
    states = enumerate_binary_states(len(Y))
    log_likelihood = stats.norm.logpdf(Y, 2 * states, scale).sum(axis=1)
    return summarize_enumeration(states, compute_chain_log_prior(states) + log_likelihood)


def compute_network_reference(scale):
    states = enumerate_binary_states(CHAIN_LENGTH)
    log_likelihood = stats.norm.logpdf(Y, states[:, :1] + states[:, -1:], scale).sum(axis=1)
    return summarize_enumeration(states[:, 0], compute_chain_log_prior(states) + log_likelihood)


def compute_gaussian_reference(design, prior_covariance, scale):
    """Return the reference for y = design @ x + noise, where x has prior mean zero and the noise has sd `scale`."""
    covariance = np.linalg.inv(np.linalg.inv(prior_covariance) + design.T @ design / scale**2)
    mean = covariance @ design.T @ Y / scale**2
    marginal = stats.multivariate_normal(cov=design @ prior_covariance @ design.T + scale**2 * np.eye(len(Y)))
    log_evidence = marginal.logpdf(Y)
    return Reference(log_evidence, mean, log_evidence + stats.multivariate_normal(mean, covariance).logpdf(mean))


def compute_normal_mean_reference(scale):
    return compute_gaussian_reference(np.ones((len(Y), 1)), np.array([[4.0]]), scale)


def compute_random_walk_reference(scale):
    times = np.arange(1, len(Y) + 1)
    return compute_gaussian_reference(np.eye(len(Y)), np.minimum.outer(times, times), scale)


def compute_gamma_poisson_reference(scale):
    shape = 2 + COUNTS.sum()
    rate = 3 + scale * len(COUNTS)
    posterior = stats.gamma(shape, scale=1 / rate)
    mode = (shape - 1) / rate
    max_log_joint = stats.gamma.logpdf(mode, 2, scale=1 / 3) + stats.poisson.logpmf(COUNTS, scale * mode).sum()
    return Reference(max_log_joint - posterior.logpdf(mode), posterior.mean(), max_log_joint)


NETWORK_TEXT = "; ".join(
    [
        "z0 ~ Bernoulli(0.2)",
        *(f"z{index} ~ Bernoulli(0.2 + 0.5 * z{index - 1})" for index in range(1, CHAIN_LENGTH)),
        f"y ~ Normal(z0 + z{CHAIN_LENGTH - 1}, scale)",
    ]
)
SAMPLES = {
    "conjugacy": Sample("x ~ Gamma(2, 3); y ~ Poisson(scale * x)", COUNTS, "x", compute_gamma_poisson_reference),
    "linear-Gaussian": Sample("x ~ Normal(0, 2); y ~ Normal(x, scale)", Y, "x", compute_normal_mean_reference),
    "Kalman filter": Sample(
        "x[row] ~ Normal(prev(x, 0), 1); y ~ Normal(x, scale)", Y, "x", compute_random_walk_reference
    ),
    "row-wise summation": Sample(
        "z[row] ~ Bernoulli(0.3); y ~ Normal(2 * z, scale)", Y, "z", compute_mixture_reference
    ),
    "hidden Markov": Sample(
        "z[row] ~ Bernoulli(0.2 + 0.5 * prev(z, 0)); y ~ Normal(2 * z, scale)", Y, "z", compute_hidden_markov_reference
    ),
    "variable elimination": Sample(NETWORK_TEXT, Y, "z0", compute_network_reference),
}


class TranslatedModel:
    """A model with a latent `scale`, bound to its observations and ready for elimination."""

    def __init__(self, text, y):
        parsed_model = parse_model(f"{SCALE_PRIOR_TEXT}; {text}")
        self.binding = Binding(make_columns({"y": y}))
        self.translator = Translator(parsed_model, self.binding)
        self.translator.define_names(["y"])
        self.scale_node = self.translator.values["scale"]

    def apply_registered_rules(self, **options):
        context = EliminationContext(self.binding.get_plate_length, **options)
        assembled = assemble_problem(self.translator.variables, self.translator.observations, [], context)
        return apply_rules(assembled, context)

    def evaluate_on_states(self, problem, node):
        """Return `node` at `SCALE`, for every joint value of the binary variables that remain in `problem`."""
        variables = [variable for variable in problem.variables if variable.node is not self.scale_node]
        assert all(variable.is_scalar and variable.distribution.is_discrete for variable in variables)
        states = enumerate_binary_states(len(variables)).astype(float)
        program = Program([node], [self.scale_node, *(variable.node for variable in variables)])
        inputs = [np.full(len(states), SCALE), *states.T]
        with np.errstate(all="ignore"):
            values = program(self.binding.data, [column.reshape(1, -1, 1) for column in inputs])[0]
        return np.broadcast_to(values.ravel(), len(states))


def get_nodes(variables):
    return {variable.node for variable in variables}


def compute_log_marginal(sample, scale):
    return SCALE_PRIOR.logpdf(scale) + sample.compute_reference(scale).log_evidence


def parametrize_rules(is_selected=lambda rule: True):
    return pytest.mark.parametrize(
        "rule", [rule for rule in RULES.values() if is_selected(rule)], ids=lambda rule: rule.name, indirect=True
    )


@pytest.fixture
def rule(request, monkeypatch):
    """Return the rule under test, and make it the only registered rule."""
    monkeypatch.setattr(rule_module, "RULES", {request.param.name: request.param})
    return request.param


@pytest.fixture
def sample(rule):
    assert rule.name in SAMPLES, f"add a sample model for the elimination rule {rule.name!r} to SAMPLES"
    return SAMPLES[rule.name]


@pytest.fixture
def model(sample):
    return TranslatedModel(sample.text, sample.y)


@parametrize_rules()
def test_rule_eliminates_variables_of_its_declared_kind(rule, model):
    reduced = model.apply_registered_rules()
    remaining_nodes = get_nodes(reduced.problem.variables)
    eliminated = [variable for variable in model.translator.variables if variable.node not in remaining_nodes]
    assert eliminated
    assert reduced.steps
    assert all(variable.distribution.is_discrete == rule.is_discrete for variable in eliminated)


@parametrize_rules()
def test_evidence_and_posterior_mean_match_the_reference(sample):
    posterior = Model.parse(sample.text).posterior({"y": sample.y}, scale=SCALE)
    expected = sample.compute_reference(SCALE)
    assert posterior.method == "exact"
    assert_allclose(posterior.log_evidence, expected.log_evidence, rtol=1e-10)
    assert_allclose(posterior[sample.query].mean(), expected.mean, rtol=1e-9)


@parametrize_rules()
def test_reduced_density_is_the_marginal_density(sample, model):
    problem = model.apply_registered_rules().problem
    log_densities = model.evaluate_on_states(problem, add_n(list(problem.terms)))
    assert_allclose(special.logsumexp(log_densities), compute_log_marginal(sample, SCALE), rtol=1e-10)


@parametrize_rules()
def test_excluded_nodes_stay_in_the_problem(model):
    all_nodes = get_nodes(model.translator.variables)
    for node in all_nodes - get_nodes(model.apply_registered_rules().problem.variables):
        assert node in get_nodes(model.apply_registered_rules(excluded_nodes=frozenset({node})).problem.variables)
    assert get_nodes(model.apply_registered_rules(excluded_nodes=frozenset(all_nodes)).problem.variables) == all_nodes


@parametrize_rules()
def test_rule_leaves_an_unsuitable_model_unchanged(rule, monkeypatch):
    model = TranslatedModel("x ~ Cauchy(0, 1); y ~ Cauchy(x, scale)", Y)
    reduced = model.apply_registered_rules()
    monkeypatch.setattr(rule_module, "RULES", {})
    expected = model.apply_registered_rules().problem
    assert reduced.problem.variables == expected.variables
    assert reduced.problem.terms == expected.terms
    assert reduced.problem.constraints == expected.constraints
    assert not reduced.eliminated_variables
    assert not reduced.back_substitutions
    assert not reduced.steps


@parametrize_rules(lambda rule: rule.preserves_gradient)
def test_gradient_matches_a_finite_difference_of_the_reference(sample, model):
    reduced = model.apply_registered_rules(requires_gradient=True)
    assert reduced.steps
    log_density = add_n(list(reduced.problem.terms))
    probabilities = special.softmax(model.evaluate_on_states(reduced.problem, log_density))
    gradients = model.evaluate_on_states(reduced.problem, differentiate(log_density, [model.scale_node])[0])
    upper = compute_log_marginal(sample, SCALE + FINITE_DIFFERENCE_STEP)
    lower = compute_log_marginal(sample, SCALE - FINITE_DIFFERENCE_STEP)
    assert_allclose(probabilities @ gradients, (upper - lower) / (2 * FINITE_DIFFERENCE_STEP), rtol=1e-6)


@parametrize_rules(lambda rule: rule.supports_maximization)
def test_maximized_density_is_the_maximum_of_the_joint_density(sample, model):
    reduced = model.apply_registered_rules(maximize=True)
    assert reduced.steps
    log_densities = model.evaluate_on_states(reduced.problem, add_n(list(reduced.problem.terms)))
    expected = SCALE_PRIOR.logpdf(SCALE) + sample.compute_reference(SCALE).max_log_joint
    assert_allclose(log_densities.max(), expected, rtol=1e-10)
