"""Time one posterior per group (`by=`) against SciPy and a hand-tuned NumPy grid, on simulated data.

python benchmarks/groups.py
"""

import timeit

import numpy as np
from scipy import special, stats

from posteriori import Model

CONJUGATE_MODEL = Model.parse("p ~ Beta(2, 2); k ~ Binomial(n, p)")
LOGIT_NORMAL_MODEL = Model.parse("t ~ Normal(0, 1.5); k ~ Binomial(n, logistic(t))")
REPEAT_COUNT = 5


def measure_best_seconds(function):
    return min(timeit.repeat(function, number=1, repeat=REPEAT_COUNT))


def print_comparison(title, fit_with_posteriori, fit_with_peer):
    """Print the times of two equivalent functions, and the largest difference between their results."""
    max_difference = np.abs(np.array(fit_with_posteriori()) - np.array(fit_with_peer())).max()
    seconds = measure_best_seconds(fit_with_posteriori)
    peer_seconds = measure_best_seconds(fit_with_peer)
    print(
        f"{title}: {seconds * 1e3:.1f} ms against {peer_seconds * 1e3:.1f} ms, {peer_seconds / seconds:.1f}x; "
        f"largest difference {max_difference:.0e}"
    )


def make_conjugate_fits(group_count):
    """Return functions that compute Beta-Binomial means and 95% intervals with posteriori and with SciPy."""
    rng = np.random.RandomState(10)
    trials = rng.randint(10, 1000, group_count)
    successes = rng.binomial(trials, rng.beta(2, 2, group_count))
    data = {"shop": np.arange(group_count), "n": trials, "k": successes}

    def summarize_marginal(marginal):
        return marginal.mean(), *marginal.interval(0.95)

    return (
        lambda: summarize_marginal(CONJUGATE_MODEL.posterior(data, by="shop")["p"]),
        lambda: summarize_marginal(stats.beta(2 + successes, 2 + trials - successes)),
    )


def make_logit_normal_fits(group_count):
    """Return functions that compute the means and sds of the log odds with posteriori and on a fixed grid."""
    rng = np.random.RandomState(11)
    trials = rng.randint(10, 200, group_count)
    successes = rng.binomial(trials, special.expit(rng.normal(0, 1.5, group_count)))

    def fit_with_posteriori():
        data = {"shop": np.arange(group_count), "n": trials, "k": successes}
        posterior = LOGIT_NORMAL_MODEL.posterior(data, by="shop")
        assert posterior.error.max() <= 1e-6
        marginal = posterior["t"]
        return marginal.mean(), marginal.std()

    def fit_on_grid():
        grid = np.linspace(-10, 10, 401)
        log_density = np.outer(successes, grid) - np.outer(trials, np.logaddexp(0, grid)) - grid**2 / 4.5
        weights = np.exp(log_density - log_density.max(axis=1, keepdims=True))
        mean = weights @ grid / weights.sum(axis=1)
        second_moment = weights @ grid**2 / weights.sum(axis=1)
        return mean, np.sqrt(second_moment - mean**2)

    return fit_with_posteriori, fit_on_grid


def main():
    print_comparison(
        "100,000 conjugate groups, means and 95% intervals, against scipy.stats", *make_conjugate_fits(100_000)
    )
    print_comparison(
        "10,000 logit-normal groups, means and sds, against a 401-point grid", *make_logit_normal_fits(10_000)
    )
    for name, make_fits in (("conjugate", make_conjugate_fits), ("logit-normal", make_logit_normal_fits)):
        small_seconds = measure_best_seconds(make_fits(100_000)[0])
        large_seconds = measure_best_seconds(make_fits(1_000_000)[0])
        print(
            f"{name}: 100,000 groups in {small_seconds:.3f} s, a million in {large_seconds:.3f} s "
            f"({large_seconds / small_seconds:.1f} times)"
        )


if __name__ == "__main__":
    main()
