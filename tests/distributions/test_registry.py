"""Tests of `register_distribution`, and of the contract that every registered family must satisfy."""

import itertools
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, stats

from posteriori import DataError, Model, ModelError, PosterioriError, distributions, load
from posteriori.compiler.graph.node import make_placeholder
from posteriori.compiler.runtime.program import evaluate
from posteriori.distributions import FAMILIES, POSITIVE, Family, build_distribution, functions, register_distribution
from posteriori.distributions.functions import constant, expm1, log, log1mexp, log1p, softplus
from posteriori.saving import contents
from tests.support.distributions import draw_samples, evaluate_formula, evaluate_scalar

OBSERVATIONS = np.array([0.3, 1.9, 0.7, 4.2, 0.1, 1.1])
DRAW_COUNT = 4000
# The Dvoretzky-Kiefer-Wolfowitz bound on the error of an empirical cdf, at a false-alarm rate of 1e-6.
MAX_CDF_ERROR = math.sqrt(math.log(2 / 1e-6) / (2 * DRAW_COUNT))


class LomaxDensity(Family):
    """The Lomax density, without a sampler or a quantile function."""

    name = "Lomax"
    domains = {"shape": POSITIVE, "scale": POSITIVE}

    def support(self):
        return constant(0), constant(math.inf)

    def log_density(self, x):
        return log(self.shape) - log(self.scale) - (self.shape + 1) * log1p(x / self.scale)


class LomaxWithSampler(LomaxDensity):
    def draw_samples(self, rng, size, shape, scale):
        return scale * rng.pareto(shape, size)


class LomaxWithQuantile(LomaxDensity):
    def quantile_from_logit(self, log_odds):
        return self.scale * expm1(softplus(log_odds) / self.shape)


class LomaxWithTails(LomaxDensity):
    def log_cdf(self, x):
        return log1mexp(self.log_sf(x))

    def log_sf(self, x):
        return -self.shape * log1p(x / self.scale)


class Lomax(LomaxWithQuantile, LomaxWithTails):
    pass


@pytest.fixture(autouse=True)
def restore_registry():
    original_families = dict(FAMILIES)
    yield
    FAMILIES.clear()
    FAMILIES.update(original_families)


@pytest.fixture
def lomax():
    return register_distribution(Lomax)


@pytest.fixture(params=[LomaxWithSampler, LomaxWithQuantile, LomaxWithTails])
def minimal_name(request):
    """Register a family that has one sampling method. The name is unique because plans are cached by model text."""
    name = request.param.__name__
    register_distribution(type(name, (request.param,), {"name": name}))
    return name


def assert_draws_follow_cdf(draws, cdf):
    assert np.size(draws) == DRAW_COUNT
    assert stats.kstest(np.ravel(draws), cdf).statistic < MAX_CDF_ERROR


def compute_posterior_mean(unnormalized_density):
    normalizer = integrate.quad(unnormalized_density, 0, np.inf, epsabs=0)[0]
    return integrate.quad(lambda x: x * unnormalized_density(x), 0, np.inf, epsabs=0)[0] / normalizer


def test_functions_module_defines_every_name_that_it_exports():
    assert all(callable(getattr(functions, name)) for name in functions.__all__)


def test_registration_returns_the_class_and_can_be_repeated(lomax):
    assert lomax is register_distribution(Lomax) is FAMILIES["Lomax"] is Lomax


def test_registered_family_matches_scipy(lomax):
    marginal, reference = Model("x ~ Lomax(5, scale=2)").posterior()["x"], stats.lomax(5, scale=2)
    assert_allclose(marginal.pdf(OBSERVATIONS), reference.pdf(OBSERVATIONS), rtol=1e-6)
    assert_allclose(marginal.cdf(OBSERVATIONS), reference.cdf(OBSERVATIONS), rtol=1e-6)
    assert_allclose([marginal.mean(), marginal.std()], [reference.mean(), reference.std()], rtol=1e-4)


def test_registered_family_draws_samples(lomax):
    assert_draws_follow_cdf(Model("x ~ Lomax(5, 2)").simulate(DRAW_COUNT)["x"], stats.lomax(5, scale=2).cdf)


def test_registered_family_fits_its_scale(lomax):
    posterior = Model("scale ~ Gamma(2, 1)\ny ~ Lomax(3, scale)").posterior({"y": OBSERVATIONS})
    expected = compute_posterior_mean(lambda s: stats.gamma.pdf(s, 2) * stats.lomax.pdf(OBSERVATIONS, 3, 0, s).prod())
    assert_allclose(posterior["scale"].mean(), expected, rtol=1e-5)


