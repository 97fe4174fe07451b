"""Small models that several test modules share."""

import numpy as np

from posteriori import Model

# Given x, the posterior density of theta is proportional to 1 / theta on [x, 1].
NESTED_UNIFORM_MODEL = Model.parse("theta ~ Uniform(0, 1); x ~ Uniform(0, theta)")


def fit_model(text, **data):
    return Model.parse(text).posterior(data)


LOGISTIC_HIERARCHY_TEXT = "t ~ HalfNormal(1); u[g] ~ Normal(0, t); y ~ Bernoulli(logistic(u[g]))"
LOGISTIC_HIERARCHY_DATA = {"g": np.arange(30) % 10, "y": np.random.default_rng(0).integers(2, size=30)}
RANDOM_WALK = np.random.default_rng(0).normal(size=40).cumsum() / 3
