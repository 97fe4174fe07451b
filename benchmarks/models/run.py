"""Time twenty applied models at two sizes, against the faster of two peers: NumPyro, and PyMC + nutpie.

    python benchmarks/models/run.py --results FILE --peers PYTHON [MODEL ...]   time all three, and print the table
    python benchmarks/models/run.py --results FILE [MODEL ...]                  time posteriori; the peers are in FILE
    python benchmarks/models/run.py --results FILE --table                      only print the table
    python benchmarks/models/run.py --results FILE --queries [MODEL ...]        time every query, and growth with size

Each run appends a JSON line to FILE, and the latest line is used. PYTHON has `pymc nutpie numpyro`.

first   Time from the start of a new process to the means and sds of a new model.
refit   Time of a later fit in that process.

posteriori runs at equal error: its tolerance is the faster peer's measured error, and at most 0.05. Its refit at the
default tolerance is shown too. A peer times out once it is slower than the other peer, or 20 times slower than
posteriori. A time or ratio that comes from a timeout is a lower bound, marked ">".
"""

import argparse
import json
import math
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

from applied_models import MODELS, SIZE_NAMES

SCRIPT_DIRECTORY = Path(__file__).resolve().parent
PEERS = ("numpyro", "pymc")
# Upper limit on posteriori's tolerance, in posterior sds, however inaccurate the peer is.
MAX_TOLERANCE = 0.05

# Timeout of a first fit or of the refits; a longer one gives more exact ratios and a longer run.
STAGE_TIMEOUT_SECONDS = 75
# A peer's timeout, as a multiple of posteriori's time.
PEER_TIMEOUT_RATIO = 20
MIN_REFIT_TIMEOUT_SECONDS = 1.5
# Time allowed for a worker's output to arrive after its stage ends.
OUTPUT_LATENCY_SECONDS = 0.1
# Added to a timeout, so that it ranks after an equal measured time.
TIMEOUT_TIEBREAK_SECONDS = 1e-9

# Largest difference from a peer that counts as agreement, in units of the combined 95% error.
MAX_SCALED_DIFFERENCE = 2
MIN_SPEEDUP_GOAL = 2  # The summary counts the speedups below this.