def test_registered_family_gets_the_conjugate_gamma_posterior_for_its_shape(lomax):
    posterior = Model("shape ~ Gamma(2, 1)\ny ~ Lomax(shape, 2)").posterior({"y": OBSERVATIONS})
    expected = stats.gamma(2 + len(OBSERVATIONS), scale=1 / (1 + np.log1p(OBSERVATIONS / 2).sum()))
    assert posterior.method == "exact"
    assert_allclose([posterior["shape"].mean(), posterior["shape"].std()], [expected.mean(), expected.std()], 1e-12)


def test_registered_family_can_be_truncated(lomax):
    model, reference = Model("x ~ Truncated(Lomax(5, 2), lower=1, upper=4)"), stats.lomax(5, scale=2)

    def cdf(x):
        return (reference.cdf(x) - reference.cdf(1)) / (reference.cdf(4) - reference.cdf(1))

    assert_allclose(model.posterior()["x"].cdf(2.0), cdf(2.0), rtol=1e-6)
    assert_draws_follow_cdf(model.simulate(DRAW_COUNT)["x"], cdf)


@pytest.mark.parametrize(
    ("family", "message"),
    [
        (Lomax(1, 1), "must be a subclass of"),
        (distributions.Distribution, "must be a subclass of"),
        (type("Unnamed", (Family,), {}), "Unnamed.name is None"),
        (type("Invalid", (Lomax,), {"name": "two words"}), "must be an identifier"),
        (type("Invalid", (Lomax,), {"name": "Normal"}), "Normal is already registered"),
        (type("Invalid", (Lomax,), {"name": "Density"}), "Density is already registered"),
        (type("Invalid", (Lomax,), {"domains": {"shape": (0, 1)}}), "must be a Domain"),
        (type("Invalid", (Lomax,), {"domains": {"variance": POSITIVE}}), "would hide the member variance"),
        (type("Invalid", (distributions.Gamma,), {"name": "Erlang"}), "subclass of a built-in family"),
        (type("Invalid", (Lomax,), {"event_shape": (2,)}), "must have scalar draws"),
        (type("Invalid", (Family,), {"name": "Empty"}), "does not define log_density"),
        (LomaxDensity, "no way to draw"),
        *(
            (type("Invalid", (Lomax,), {name: lambda self: None}), f"defines {name}, .*\nRename it to")
            for name in ["conditions", "at_log_odds", "draw", "typical", "marks"]
        ),
        *(
            (type("Invalid", (Lomax,), {name: formula}), f"(?s)Lomax.{name} .*posteriori.distributions.functions")
            for name, formula in [
                ("log_density", lambda self, x: np.log(self.scale) - x),
                ("log_cdf", lambda self, x: -math.log1p(x)),
                ("expectation", lambda self: self.scale if self.shape > 1 else math.inf),
                ("support", lambda self: (0, math.inf)),
            ]
        ),
        (type("Invalid", (LomaxDensity,), {"log_sf": Lomax.log_sf}), "no way to draw"),
    ],
)
def test_invalid_family_is_rejected(family, message):
    original_families = dict(FAMILIES)
    with pytest.raises(PosterioriError, match=message):
        register_distribution(family)
    assert original_families == FAMILIES


def test_loading_a_file_with_an_unregistered_family_names_register_distribution(tmp_path):
    register_distribution(type("Saved", (Lomax,), {"name": "Saved"}))
    Model("shape ~ Gamma(2, 1)\ny ~ Saved(shape, 2)").posterior({"y": OBSERVATIONS}).save(tmp_path / "saved.post")
    del FAMILIES["Saved"]
    contents._get_planner.cache_clear()
    with pytest.raises(DataError, match="(?s)Saved.*register_distribution"):
        load(tmp_path / "saved.post")


def test_minimal_family_works_as_a_prior(minimal_name):
    model = Model(f"rate ~ {minimal_name}(5, 2)\ny ~ Exponential(rate)")
    posterior = model.posterior({"y": OBSERVATIONS})
    expected = compute_posterior_mean(
        lambda rate: stats.lomax.pdf(rate, 5, 0, 2) * stats.expon.pdf(OBSERVATIONS, 0, 1 / rate).prod()
    )
    assert_allclose(posterior["rate"].mean(), expected, rtol=1e-5)
    assert "rate" in str(posterior.summary())
    assert_allclose(posterior.predict("y").pdf(0.0), expected, rtol=1e-4)
    assert_draws_follow_cdf(model.simulate(DRAW_COUNT)["rate"], stats.lomax(5, scale=2).cdf)


