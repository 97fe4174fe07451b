"""Tests of which rows are skipped as summaries, which raise, and which are data, in entire files and in chunks."""

import gzip
import io
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from posteriori import DataError, Model
from posteriori.data import chunks, read
from posteriori.data.chunking import MIN_CHUNK_BYTES, read_incrementally
from posteriori.data.options import ReadOptions, SourceWithOptions
from posteriori.data.table_cleanup import RawTable
from tests.data.builders import make_workbook, read_text

pytestmark = pytest.mark.usefixtures("reader_backend")

VALUES = [10, 23, 31, 47]
SALES = "region,x\nA,10\nB,23\nC,31\nD,47\n"
DATED_SALES = "day,region,x\n2024-01-01,A,10\n2024-01-02,B,23\n2024-01-03,C,31\n2024-01-04,D,47\n"
SALES_WITH_SUBTOTALS = "region,x\nA,10\nA,23\n,33\nB,31\nB,47\n,78\n"
SALES_WITH_LABELED_SUBTOTALS = SALES_WITH_SUBTOTALS.replace("\n,", "\nSubtotal,")


def read_with_policy(content, policy):
    return read(io.BytesIO(content.encode()), summary_rows=policy)


def format_rows(rows):
    return "".join(f"{label},{value}\n" for label, value in rows)


@pytest.mark.parametrize("policy", [None, "skip", "keep"])
@pytest.mark.parametrize(
    "content",
    [
        *(f"{SALES}{label},111\n" for label in ["Total", "Sum of sales", "YTD", "Gesamtergebnis", "Net total (EUR)"]),
        SALES + "Total,111\nAverage,27.75\nMax,47\nCount,4\n",
        SALES + "\nN,4\nMean,27.75\nSD,15.5\n",
        SALES.replace("A,", "Total,111\nA,"),
        DATED_SALES + ",Average,27.75\n",
        DATED_SALES + "Median,,27\n",
        DATED_SALES + "2024-01-31,Total,111\n",
        "region,shop,x\nA,a,10\nA,b,23\n,Total,33\nB,a,31\nB,b,47\n,Total,78\n",
        "region,x\nA,10\nA,23\nTotal,33\nAverage,16.5\nB,31\nB,47\nTotal,78\nAverage,39\n",
        "region,x\nTotal,33\nA,10\nA,23\nTotal,78\nB,31\nB,47\n",
        SALES_WITH_LABELED_SUBTOTALS,
        SALES_WITH_LABELED_SUBTOTALS + "Grand total,111\n",
    ],
)
def test_unambiguous_total_and_statistic_rows_are_skipped_with_a_note(content, policy):
    table = read_with_policy(content, policy)
    assert_array_equal(table.numbers("x"), VALUES)
    assert [note.split()[0] for note in table.notes] == ["skipped"]


@pytest.mark.parametrize(
    ("content", "message", "kept_values"),
    [
        (SALES + "Total,99\n", "line 6 .*'Total'.* not the sum", [*VALUES, 99]),
        (SALES + "Transactions Total,0\n", "line 6 .* not the sum", [*VALUES, 0]),
        (SALES + "Total,99\nAverage,27\n", "line 6 .* not the sum", [*VALUES, 99, 27]),
        (SALES + "Yhteensä,111\n", "line 6 .*'Yhteensä'.* equals the sum", [*VALUES, 111]),
        (SALES + "All,111\nMean,27.75\n", "line 6 .*'All'", [*VALUES, 111, 27.75]),
        (SALES + "All,27.75\n", "line 6 .*'All'.* the mean", [*VALUES, 27.75]),
        (
            SALES_WITH_SUBTOTALS.replace(",33", "Average,16.5").replace(",78", "Average,39"),
            "line 4",
            [10, 23, 16.5, 31, 47, 39],
        ),
        ("g,n,x\nA,a,10\nA,b,23\nA,Mean,17\nB,a,31\nB,b,47\nB,Mean,39\n", "line 4", [10, 23, 17, 31, 47, 39]),
        (
            "g,n,x\nA,a,10\nA,b,23\nA,Min,10\nA,Max,23\nB,a,31\nB,b,47\nB,Min,31\nB,Max,47\n",
            "line 4",
            [10, 23, 10, 23, 31, 47, 31, 47],
        ),
        ("g,n,x\nA,a,10\nA,b,23\nA,Total,33\nB,a,31\nB,b,47\nB,Total,78\n", "line 4", [10, 23, 33, 31, 47, 78]),
        (SALES + ",111\n", "line 6 .* no label", [*VALUES, 111]),
        ("x\n10\n23\n31\n47\n111\n", "line 6 .* no label", [*VALUES, 111]),
        (SALES + "Average,27.75\n", "line 6 .*'Average'", [*VALUES, 27.75]),
        (SALES + "Mean,27.75\nSD,15.5\n", "line 6 .*'Mean'", [*VALUES, 27.75, 15.5]),
        (SALES.replace("C,", "Max,5\nC,"), "line 4 .*'Max'", [10, 23, 5, 31, 47]),
        (DATED_SALES + "2024-01-05,Average,5\n", "line 6 .*'Average'", [*VALUES, 5]),
        (SALES + "Total,111\nTarget,500\nE,1\n", "line 6 .* more rows follow", [*VALUES, 500, 1]),
        (SALES_WITH_SUBTOTALS, "line 4 .* no label", [10, 23, 33, 31, 47, 78]),
        (SALES_WITH_SUBTOTALS + "Total,111\n", "line 4 .* no label", [10, 23, 33, 31, 47, 78]),
        (SALES_WITH_SUBTOTALS + ",111\n", "line 4 .* no label", [10, 23, 33, 31, 47, 78, 111]),
        (SALES_WITH_SUBTOTALS.removesuffix(",78\n"), "line 4 .* no label", [10, 23, 33, 31, 47]),
        (SALES_WITH_LABELED_SUBTOTALS + ",111\n", "line 8 .* no label", [*VALUES, 111]),
    ],
)
def test_ambiguous_row_raises_unless_the_option_is_given(content, message, kept_values):
    with pytest.raises(DataError, match=f'(?s){message}.*summary_rows="skip".*summary_rows="keep"'):
        read_text(content)
    for policy, expected in [("skip", VALUES), ("keep", kept_values)]:
        table = read_with_policy(content, policy)
        assert_array_equal(table.numbers("x"), expected)
        assert table.notes[-1].endswith(f'summary_rows="{policy}"')


