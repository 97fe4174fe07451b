"""Measure the error rates, power and speed that docs/benford.md reports, on simulated ledgers.

python benchmarks/benford.py [honest] [power] [vendors] [speed] [--repeats N] [--peers PYTHON]
"""

import argparse
import subprocess
import sys
import time
from collections import Counter
from decimal import Decimal
from functools import partial

import numpy as np

import posteriori
from posteriori.analysis.benford import deviation, digit_probabilities
from posteriori.analysis.benford.digits import DIGIT_TESTS, iterate_bin_indices
from posteriori.analysis.benford.screening import MAX_DRAW_COUNT, MIN_DRAW_COUNT
from posteriori.examples import ledger

# Divides --repeats for the excess-digit benchmark, which simulates every amount.
EXCESS_REPEAT_DIVISOR = 10
# Divides --repeats for the vendor-ranking benchmark, which simulates every amount.
VENDOR_REPEAT_DIVISOR = 50

# This is source text, so that the peer's interpreter can simulate the same amounts.
AMOUNTS_EXPRESSION = "np.round(np.random.RandomState(14).lognormal(9, 2, 5_000_000) + 0.1, 2)"
TIMING_SCRIPT = """
import time, numpy as np, {module}
amounts, times = {amounts}, []
for _ in range(6):
    start = time.{clock}()
    {statement}
    times.append(time.{clock}() - start)
print(times[0], np.median(times[1:]))
"""


def simulate_verdict_rates(digits, true_probabilities, row_count, ledger_count):
    """Return the percentage of simulated ledgers that receive each verdict.

    A verdict depends only on the digit counts, so each ledger is one multinomial draw.
    """
    test = DIGIT_TESTS[digits]
    rng = np.random.default_rng([row_count, len(true_probabilities)])
    digit_counts = rng.multinomial(row_count, true_probabilities, ledger_count)
    posteriors = digit_probabilities.DigitProbabilityPosterior.fit_batch(test, digit_counts)
    marginals = deviation.sample_until_verdicts_stable(posteriors, test.threshold, MIN_DRAW_COUNT, MAX_DRAW_COUNT, rng)
    verdict_counts = Counter(deviation.get_verdict(marginal.sf(test.threshold)) for marginal in marginals)
    return {
        verdict: 100 * verdict_counts[verdict] / ledger_count for verdict in (deviation.DEPARTS, deviation.CONFORMS)
    }


def measure_false_positives(repeat_count):
    """Print the verdict rates of ledgers whose digits follow Benford's law exactly."""
    print("Honest ledgers: % flagged / % conforming, for", ", ".join(test.name for test in DIGIT_TESTS.values()))
    for row_count in (30, 100, 300, 1000, 3000, 20_000, 1_000_000, 10_000_000):
        cells = []
        for digits, test in DIGIT_TESTS.items():
            rates = simulate_verdict_rates(digits, test.expected, row_count, repeat_count)
            cells.append("{departs:.1f} / {conforms:.1f}".format(**rates))
        print(f"| {row_count:,} |", " | ".join(cells), "|")


