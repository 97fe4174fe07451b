"""Time estimators and hypothesis tests on the bundled examples. The only other library needed is SciPy.

python benchmarks/decisions.py [risk] [million] [--cpu]

LMS is the least mean squares estimator, which is the posterior mean.
"""

import argparse
import math
import time

import numpy as np
from scipy import integrate

from posteriori import Model, examples

INPUT_COUNT = 1_000_000
RISK_REPEAT_COUNT = 30
RULE_REPEAT_COUNT = 3
EXACT_MEETING_MSE = 1 / 3 - math.log(4 / 3)


def parse_example(name):
    return Model.parse(examples.get_example_file(f"{name}.model").read_text(encoding="utf-8"))


def time_call(clock, function, *arguments):
    """Return the seconds that `function(*arguments)` takes, and its result."""
    start = clock()
    result = function(*arguments)
    return clock() - start, result


def compute_mse_with_quad():
    """Compute the LMS risk of the meeting problem by nested `quad`, with the density and limits derived by hand."""

    def joint_pdf(theta, x):
        return 1 / theta  # on x < theta < 1

    def compute_weighted_variance(x):
        """Return the posterior variance given `x`, times the marginal density of `x`."""
        mass, first_moment, second_moment = (
            integrate.quad(lambda theta, power=power: theta**power * joint_pdf(theta, x), x, 1)[0] for power in range(3)
        )
        return second_moment - first_moment**2 / mass if mass else 0.0

    return integrate.quad(compute_weighted_variance, 0, 1)[0]


def compute_mse_with_posteriori(model):
    return model.estimator("theta", given="x").mse()


def time_risk(clock):
    """Print the time and the error of the meeting problem's mean squared error, by SciPy and by posteriori."""
    first_run = time_call(clock, compute_mse_with_posteriori, parse_example("meeting"))
    reused_model = parse_example("meeting")
    quad_runs, new_model_runs, reused_model_runs = [], [], []
    for _ in range(RISK_REPEAT_COUNT):
        quad_runs.append(time_call(clock, compute_mse_with_quad))
        new_model_runs.append(time_call(clock, compute_mse_with_posteriori, parse_example("meeting")))
        reused_model_runs.append(time_call(clock, compute_mse_with_posteriori, reused_model))
    best_runs = {
        "nested quad, density and limits by hand": min(quad_runs),
        "posteriori, from a newly parsed model": min(new_model_runs),
        "posteriori, from a reused model": min(reused_model_runs),
        "posteriori, first call in the process, with its imports": first_run,
    }
    quad_seconds, _ = min(quad_runs)
    print(f"The overall LMS error of the meeting problem (best of {RISK_REPEAT_COUNT}, except the first call)")
    print("| | ms | speedup | absolute error |\n|---|---|---|---|")
    for name, (seconds, mse) in best_runs.items():
        print(f"| {name} | {1e3 * seconds:.2f} | {quad_seconds / seconds:.2f} | {abs(mse - EXACT_MEETING_MSE):.0e} |")


def compute_meeting_lms(x):
    return (1 - x) / -np.log(x)


def compute_signal_lms(x):
    return (np.maximum(4, x - 1) + np.minimum(10, x + 1)) / 2


def make_estimator(example, target, given, rule, **options):
    """Return a function that parses the example and derives the estimator on every call, so that both are timed."""
    return lambda x: parse_example(example).estimator(target, given, rule, **options)(x)


def make_test(example, hypothesis, given, **options):
    """Return a function that parses the example and derives the test on every call, so that both are timed."""
    return lambda x: parse_example(example).test(hypothesis, given, **options)(x)


def build_rule_cases():
    """Return, by case name, a decision rule, its simulated inputs and its closed-form outputs."""
    rng = np.random.default_rng(0)
    delays = rng.random(INPUT_COUNT) * rng.random(INPUT_COUNT)
    readings = rng.uniform(4, 10, INPUT_COUNT) + rng.uniform(-1, 1, INPUT_COUNT)
    heads = rng.integers(0, 11, INPUT_COUNT)
    tosses = rng.random((INPUT_COUNT, 50)) < 0.49
    coins = np.array(["first", "second"])
    coin_data = {"tosses": 10}
    return {
        "meeting, LMS": (make_estimator("meeting", "theta", "x", "lms"), delays, compute_meeting_lms(delays)),
        "meeting, linear": (make_estimator("meeting", "theta", "x", "linear"), delays, (6 * delays + 2) / 7),
        "meeting, test of theta > 0.5": (make_test("meeting", "theta > 0.5", "x"), delays, delays > 0.25),
        "signal, LMS": (make_estimator("signal", "signal", "reading", "lms"), readings, compute_signal_lms(readings)),
        "signal, linear": (make_estimator("signal", "signal", "reading", "linear"), readings, 0.9 * readings + 0.7),
        "coin, LMS": (make_estimator("coin", "p", "heads", "lms", data=coin_data), heads, (heads + 1) / 12),
        "coin, linear": (make_estimator("coin", "p", "heads", "linear", data=coin_data), heads, (heads + 1) / 12),
        "two coins, one toss": (make_test("two_coins", "coin", "head"), tosses[:, 0], coins[1 * tosses[:, 0]]),
        "two coins, 50 tosses": (
            make_test("two_coins", "coin", "head", rows=50),
            tosses,
            coins[1 * (tosses.sum(1) > 24)],
        ),
    }


def time_rules(clock):
    """Print the time of each decision rule on a million inputs, and its error against the closed form."""
    cases = build_rule_cases()
    print(
        f"A million inputs, with the parsing and the derivation of the rule (best of {RULE_REPEAT_COUNT}), "
        "against closed forms"
    )
    print("| | seconds | maximum error, or fraction of wrong decisions |\n|---|---|---|")
    for name, (rule, inputs, expected) in cases.items():
        runs = (time_call(clock, rule, inputs) for _ in range(RULE_REPEAT_COUNT))
        seconds, actual = min(runs, key=lambda run: run[0])
        error = np.abs(actual - expected).max() if expected.dtype == float else (actual != expected).mean()
        print(f"| {name} | {seconds:.3f} | {error:.0e} |")


def main():
    benchmarks = {"risk": time_risk, "million": time_rules}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmarks", nargs="*", metavar="BENCHMARK", help=" or ".join(benchmarks))
    parser.add_argument("--cpu", action="store_true", help="measure CPU time instead of wall time, for a busy machine")
    arguments = parser.parse_args()
    if invalid_names := set(arguments.benchmarks) - set(benchmarks):
        parser.error(f"there is no benchmark {min(invalid_names)}; choose from {', '.join(benchmarks)}")
    clock = time.process_time if arguments.cpu else time.perf_counter
    for name in arguments.benchmarks or benchmarks:
        benchmarks[name](clock)


if __name__ == "__main__":
    main()
