"""Tests of the pooling and the ranking of groups."""

import numpy as np

from posteriori import benford
from posteriori.examples import ledger
from tests.analysis.benford.references import SMALL_SAMPLE_COUNTS


def test_fraudulent_vendor_ranks_first_and_the_estimate_of_a_small_group_is_shrunk():
    result = benford(ledger.simulate(20_000, 1000), "amount", by="vendor")
    departing_labels = [group.label for group in result.ranking if group.verdict == "departs"]
    assert departing_labels == result.groups[:1] == [ledger.ANOMALOUS_VENDOR]
    noisiest = max(result.ranking, key=lambda group: group.mad)
    assert noisiest.n < 5
    assert noisiest.departure < result.group(noisiest.label).departure.mean() / 3


def test_small_group_stays_undecided_when_all_other_groups_depart():
    amounts = np.append(np.repeat(np.arange(1, 10), 400), 7)
    result = benford({"amount": amounts, "vendor": np.arange(len(amounts)) // 100}, "amount", by="vendor")
    assert result.ranking[-1].n == 1
    assert result.ranking[-1].verdict == "too few to tell"


def test_single_group_is_not_pooled():
    amounts = np.repeat(np.arange(1, 10), SMALL_SAMPLE_COUNTS)
    result = benford({"amount": amounts, "vendor": ["a"] * 30}, "amount", by="vendor")
    [group] = result.ranking
    assert abs(group.departure - result.departure.mean()) < 2 * group.error * group.sd
