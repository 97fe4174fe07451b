"""Check every kind of query against its stated error, on several spellings of each generated model.

python -m benchmarks.calibration.queries FIRST STOP [--time-budget SECONDS] [--records FILE]
python -m benchmarks.calibration.queries --show SEED
"""

import argparse
import json
import signal
import sys
from contextlib import suppress
from pathlib import Path

from .report import find_missed_goals, format_report
from .trial import generate_problem, run_trial


def run_trials(seeds, spelling_count, records_path, time_budget):
    """Return the records of `seeds` that are in `records_path` or that finish within `time_budget` seconds."""

    def raise_interrupt(*_):
        raise KeyboardInterrupt

    lines = records_path.read_text().splitlines() if records_path and records_path.exists() else []
    records_by_seed = {record["seed"]: record for record in map(json.loads, lines)}
    pending_seeds = [] if time_budget == 0 else [seed for seed in seeds if seed not in records_by_seed]
    signal.signal(signal.SIGALRM, raise_interrupt)
    with suppress(KeyboardInterrupt):  # The deadline and Ctrl-C both discard the current trial and report the others.
        signal.alarm(time_budget or 0)
        for seed in pending_seeds:
            if sys.stderr.isatty():
                print(f"seed {seed}", end="\r", file=sys.stderr)
            records_by_seed[seed] = run_trial(seed, spelling_count)
            if records_path:
                with records_path.open("a") as file:
                    file.write(json.dumps(records_by_seed[seed]) + "\n")
    signal.alarm(0)
    return [records_by_seed[seed] for seed in seeds if seed in records_by_seed]


def print_trial(seed, spelling_count):
    _, problem, spellings = generate_problem(seed, spelling_count)
    for variant, unit in spellings:
        print(f"{variant}, unit {unit:g}: {problem.build_spelling(variant, unit)}\n")
    record = run_trial(seed, spelling_count)
    for index, query in enumerate(record["queries"]):
        print(query, *(fit["results"][index] for fit in record["fits"] if "results" in fit), sep="\n    ")
    print(*format_report([record]), sep="\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("first", type=int, nargs="?", default=0)
    parser.add_argument("stop", type=int, nargs="?", default=100)
    parser.add_argument("--time-budget", type=int, help="stop after this many seconds of elapsed time")
    parser.add_argument("--spellings", type=int, default=2, help="the number of spellings of each model to fit")
    parser.add_argument("--records", type=Path, help="append each trial to this file, and skip the seeds already in it")
    parser.add_argument("--show", type=int, metavar="SEED", help="print the spellings and the figures of one model")
    arguments = parser.parse_args()
    if arguments.show is not None:
        print_trial(arguments.show, arguments.spellings)
        return 0
    seeds = range(arguments.first, arguments.stop)
    records = run_trials(seeds, arguments.spellings, arguments.records, arguments.time_budget)
    if not records:
        parser.error(f"no trial ended: FIRST={seeds.start}, STOP={seeds.stop}, --time-budget={arguments.time_budget}")
    missed_goals = find_missed_goals(records)
    print(f"{len(records)} of the {len(seeds)} seeds from {seeds.start} to {seeds.stop - 1}\n")
    print(*format_report(records), "", *(f"MISSED: {goal}" for goal in missed_goals), sep="\n")
    return bool(missed_goals)


sys.exit(main())