@pytest.mark.parametrize("policy", [None, "skip"])
@pytest.mark.parametrize(
    "rows",
    [
        [(";", 4850), (";", 4839810282256), (";", 4839810291953)],
        [("a", 0.731058579), ("a", 1e-9), ("a", 0.731058579)],
        [("a", 58), ("b", 75), ("c", 0), ("d", 100), ("e", 233)],
        [("a", 10), ("b", 20), ("c", 30), ("d", 39), ("e", 99)],
        [("a", 2**exponent) for exponent in range(50)],
        [("Average", 3), ("Poor", 1), ("average", 4)],
        [("Poor", 1), ("Average", 2), ("Good", 3)] * 3,
        [("a", 1), ("b", 3), ("Average", 2), ("a", 5), ("b", 7), ("Average", 9)],
        [("a", 1), ("b", 3), ("All", 7)],
        [("N", 4), ("SE", 9), ("SD", 2), ("Mean Girls", 3), ("Totally", 18), ("N", 1)],
        [("a", 1), ("", 7), ("b", 2), ("", 4), ("c", 3)],
    ],
)
def test_data_rows_are_kept_without_a_note(rows, policy):
    table = read_with_policy("g,x\n" + format_rows(rows), policy)
    assert_array_equal(table.numbers("x"), [value for _, value in rows])
    assert not table.notes


@pytest.mark.parametrize(
    ("content", "expected", "expected_with_skip"),
    [
        ("g,x\na,17\na,45\nSubtotal,99\nb,17\nb,45\nSubtotal,62\n", [17, 45, 99, 17, 45], [17, 45, 17, 45]),
        ("g,x\na,170\nb,450\n,620\n", [170, 450, 620], [170, 450]),
    ],
)
def test_unlikely_summary_is_kept_with_a_note_unless_skip_is_given(content, expected, expected_with_skip):
    table = read_text(content)
    assert_array_equal(table.numbers("x"), expected)
    assert table.notes[-1].startswith("kept line 4")
    assert_array_equal(read_with_policy(content, "skip").numbers("x"), expected_with_skip)


@pytest.mark.parametrize("margin", [4, 1.33])
def test_short_margin_with_zero_and_missing_terms_raises(margin):
    with pytest.raises(DataError, match="line 6 .*'All'"):
        read_text(f"g,x\na,1\nb,0\nc,\nd,3\nAll,{margin}\n")


def test_inner_label_that_is_not_the_statistic_is_data():
    content = "g,n,x\nA,a,10\nA,Total,23\nB,Max,5\nB,b,47\nTotal,,85\n"
    assert_array_equal(read_text(content).numbers("x"), [10, 23, 5, 47])


def test_skip_keeps_a_recurring_label():
    content = "g,x\nAverage,3\nPoor,1\n\nAverage,4\nTotal,99\n"
    assert_array_equal(read_with_policy(content, "skip").numbers("x"), [3, 1, 4])


def test_no_row_with_another_label_or_none_is_dropped_by_default():
    rng = np.random.default_rng(0)
    error_count = 0
    for _ in range(300):
        values = (rng.lognormal(0, 1, rng.integers(2, 12)) * 10.0 ** rng.integers(0, 10)).round(rng.choice([0, 2]))
        for index in rng.integers(1, len(values), rng.integers(0, 3)):
            values[index] = values[rng.integers(index) : index].sum().round(2)
        content = "g,x\n" + format_rows(zip(rng.choice(["a", "b", "All", ";", ""], len(values)), values))
        assert_array_equal(read_with_policy(content, "keep").numbers("x"), values)
        try:
            assert_array_equal(read_text(content).numbers("x"), values)
        except DataError as error:
            assert "summary_rows" in str(error)
            error_count += 1
    assert 0 < error_count < 150