def test_minimal_family_works_without_data(minimal_name):
    prior = Model(f"x ~ {minimal_name}(9, 2)").posterior()
    assert "x" in str(prior.summary())
    assert_allclose(prior["x"].cdf(0.3), stats.lomax.cdf(0.3, 9, 0, 2), atol=0.01)


def test_minimal_family_works_as_a_likelihood(minimal_name):
    model = Model(f"scale ~ Gamma(2, 1)\ny ~ {minimal_name}(9, scale)")
    posterior = model.posterior({"y": OBSERVATIONS})
    expected = compute_posterior_mean(lambda s: stats.gamma.pdf(s, 2) * stats.lomax.pdf(OBSERVATIONS, 9, 0, s).prod())
    assert_allclose(posterior["scale"].mean(), expected, rtol=1e-5)
    assert "scale" in str(posterior.summary())
    assert_allclose(posterior.predict("y").mean(), expected / 8, rtol=0.02)
    draws = model.simulate(DRAW_COUNT)
    assert_draws_follow_cdf(np.ravel(draws["y"]) / draws["scale"], stats.lomax(9).cdf)


def test_truncating_a_family_without_a_cdf_raises_model_error():
    register_distribution(type("NoCdf", (LomaxWithSampler,), {"name": "NoCdf"}))
    with pytest.raises(ModelError, match="needs a cdf"):
        Model("x ~ Truncated(NoCdf(5, 2), lower=1)").posterior()


def test_sampler_that_returns_none_raises_posteriori_error():
    register_distribution(type("NoDraws", (LomaxDensity,), {"name": "NoDraws", "draw_samples": lambda *_: None}))
    with pytest.raises(PosterioriError, match="no way to draw"):
        Model("x ~ NoDraws(5, 2)").simulate(3)


# Valid positional arguments for each family. A new entry of FAMILIES fails the contract tests until it is listed.
SAMPLE_ARGUMENTS = {
    "Normal": (1, 2),
    "StudentT": (4.5, 1, 2),
    "Cauchy": (1, 2),
    "Laplace": (1, 2),
    "Logistic": (1, 2),
    "Gumbel": (1, 2),
    "HalfNormal": (2,),
    "HalfStudentT": (5, 2),
    "HalfCauchy": (2,),
    "Flat": (),
    "HalfFlat": (),
    "LogNormal": (0.5, 0.8),
    "Gamma": (3, 2),
    "InverseGamma": (3.5, 2),
    "Exponential": (0.25,),
    "Weibull": (2, 3),
    "Pareto": (3.5, 2),
    "Rayleigh": (2,),
    "Uniform": (-1, 3),
    "LogUniform": (0.1, 50),
    "Triangular": (-1, 0, 3),
    "Beta": (2, 5),
    "Bernoulli": (0.3,),
    "Binomial": (40, 0.3),
    "Poisson": (6.5,),
    "Geometric": (0.2,),
    "NegativeBinomial": (6, 2.5),
    "BetaBinomial": (25, 0.7, 2),
    "Hypergeometric": (50, 30, 35),
    "DiscreteUniform": (-3, 7),
    "Categorical": ([0.15, 0.5, 0.35],),
    "OrderedLogistic": (0.4, [-1, 0.5, 2]),
    "Multinomial": (5, [0.2, 0.5, 0.3]),
    "Dirichlet": ([2, 3],),
    "MultivariateNormal": ([0.5, -1], [[1, 0.3], [0.3, 2]]),
    "LKJ": (2, 3),
    "Mixture": ([0.3, 0.7], (distributions.Normal(-1, 1), distributions.Normal(2, 0.5))),
    "Truncated": (distributions.Normal(0, 1), -0.5, 2),
    "Censored": (distributions.Exponential(2), 0),
}
DECLARED_PROPERTIES = [
    "name",
    "domains",
    "is_discrete",
    "is_proper",
    "has_atoms",
    "is_open_below",
    "support_kind",
    "is_gaussian_or_flat",
    "is_sequential",
    "needs_tail_variance_check",
    "labels",
    "event_shape",
]
MAX_SUMMED_OUTCOME = 500  # The upper limit of pmf sums. Every discrete test case has negligible mass above it.