class Worker:
    """A subprocess that runs a script of this directory. Its JSON lines are merged into `fields` as they are read."""

    def __init__(self, python, *arguments):
        self.start_time = time.time()
        self.fields = {}
        self._lines = queue.Queue()
        self._has_exited = False
        self._process = subprocess.Popen(
            [python, *map(str, arguments)],
            cwd=SCRIPT_DIRECTORY,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        threading.Thread(target=self._read_output, daemon=True).start()

    def _read_output(self):
        for line in self._process.stdout:
            self._lines.put(line)
        self._lines.put(None)

    def wait_for_field(self, field, deadline):
        """Return True if `field` arrives before the time `deadline`.

        If the script exits without it, the last line of other output becomes the "failure" field.
        """
        last_message = "no output"
        while field not in self.fields and not self._has_exited:
            try:
                line = self._lines.get(timeout=max(deadline - time.time(), 0))
            except queue.Empty:
                return False
            if line is None:
                self._has_exited = True
                self.fields.setdefault("failure", last_message)
            elif line.startswith('{"'):
                self.fields |= json.loads(line)
            else:
                last_message = line.strip() or last_message
        return field in self.fields

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        if "fitted_at" in self.fields:
            self.fields["first"] = self.fields.pop("fitted_at") - self.start_time


class ResultStore:
    """The latest record for each (model, size name, source), backed by a JSON Lines file.

    The source is "posteriori", the name of a peer, or "queries".
    """

    def __init__(self, path):
        self._path = path
        records = map(json.loads, path.read_text().splitlines()) if path.exists() else ()
        self.records = {(record["model"], record["size"], record["source"]): record for record in records}

    def get_record(self, name, size_name, source):
        """Return the record, or an empty dict if there is none."""
        return self.records.get((name, size_name, source), {})

    def add_record(self, name, size_name, source, fields):
        record = {"model": name, "size": size_name, "source": source} | fields
        self.records[name, size_name, source] = record
        with self._path.open("a") as file:
            print(json.dumps(record), file=file)


class PeerTiming(NamedTuple):
    """One peer's time for one stage. After a timeout, `seconds` is a lower bound."""

    seconds: float
    is_lower_bound: bool
    record: dict


def time_posteriori(name, size, *tolerance):
    with Worker(sys.executable, "time_posteriori.py", name, size, *tolerance) as worker:
        if not worker.wait_for_field("refit", worker.start_time + STAGE_TIMEOUT_SECONDS):
            worker.fields.setdefault(
                "failure", f"the first fit and the refits timed out after {STAGE_TIMEOUT_SECONDS} s"
            )
    return worker.fields


def time_peer(python, peer, name, size, posteriori_record, other_peer_record):
    """Return a peer's times, with "first_timeout" or "refit_timeout" in place of a stage that timed out.

    Until one peer has given moments to check posteriori against, a first fit has the whole `STAGE_TIMEOUT_SECONDS`.
    """
    first_timeout = min(
        PEER_TIMEOUT_RATIO * posteriori_record.get("first", math.inf), other_peer_record.get("first", math.inf)
    )
    refit_timeout = min(
        max(PEER_TIMEOUT_RATIO * posteriori_record.get("refit", math.inf), MIN_REFIT_TIMEOUT_SECONDS),
        other_peer_record.get("refit", STAGE_TIMEOUT_SECONDS),
        STAGE_TIMEOUT_SECONDS,
    )
    with Worker(python, "time_peer.py", peer, name, size) as worker:
        deadline = worker.start_time + STAGE_TIMEOUT_SECONDS
        is_ready = worker.wait_for_field("ready_at", deadline)
        can_stop_early = is_ready and "moments" in other_peer_record
        if can_stop_early:
            # PyMC has compiled by now, so the remainder of its first fit takes about as long as a refit.
            deadline = max(worker.start_time + first_timeout, time.time() + refit_timeout + MIN_REFIT_TIMEOUT_SECONDS)
        if not (is_ready and worker.wait_for_field("moments", deadline)):
            worker.fields["first_timeout"] = time.time() - worker.start_time
            if can_stop_early:
                worker.fields["refit_timeout"] = refit_timeout
        elif not worker.wait_for_field("refit", time.time() + refit_timeout + OUTPUT_LATENCY_SECONDS):
            worker.fields["refit_timeout"] = refit_timeout
    return {"failure": worker.fields["failure"]} if "failure" in worker.fields else worker.fields


def find_fastest_peer(peer_records, stage):
    """Return the shortest `PeerTiming` of `stage` ("first" or "refit"), or NaN seconds if no peer has one."""
    timeout_key = f"{stage}_timeout"
    timings = [PeerTiming(record[stage], False, record) for record in peer_records if stage in record]
    timings += [
        PeerTiming(record[timeout_key] + TIMEOUT_TIEBREAK_SECONDS, True, record)
        for record in peer_records
        if timeout_key in record
    ]
    return min(timings, key=lambda timing: timing.seconds, default=PeerTiming(math.nan, False, {}))


def benchmark_model(name, size_name, peer_python, store):
    """Time the peers if `peer_python` is given, then time posteriori at the faster peer's error."""
    size = MODELS[name].sizes[size_name]
    default_record = time_posteriori(name, size)
    if peer_python:
        other_peer_record = {}
        for peer in PEERS:
            fields = time_peer(peer_python, peer, name, size, default_record, other_peer_record)
            store.add_record(name, size_name, peer, fields)
            other_peer_record = fields
    peer_records = [store.get_record(name, size_name, peer) for peer in PEERS]
    fitted_records = [record for record in peer_records if "moments" in record]
    peer_error = find_fastest_peer(fitted_records, "refit").record.get("error", math.inf)
    fields = time_posteriori(name, size, min(peer_error, MAX_TOLERANCE))
    store.add_record(name, size_name, "posteriori", fields | {"default_refit": default_record.get("refit", math.nan)})


def compute_scaled_difference(record, peer_records):
    """Return the largest difference in a mean or sd from the more accurate peer, over the combined 95% error."""
    fitted_records = [peer_record for peer_record in peer_records if "moments" in peer_record]
    if not fitted_records:
        return math.nan
    reference = min(fitted_records, key=lambda peer_record: peer_record["error"])
    differences = [
        abs(expected - actual) / sd
        for name, (mean, sd) in reference["moments"].items()
        for expected, actual in zip((mean, sd), record["moments"][name])
    ]
    return max(differences) / math.hypot(record["error"], reference["error"])


def print_table(store, cases):
    """Print the results of the (model, size name) pairs as Markdown. Return True if any run failed or disagreed."""
    time_columns = "First, s | Peer's | Ratio | Refit, ms | Peer's | Ratio"
    print(f"| Model | Size | Method | Error | Peer's | {time_columns} | Gap | Default |")
    print("|---|--:|---|" + "--:|" * 10)
    speedups = {"first": [], "refit": []}
    failures = []
    for name, size_name in cases:
        record = store.get_record(name, size_name, "posteriori")
        if not record:
            continue
        peer_records = [store.get_record(name, size_name, peer) for peer in PEERS]
        failures += [
            f"{name} {size_name}, {run['source']}: {run['failure']}"
            for run in (record, *peer_records)
            if "failure" in run
        ]
        cells = [name, f"{MODELS[name].sizes[size_name]:,}", record.get("method", "failed")]
        if "failure" in record:
            for stage_speedups in speedups.values():
                stage_speedups.append(0.0)
            print("|", " | ".join(cells), "|" + " |" * 10)
            continue
        peer_error = find_fastest_peer(peer_records, "refit").record.get("error", math.nan)
        cells += [f"{record['error']:.1g}", f"{peer_error:.2f}"]
        for stage, units_per_second, decimals in (("first", 1, 2), ("refit", 1e3, 0)):
            timing = find_fastest_peer(peer_records, stage)
            speedup = timing.seconds / record[stage]
            if timing.record:
                speedups[stage].append(speedup)
            prefix = ">" if timing.is_lower_bound else ""
            cells += [
                f"{record[stage] * units_per_second:,.{decimals}f}",
                f"{prefix}{timing.seconds * units_per_second:,.{decimals}f} {timing.record.get('source', '')}",
                f"{prefix}{speedup:.1f}",
            ]
        difference = compute_scaled_difference(record, peer_records)
        if difference > MAX_SCALED_DIFFERENCE:
            failures.append(f"{name} {size_name}: disagrees with the peer")
        print("|", " | ".join([*cells, f"{difference:.1f}", f"{record['default_refit'] * 1e3:,.0f}"]), "|")
    for stage, stage_speedups in speedups.items():
        if stage_speedups:
            slow_count = sum(speedup < MIN_SPEEDUP_GOAL for speedup in stage_speedups)
            print(
                f"\nMedian {stage} of {len(stage_speedups)}: {median(stage_speedups):.1f}x; "
                f"{slow_count} under {MIN_SPEEDUP_GOAL}x."
            )
    print(
        "\nGap: the largest difference in a mean or sd, divided by the combined error; "
        f"above {MAX_SCALED_DIFFERENCE} is a disagreement.",
        "Default: posteriori's refit in ms at the default tolerance.",
        *failures,
        sep="\n",
    )
    return bool(failures)


def benchmark_queries(arguments, store):
    """Time the queries unless --table is given, and print their tables. Return True if any query failed."""
    import time_queries

    size_name = arguments.size or "small"
    if not arguments.table:
        for name in arguments.models:
            with Worker(sys.executable, "time_queries.py", name, size_name) as worker:
                worker.wait_for_field("done", worker.start_time + STAGE_TIMEOUT_SECONDS)
            store.add_record(name, size_name, "queries", worker.fields)
    records = [
        record
        for (name, _, source), record in store.records.items()
        if source == "queries" and name in arguments.models
    ]
    return time_queries.print_tables(records)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--results", type=Path, required=True, metavar="FILE")
    parser.add_argument("--peers", metavar="PYTHON")
    parser.add_argument("--size", choices=SIZE_NAMES)
    parser.add_argument("--table", action="store_true")
    parser.add_argument("--queries", action="store_true")
    arguments = parser.parse_args()
    if invalid_names := set(arguments.models) - set(MODELS):
        parser.error(f"there is no model {', '.join(invalid_names)}; choose from {', '.join(MODELS)}")
    store = ResultStore(arguments.results)
    if arguments.queries:
        return benchmark_queries(arguments, store)

    size_names = [arguments.size] if arguments.size else SIZE_NAMES
    cases = [(name, size_name) for name in arguments.models for size_name in size_names]
    if not arguments.table:
        time_posteriori("item_response", 20)  # This untimed run fills the sampler's per-installation compilation cache.
        for name, size_name in cases:
            print(name, size_name, file=sys.stderr)
            benchmark_model(name, size_name, arguments.peers, store)
    return print_table(store, cases)


if __name__ == "__main__":
    sys.exit(main())