def test_option_applies_to_a_workbook_and_the_table_is_accepted_as_data():
    content = make_workbook([["rating", "y"], ["Poor", 2], ["Good", 6], ["Average", 7]])
    model = Model.parse("m ~ Flat(); y ~ Normal(m, 1)")
    with pytest.raises(DataError, match="row 4 .*'Average'"):
        model.posterior(io.BytesIO(content))
    assert model.posterior(read(io.BytesIO(content), summary_rows="skip"))["m"].mean() == pytest.approx(4)


def test_invalid_option_raises():
    with pytest.raises(DataError, match="summary_rows is 'drop'"):
        read({"x": [1]}, summary_rows="drop")


AMOUNTS = np.random.default_rng(0).integers(1, 900, 6000)
LEDGER = format_rows(("shop", amount) for amount in AMOUNTS)


def format_blocks(label, block_length, statistic=np.sum):
    blocks = AMOUNTS.reshape(-1, block_length)
    return "".join(
        format_rows([*(("shop", amount) for amount in block), (label, statistic(block))]) for block in blocks
    )


def get_outcome(read_tables):
    """Return the values of x in all tables, or the message of the `DataError`."""
    try:
        return [value for table in read_tables() for value in table.numbers("x").tolist()]
    except DataError as error:
        return str(error)


# Maps a case name to the rows below the header, and the expected row count or the prefix of the error message.
LONG_FILES = {
    "total": (f"{LEDGER}Total,{AMOUNTS.sum()}\nMax,899\n", 6000),
    "leading total": (f"Total,{AMOUNTS.sum()}\n{LEDGER}", 6000),
    "incorrect total": (f"{LEDGER}Total,5\n", "line 6002"),
    "total with another label": (f"{LEDGER}Razem,{AMOUNTS.sum()}\n", "line 6002"),
    "large last value": (f"{LEDGER}shop,{AMOUNTS.sum() + 1}\n", 6001),
    "subtotals": (format_blocks("Subtotal", 40), 6000),
    "subtotals and another label": (f"{format_blocks('Subtotal', 3000)}All,{AMOUNTS.sum()}\n", "line 6004"),
    "short unlabeled subtotals": (format_blocks("", 3), "line 5"),
    "long unlabeled subtotals": (format_blocks("", 3000), "line 3002"),
    "group means": (format_blocks("Average", 40, np.mean), "line 42"),
    "means of long groups": (format_blocks("Average", 3000, np.mean), "line 3002"),
    "margin of means": (f"{LEDGER}All,{AMOUNTS.mean():.2f}\n", "line 6002"),
    "missing labels": (LEDGER.replace("shop,1", ",1"), 6000),
    "label that recurs in the last chunk": (f"Average,1\n{LEDGER}Average,2\n", 6002),
    "label that does not recur": (f"Average,1\n{LEDGER}", "line 2"),
}


@pytest.mark.parametrize(("rows", "expected"), LONG_FILES.values(), ids=LONG_FILES)
def test_outcome_does_not_depend_on_the_chunk_size(rows, expected):
    data = f"g,x\n{rows}".encode()
    for policy in (None, "skip"):
        outcome = get_outcome(lambda policy=policy: [read(io.BytesIO(data), summary_rows=policy)])
        if isinstance(expected, int):
            assert len(outcome) == expected
        elif policy:
            assert outcome == AMOUNTS.tolist()
        else:
            assert outcome.startswith(f"{expected} of")
        unseekable_stream = SimpleNamespace(read=io.BytesIO(gzip.compress(data)).read)
        for stream, size in [(io.BytesIO(data), MIN_CHUNK_BYTES), (unseekable_stream, 25_000)]:
            tables = chunks(stream, size=size, summary_rows=policy)
            assert get_outcome(lambda tables=tables: tables) == outcome


@pytest.mark.parametrize("name", ["missing labels", "no candidates"])
def test_file_without_summaries_is_parsed_once(name, monkeypatch):
    parsed_chunks = []
    drop_layout_rows = RawTable.drop_layout_rows
    monkeypatch.setattr(RawTable, "drop_layout_rows", lambda self: parsed_chunks.append(self) or drop_layout_rows(self))
    rows = LONG_FILES.get(name, [LEDGER])[0]
    tables = list(chunks(io.BytesIO(f"g,x\n{rows}".encode()), size=MIN_CHUNK_BYTES))
    assert len(tables) == len(parsed_chunks) > 1


def test_incremental_read_keeps_running_sums_and_the_policy_across_lines():
    def read_lines(content, policy):
        lines = iter(content.encode().splitlines(keepends=True))
        stream = SimpleNamespace(read1=lambda size: next(lines, b""))
        source = SourceWithOptions(stream, ReadOptions(summary_rows=policy))
        return get_outcome(lambda: (table for table, _ in read_incrementally(source)))

    assert read_lines(SALES_WITH_LABELED_SUBTOTALS, None) == VALUES
    assert read_lines(SALES + "Average,5\n", None).startswith("line 6")
    assert read_lines(SALES + "Average,5\n", "keep") == [*VALUES, 5]