@pytest.fixture(params=list(FAMILIES))
def distribution(request):
    assert request.param in SAMPLE_ARGUMENTS, f"add sample arguments for {request.param}"
    arguments = [
        argument if isinstance(argument, tuple | distributions.Distribution) else constant(argument)
        for argument in SAMPLE_ARGUMENTS[request.param]
    ]
    return build_distribution(request.param, arguments, {})


def compute_multivariate_mass(distribution):
    """Sum or integrate the density over a grid on the free coordinates of a small multivariate distribution."""
    cell_count = 40 if isinstance(distribution, distributions.MultivariateNormal) else 400
    midpoints = (np.arange(cell_count) + 0.5) / cell_count
    if distribution.is_discrete:
        points, cell_volume = [counts for counts in itertools.product(range(6), repeat=3) if sum(counts) == 5], 1
    elif distribution.is_simplex:
        points, cell_volume = [[p, 1 - p] for p in midpoints], 1 / cell_count
    elif len(distribution.event_shape) == 2:
        points, cell_volume = [[[1, r], [r, 1]] for r in 2 * midpoints - 1], 2 / cell_count
    else:
        points, cell_volume = list(itertools.product(20 * midpoints - 10, repeat=2)), (20 / cell_count) ** 2
    x = make_placeholder("x", None, distribution.event_shape)
    values = np.moveaxis(np.array(points, dtype=float), 0, -1)[..., None, :, None]
    return np.exp(evaluate(distribution.log_density(x), {x: values})).sum() * cell_volume


def test_total_mass_is_one_or_the_family_is_declared_improper(distribution):
    low, high = (evaluate_scalar(bound) for bound in distribution.support())
    if not distribution.is_proper:
        assert evaluate_scalar(distribution.log_interval_mass(*distribution.support())) == math.inf
    elif distribution.event_shape:
        assert_allclose(compute_multivariate_mass(distribution), 1, rtol=1e-4)
    elif distribution.is_discrete:
        outcomes = np.arange(low, min(high, MAX_SUMMED_OUTCOME) + 1)
        assert_allclose(np.exp(evaluate_formula(distribution.log_density, outcomes)).sum(), 1, rtol=1e-10)
    else:
        mass = integrate.quad(lambda x: np.exp(evaluate_formula(distribution.log_density, x)).item(), low, high)[0]
        assert_allclose(mass, 1, rtol=1e-7)


def assert_draws_match_distribution(draws, distribution):
    assert evaluate_formula(distribution.is_in_support, draws).all()
    thresholds = np.quantile(draws, np.linspace(0.02, 0.98, 25), method="lower")
    expected = np.exp(evaluate_formula(distribution.log_cdf, thresholds))
    assert_allclose((draws[:, None] <= thresholds).mean(0), expected, rtol=0, atol=MAX_CDF_ERROR)


def test_draws_lie_in_the_support_and_match_the_cdf(distribution):
    if not distribution.is_proper:
        assert np.isnan(draw_samples(distribution, DRAW_COUNT)).all()
    elif not distribution.event_shape:
        assert_draws_match_distribution(draw_samples(distribution, DRAW_COUNT), distribution)
    else:
        draws = distribution.sample(np.random.default_rng(1), evaluate, (*distribution.event_shape, 1, DRAW_COUNT, 1))
        if isinstance(distribution, distributions.LKJ):
            # In two dimensions, (1 + correlation) / 2 is Beta(eta, eta).
            marginal = distributions.Beta(distribution.eta, distribution.eta)
            assert_draws_match_distribution((1 + draws[0, 1].ravel()) / 2, marginal)
        else:
            for index, element_draws in enumerate(draws):
                assert_draws_match_distribution(element_draws.ravel(), distribution.get_element_marginal(index))


def test_map_parameters_preserves_the_declared_properties(distribution):
    visited_nodes = []

    def record_node(node):
        visited_nodes.append(node)
        return node

    mapped = distribution.map_parameters(record_node)
    assert mapped is not distribution
    assert type(mapped) is type(distribution)
    assert visited_nodes == mapped.parameter_nodes == distribution.parameter_nodes
    for name in DECLARED_PROPERTIES:
        assert getattr(mapped, name) == getattr(distribution, name), name


def test_map_parameters_replaces_every_parameter_and_leaves_the_original_unchanged(distribution):
    original_nodes = distribution.parameter_nodes
    mapped = distribution.map_parameters(lambda node: node + 1)
    assert distribution.parameter_nodes == original_nodes
    for mapped_node, original_node in zip(mapped.parameter_nodes, original_nodes, strict=True):
        assert_array_equal(evaluate(mapped_node), evaluate(original_node) + 1)
