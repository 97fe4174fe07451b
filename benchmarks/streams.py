"""Benchmark sequential updating and streaming input, on simulated data.

    python benchmarks/streams.py [speed] [million] [kills] [large] [--peers PYTHON]

speed    Time one conjugate update against filterpy.
million  Check that a million updates use constant memory and agree with a batch fit.
kills    Check that killing `posteriori update` never corrupts the saved posterior.
large    Measure the time and memory of a fit to a large CSV file.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
import timeit
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np

from posteriori import Model, PosterioriError, load

NORMAL_MODEL = "mu ~ Normal(0, 10); x ~ Normal(mu, 1)"
# Prior precision (1 / variance) of mu in NORMAL_MODEL.
PRIOR_PRECISION = 0.01
CLI_COMMAND = [sys.executable, "-m", "posteriori"]
QUERIED_UPDATE_COUNT = 1000  # A query costs far more than an update, so fewer are timed.
STREAM_ROW_COUNT = 10**6
KILL_COUNT = 100
POLL_INTERVAL_SECONDS = 0.0002
# Longest delay between the creation of the temporary file and the kill.
MAX_KILL_DELAY_SECONDS = 0.004
# Absolute tolerance on the sum of the saved rows: above rounding error, and far below one row's contribution.
SUM_ATOL = 1e-3
FILTERPY_SCRIPT = """
import json, sys, timeit
from filterpy.kalman import KalmanFilter

def run_filter():
    kalman_filter = KalmanFilter(1, 1)
    kalman_filter.H[:], kalman_filter.P[:] = 1, 100
    for x in observations:
        kalman_filter.update(x)
    return kalman_filter.x.item()

