"""Test data, and reference computations that use only SciPy and `decimal`."""

from decimal import Decimal

import numpy as np
from scipy import special, stats

from posteriori import benford, examples

BENFORD_PROBABILITIES = np.log10(1 + 1 / np.arange(1, 10))
LEDGER_PATH = str(examples.get_example_file("ledger.csv"))

# Each list holds the observed counts of the first digits 1 to 9 in one test sample.
SMALL_SAMPLE_COUNTS = [9, 6, 4, 3, 2, 2, 2, 1, 1]
MILD_DEVIATION_COUNTS = [280, 170, 130, 150, 70, 60, 55, 45, 40]
EXTREME_DEVIATION_COUNTS = [0, 0, 0, 0, 6, 696, 232, 0, 0]
ALL_COUNTS = [SMALL_SAMPLE_COUNTS, MILD_DEVIATION_COUNTS, EXTREME_DEVIATION_COUNTS]


def screen_counts(counts, **options):
    """Screen amounts whose first digits have the given counts."""
    return benford(np.repeat(np.arange(1, 10), counts), **options)


def integrate_kappa(counts):
    """Return midpoint-rule nodes of kappa with shape (4000, 1), their posterior weights, and the log evidence."""
    kappa = 1e6 ** ((np.arange(4000) + 0.5) / 4000)
    log_likelihoods = stats.dirichlet_multinomial.logpmf(counts, kappa[:, None] * BENFORD_PROBABILITIES, sum(counts))
    log_evidence = special.logsumexp(log_likelihoods) - np.log(len(log_likelihoods))
    return kappa[:, None], special.softmax(log_likelihoods), log_evidence


def get_first_two_digits(value):
    digits = (*Decimal(str(value)).as_tuple().digits, 0)
    return 10 * digits[0] + digits[1]


def list_screened_digits(result):
    """Return the tested digit of every screened amount, in ascending order."""
    return np.repeat(result.digits, result.counts).tolist()
