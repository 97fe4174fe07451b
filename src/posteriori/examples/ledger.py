"""Simulated invoices for Benford screening. `ledger.csv` holds `format_csv(simulate())`."""

from __future__ import annotations

import numpy as np

# These amounts are just below an approval limit of 5,000.
ANOMALOUS_AMOUNTS = (4800.0, 4850.0, 4900.0, 4950.0, 4975.0, 4990.0, 4995.0, 4999.0)
ANOMALOUS_VENDOR = "V017"


def draw_conforming_amounts(size: int, rng: np.random.Generator) -> np.ndarray:
    """Draw log-normal amounts, rounded to cents, with a scale large enough to follow Benford's law closely."""
    return np.round(rng.lognormal(6.5, 1.8, size), 2)


def simulate(rows: int = 3000, vendors: int = 40, anomalous_rows: int = 200, seed: int = 0) -> dict[str, np.ndarray]:
    """Simulate a ledger in which one vendor's invoices are clustered below an approval limit.

    Of the `rows` invoices, `anomalous_rows` belong to `ANOMALOUS_VENDOR`, and two fifths of those are clustered. The
    other vendors conform to Benford's law and have very unequal sizes. The columns are invoice, vendor and amount.
    """
    rng = np.random.default_rng(seed)
    conforming_vendors = [name for index in range(1, vendors + 1) if (name := f"V{index:03}") != ANOMALOUS_VENDOR]
    relative_sizes = rng.lognormal(0, 1.3, len(conforming_vendors))
    counts = 1 + rng.multinomial(rows - anomalous_rows - len(conforming_vendors), relative_sizes / relative_sizes.sum())
    labels = np.repeat([ANOMALOUS_VENDOR, *conforming_vendors], [anomalous_rows, *counts])
    clustered_count = 2 * anomalous_rows // 5
    amounts = draw_conforming_amounts(rows, rng)
    amounts[:clustered_count] = rng.choice(ANOMALOUS_AMOUNTS, clustered_count)
    order = rng.permutation(rows)
    return {"invoice": 10_001 + np.arange(rows), "vendor": labels[order], "amount": amounts[order]}


def format_csv(ledger: dict[str, np.ndarray]) -> str:
    lines = (f"{invoice},{vendor},{amount:.2f}\n" for invoice, vendor, amount in zip(*ledger.values()))
    return ",".join(ledger) + "\n" + "".join(lines)