observations = json.load(sys.stdin)
print(min(timeit.repeat(run_filter, number=1, repeat=3)) / len(observations), run_filter())
"""


def get_child_peak_megabytes():
    """Return the largest peak resident size among finished child processes."""
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def run_updates(observations, query_every_update):
    """Update the prior with one observation at a time, and return the final posterior mean."""
    posterior = Model.parse(NORMAL_MODEL).posterior()
    for x in observations:
        posterior = posterior.update(x=x)
        if query_every_update:
            posterior["mu"].mean()
    return posterior["mu"].mean()


def measure_seconds_per_update(observations, query_every_update):
    seconds = timeit.repeat(lambda: run_updates(observations, query_every_update), number=1, repeat=3)
    return min(seconds) / len(observations)


def time_updates(peer_python):
    observations = np.random.RandomState(12).normal(3, 1, 10_000).tolist()
    update_seconds = measure_seconds_per_update(observations, query_every_update=False)
    query_seconds = measure_seconds_per_update(observations[:QUERIED_UPDATE_COUNT], query_every_update=True)
    print(f"One update of {len(observations):,}, including parsing and the final mean: {update_seconds * 1e6:.1f} us")
    print(f"One update and its mean: {query_seconds * 1e6:.0f} us")
    if peer_python:
        output = subprocess.check_output(
            [peer_python, "-c", FILTERPY_SCRIPT], input=json.dumps(observations), text=True
        )
        peer_seconds, peer_mean = map(float, output.split())
        print(
            f"filterpy: {peer_seconds * 1e6:.1f} us, {peer_seconds / update_seconds:.1f}x the first, "
            f"{peer_seconds / query_seconds:.3f}x the second"
        )
        print(f"The means differ by {abs(peer_mean - run_updates(observations, query_every_update=False)):.0e}")


def check_long_streams():
    """Print the time, the memory growth and the difference from a batch fit of a million single-row updates."""
    rng = np.random.default_rng(0)
    trials = rng.integers(1, 50, STREAM_ROW_COUNT)
    x = rng.normal(5, 2, STREAM_ROW_COUNT)
    streams = [
        ("mu", NORMAL_MODEL, {"x": x}),
        ("p", "p ~ Beta(2, 2); k ~ Binomial(n, p)", {"k": rng.binomial(trials, 0.3), "n": trials}),
        ("b", "a ~ Normal(0, 9); b ~ Normal(0, 9); y ~ Normal(a + b * x, 1)", {"x": x, "y": rng.normal(1 + 2 * x)}),
    ]
    for parameter, text, data in streams:
        model = Model.parse(text)
        posterior = model.posterior()
        allocation_counts = []
        start = time.perf_counter()
        for row_indices in np.split(np.arange(STREAM_ROW_COUNT), 10):
            for row in zip(*(column[row_indices].tolist() for column in data.values())):
                posterior = posterior.update(dict(zip(data, row)))
            posterior[parameter].mean()
            allocation_counts.append(sys.getallocatedblocks())
        seconds = time.perf_counter() - start
        marginal = posterior[parameter]
        batch_posterior = model.posterior(data)
        ratios = [
            marginal.mean() / batch_posterior[parameter].mean(),
            marginal.std() / batch_posterior[parameter].std(),
            posterior.log_evidence / batch_posterior.log_evidence,
        ]
        print(f"{text}\n  a million updates in {seconds:.1f} s; rows kept: {posterior.keeps_rows}")
        print(f"  allocated blocks after 200,000 and after all: {allocation_counts[1]:,}, {allocation_counts[-1]:,}")
        template = "  relative difference from the batch fit: mean {:.0e}, sd {:.0e}, log evidence {:.0e}"
        print(template.format(*np.abs(np.subtract(ratios, 1))))


def check_crash_safety():
    """Kill `posteriori update` repeatedly, and exit with an error unless the file holds the old or the new posterior.

    Half of the kills come at a random time, and half just after the temporary file appears.
    """
    rng = np.random.default_rng(0)
    outcome_counts = Counter()
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "x.posterior")
        temporary_path = Path(directory, ".x.posterior.partial")
        row_count, expected_sum, new_value = 200_000, 200_000.0, 7
        Model.parse(NORMAL_MODEL).posterior(x=np.ones(row_count)).save(path, rows=True)
        command = [*CLI_COMMAND, "update", path, "--set", f"x={new_value}"]
        start = time.perf_counter()
        subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
        command_seconds = time.perf_counter() - start
        row_count += 1
        expected_sum += new_value

        while outcome_counts["kills"] < KILL_COUNT:
            temporary_path.unlink(missing_ok=True)
            should_wait_for_write = outcome_counts["kills"] % 2 == 1
            with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
                while should_wait_for_write and not temporary_path.exists() and process.poll() is None:
                    time.sleep(POLL_INTERVAL_SECONDS)
                time.sleep(rng.uniform(0, MAX_KILL_DELAY_SECONDS if should_wait_for_write else command_seconds))
                process.kill()
            try:
                posterior = load(path)
            except PosterioriError as error:
                sys.exit(f"DATA LOSS: {error}")
            was_killed = process.returncode != 0
            added_row_count = posterior.observed["x"][0] - row_count
            row_count += added_row_count
            expected_sum += new_value * added_row_count
            if (
                added_row_count not in ((0, 1) if was_killed else (1,))
                or abs(posterior["mu"].mean() * (row_count + PRIOR_PRECISION) - expected_sum) > SUM_ATOL
            ):
                sys.exit(f"DATA LOSS: {added_row_count} rows were added, and the mean is {posterior['mu'].mean()}")
            if was_killed:
                phase = "after" if added_row_count else "during" if temporary_path.exists() else "before"
                outcome_counts.update(["kills", phase])
    template = "{kills} kills lost no data: {before} before the write, {during} during it, {after} after it"
    print(template.format_map(outcome_counts))


def time_large_files():
    """Print the time and peak memory of `posteriori infer` on CSV files of 10 and 50 million rows."""
    text = "a ~ Normal(0, 9); b ~ Normal(0, 9); s ~ HalfNormal(2); y ~ Normal(a + b * x, s)"
    rng = np.random.default_rng(0)
    x = rng.normal(5, 2, 100_000)
    y = rng.normal(1 + 2 * x)
    chunk = "".join(f"{x_value:.6f},{y_value:.6f}\n" for x_value, y_value in zip(x, y)).encode()
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "rows.csv")
        for chunk_count in (100, 500):
            with path.open("wb") as file:
                file.writelines([b"x,y\n", *[chunk] * chunk_count])
            start = time.perf_counter()
            subprocess.run([*CLI_COMMAND, "infer", "-e", text, path], stdout=subprocess.DEVNULL, check=True)
            seconds = time.perf_counter() - start
            print(
                f"Linear regression on {chunk_count * len(x):,} rows ({path.stat().st_size / 1e6:.0f} MB of CSV): "
                f"{seconds:.1f} s, peak memory {get_child_peak_megabytes():.0f} MB"
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("benchmarks", nargs="*", metavar="speed|million|kills|large")
    parser.add_argument("--peers", metavar="PYTHON", help="an interpreter that has filterpy")
    arguments = parser.parse_args()
    benchmarks = {
        "speed": partial(time_updates, arguments.peers),
        "million": check_long_streams,
        "kills": check_crash_safety,
        "large": time_large_files,
    }
    for name in arguments.benchmarks or benchmarks:
        benchmarks[name]()


if __name__ == "__main__":
    main()