def measure_power(repeat_count):
    """Print how often several kinds of departure from Benford's law are detected."""
    print("Uniform first digits: % flagged")
    for row_count in (50, 100, 500):
        rates = simulate_verdict_rates(1, np.full(9, 1 / 9), row_count, repeat_count)
        print(f"| {row_count} | {rates['departs']:.1f} |")

    print("10% of amounts replaced by amounts with a leading 4 (true deviation 0.020): % reported as conforming")
    probabilities = 0.9 * DIGIT_TESTS[1].expected + 0.1 * (np.arange(1, 10) == 4)
    for row_count in (100, 300, 1000):
        rates = simulate_verdict_rates(1, probabilities, row_count, repeat_count)
        print(f"| {row_count} | {rates['conforms']:.1f} |")

    print("Excess amounts in 4,800 to 4,999: % flagged by the first digit / the first two, at 200, 1,000, 20,000 rows")
    for fraction in (0.02, 0.05, 0.1, 0.2, 0.4):
        probabilities_by_test = {digits: (1 - fraction) * DIGIT_TESTS[digits].expected for digits in (1, 2)}
        probabilities_by_test[1][4 - 1] += fraction
        probabilities_by_test[2][[48 - 10, 49 - 10]] += fraction / 2
        cells = []
        for row_count in (200, 1000, 20_000):
            flagged_rates = [
                simulate_verdict_rates(digits, probabilities, row_count, repeat_count)["departs"]
                for digits, probabilities in probabilities_by_test.items()
            ]
            cells.append(" / ".join(f"{rate:.0f}" for rate in flagged_rates))
        print(f"| {fraction:.0%} |", " | ".join(cells), "|")

    print("The same amounts: % of ledgers in which 48 or 49 is reported in excess")
    rng = np.random.default_rng(0)
    ledger_count = max(repeat_count // EXCESS_REPEAT_DIVISOR, 1)
    for fraction, row_count in ((0.02, 1000), (0.02, 20_000), (0.05, 1000)):
        detection_count = 0
        for _ in range(ledger_count):
            is_anomalous = rng.random(row_count) < fraction
            amounts = np.where(is_anomalous, rng.uniform(4800, 5000, row_count), 10 ** rng.uniform(1, 5, row_count))
            detection_count += bool({48, 49} & {*posteriori.benford(amounts, digits=2).excess})
        print(f"| {fraction:.0%} of {row_count:,} | {100 * detection_count / ledger_count:.0f} |")


def measure_vendor_ranking(repeat_count):
    """Print how often the one anomalous vendor among 1,000 ranks first, and how many others are flagged."""
    ledger_count = max(repeat_count // VENDOR_REPEAT_DIVISOR, 1)
    first_by_posterior_count = first_by_mad_count = false_positive_count = 0
    start = time.perf_counter()
    for seed in range(ledger_count):
        ranking = posteriori.benford(ledger.simulate(100_000, 1000, seed=seed), "amount", by="vendor").ranking
        first_by_posterior_count += ranking[0].label == ledger.ANOMALOUS_VENDOR
        first_by_mad_count += max(ranking, key=lambda group: group.mad).label == ledger.ANOMALOUS_VENDOR
        false_positive_count += sum(
            group.verdict == deviation.DEPARTS and group.label != ledger.ANOMALOUS_VENDOR for group in ranking
        )
    seconds_per_ledger = (time.perf_counter() - start) / ledger_count
    print(
        f"Of {ledger_count} ledgers of 1,000 vendors, the anomalous one ranks first in {first_by_posterior_count} "
        f"({first_by_mad_count} by observed deviation)."
    )
    print(
        f"Honest vendors flagged: {false_positive_count} of {999 * ledger_count:,}. "
        f"{seconds_per_ledger:.1f} s per ledger."
    )


def time_in_subprocess(python, module, statement, clock_name):
    """Return the seconds of the first run of `statement` in a new process, and the median of five more runs."""
    script = TIMING_SCRIPT.format(module=module, amounts=AMOUNTS_EXPRESSION, statement=statement, clock=clock_name)
    # -P keeps this file from shadowing the `benford` module of benford_py.
    output = subprocess.check_output([python, "-P", "-c", script], text=True)
    return np.array(output.split()[-2:], float)


def count_digit_mismatches(amounts):
    """Count the amounts whose first two digits differ from those that the `decimal` module gives."""
    mismatch_count = 0
    for row_slice, bins in iterate_bin_indices(amounts):
        decimal_digits = ((*Decimal(repr(amount)).as_tuple().digits, 0) for amount in amounts[row_slice].tolist())
        expected = [10 * digits[0] + digits[1] for digits in decimal_digits]
        mismatch_count += np.count_nonzero(10 + DIGIT_TESTS[2].get_digit_indices(bins) != expected)
    return mismatch_count


def measure_speed(peer_python, clock_name):
    """Print the time to screen five million amounts, compared with benford_py, and verify the extracted digits."""
    statement = "r = posteriori.benford(amounts, digits=2); r.verdict"
    seconds = time_in_subprocess(sys.executable, "posteriori", statement, clock_name)
    print(
        "Five million amounts, first two digits, to the verdict: first call {:.3f} s, later {:.3f} s".format(*seconds)
    )
    if peer_python:
        statement = "benford.first_digits(amounts, digs=2, decimals=2, verbose=False, show_plot=False)"
        peer_seconds = time_in_subprocess(peer_python, "benford", statement, clock_name)
        template = "benford_py: {:.3f} s and {:.3f} s; posteriori / benford_py: {:.2f} and {:.2f}"
        print(template.format(*peer_seconds, *seconds / peer_seconds))
    print(f"Digits that differ from the decimal module's: {count_digit_mismatches(eval(AMOUNTS_EXPRESSION))}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmarks", nargs="*", metavar="honest|power|vendors|speed")
    parser.add_argument("--repeats", type=int, default=50, help="simulated ledgers per rate; the docs use 1000")
    parser.add_argument("--peers", metavar="PYTHON", help="an interpreter that has benford_py")
    parser.add_argument("--cpu", action="store_true", help="measure CPU time instead of wall time, for a busy machine")
    arguments = parser.parse_args()
    benchmarks = {
        "honest": partial(measure_false_positives, arguments.repeats),
        "power": partial(measure_power, arguments.repeats),
        "vendors": partial(measure_vendor_ranking, arguments.repeats),
        "speed": partial(measure_speed, arguments.peers, "process_time" if arguments.cpu else "perf_counter"),
    }
    for name in arguments.benchmarks or benchmarks:
        benchmarks[name]()


if __name__ == "__main__":
    main()
