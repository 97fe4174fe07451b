"""Tests that a model beyond a size limit raises an error in little memory, and that one within the limits is fitted."""

import tracemalloc

import pytest

from posteriori import Model, PosterioriError

NORMAL_PRIOR = "a ~ Normal(0, 1)\n"


def repeat_statement(template, count):
    """Return `count` lines of `template`, with `{i}` set to the line index and `{next}` to the index after it."""
    return "".join(template.format(i=i, next=i + 1) + "\n" for i in range(count))


def make_coupled_bernoulli_model(count, extra_terms=""):
    """Return a model in which one observation depends on the sum of `count` Bernoulli variables."""
    return (
        repeat_statement("z{i} ~ Bernoulli(0.5)", count)
        + f"y ~ Normal({'+'.join(f'z{i}' for i in range(count))}{extra_terms}, 1)"
    )


# Maps a case name to the model text and a pattern that the error message must match.
OVERSIZED_MODELS = {
    "text": (NORMAL_PRIOR + "#" * 1_000_000, "limit is 1,000,000"),
    "vector": ("b[10^9] ~ Normal(0, 1)", "from 1 to 1,000,000"),
    "matrix": ("b[10^5, 10^5] ~ Normal(0, 1)", "limit is 1,000,000"),
    "product": ("b[10^5, 1] ~ Normal(0, 1); c[1, 10^5] ~ Normal(0, 1); d = b @ c", "limit is 1,000,000"),
    "correlations": ("R ~ LKJ(900, 1)", "limit for LKJ is 100"),
    "doubled list": (NORMAL_PRIOR + "b0 = [1, 2]\n" + repeat_statement("b{next} = [b{i}, b{i}]", 50), "limit is 16"),
    "axes": (f"b[{'1,' * 70}] ~ Normal(0, 1)", "limit is 16"),
    "brackets": (NORMAL_PRIOR + "b = " + "(" * 10_000 + "a" + ")" * 10_000, "100 deep"),
    "signs": (NORMAL_PRIOR + "b = " + "-" * 10_000 + "a", "100 deep"),
    "indices": (NORMAL_PRIOR + "b = [a]" + "[0]" * 2000, "too many operations"),
    "conditions": (NORMAL_PRIOR + "require " + " and ".join(f"a > -{i}" for i in range(2000)), "too many operations"),
    "distributions": ("b ~ " + "Truncated(" * 60 + "Normal(0, 1)" + ", lower=0)" * 60, "6 deep"),
    "power tower as a mean": ("b ~ Normal(9^9^9, 1)", "must be finite"),
    "power tower as a size": ("b[9^9^9] ~ Normal(0, 1)", "size is inf"),
    "coupled states": (make_coupled_bernoulli_model(60), "1.15e.18 or more non-negligible terms"),
    "coupled states and a number": (NORMAL_PRIOR + make_coupled_bernoulli_model(60, " + exp(a)"), "limit is 200,000"),
    "coupled vector": ("b[60] ~ Bernoulli(0.5); y ~ Normal(sum(b), 1)", "or more non-negligible terms"),
    "wide count": ("k ~ DiscreteUniform(0, 10^15); y ~ Normal(sin(k), 1)", "limit is 30,000,000"),
    "sampled latents": ("b[300000] ~ Gamma(2, 1); y ~ Normal(sum(b), 1)", "limit is 200,000"),
}
# Invalid models found by benchmarks/fuzz.py. Maps a case name to the model text and the expected error pattern.
MALFORMED_MODELS = {
    "no mass": ("a ~ Density(a >= 2, 0, 1); y ~ Mixture([a, 1 - a], [1, LogNormal(0, 1)])", "a"),
    "pi as a size": ("a[pi] ~ Bernoulli(0.3); y ~ Exponential([1, 2][a])", "size is 3.14"),
    "always out of range": ("a ~ DiscreteUniform(2, 2); y ~ Binomial(3, a)", "can be 2"),
}


@pytest.mark.parametrize("name", [*OVERSIZED_MODELS, *MALFORMED_MODELS])
def test_error_names_the_limit_and_takes_little_memory(name):
    text, message = (OVERSIZED_MODELS | MALFORMED_MODELS)[name]
    tracemalloc.start()
    try:
        with pytest.raises(PosterioriError, match=message):
            Model.parse(text).posterior({"y": [0.0, 1.0]} if "y ~" in text else {})
        assert tracemalloc.get_traced_memory()[1] < 100e6
    finally:
        tracemalloc.stop()


def test_sum_of_ten_thousand_terms_is_fitted():
    posterior = Model.parse(NORMAL_PRIOR + f"y ~ Normal({'+'.join('a' * 10_000)}, 1)").posterior(y=2)
    assert posterior["a"].mean() == pytest.approx(2e4 / (1 + 1e8), rel=1e-9)


def test_product_of_thousands_of_factors_is_fitted():
    long_text, short_text = (f"r ~ LogNormal(0, 1); y ~ Exponential(r{factor})" for factor in (" * 2 / 2" * 1000, ""))
    actual, expected = (Model.parse(text).posterior(y=2)["r"].mean() for text in (long_text, short_text))
    assert actual == pytest.approx(expected, rel=1e-6)


def test_shared_subexpressions_are_not_expanded():
    text = "m0 ~ Normal(0, 1e-12)\n" + repeat_statement("m{next} = m{i} + m{i}", 40) + "b = softmax([m40, 0])"
    assert Model.parse(text).posterior()["b[0]"].mean() == pytest.approx(0.5, abs=1e-6)


def test_vector_of_a_million_elements_is_allowed():
    assert Model.parse("b[10^6] ~ Normal(3, 1)").posterior()["b[-1]"].mean() == 3
