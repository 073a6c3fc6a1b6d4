"""Runs many property cases, and prints how to replay each that fails."""

import argparse
import itertools
import re
import sys
import time
from collections import Counter, defaultdict

from tests.properties import catalogue
from tests.properties.paths import SWITCHES, available_paths
from tests.properties.workers import run_cases


def parse_options():
    parser = argparse.ArgumentParser("python -m tests.properties", description=__doc__)
    parser.add_argument("--cases", type=int, default=5000)
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no case after so long")
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    parser.add_argument("--threads", type=int, default=1, help="for the CPU kernels of each process")
    parser.add_argument("--match", default="", help="a regular expression for the operators' names")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--patience", type=float, default=60, help="the seconds after which a case counts as hung")
    parser.add_argument("--replay", nargs="+", metavar="OPERATOR:SEED", help="run these cases in this process")
    return parser, parser.parse_args()


def replay(names):
    failed = False
    for name in names:
        print(name, *catalogue.build(name)[0].args, sep="\n    ", flush=True)
        paths, failure = catalogue.report(name, available_paths())
        print(failure or f"passed on {', '.join(paths)}")
        failed |= failure is not None
    return failed


def print_table(tallies):
    columns = ["cases", *SWITCHES, "failed", "seconds"]
    print(f"{'operator':36}" + "".join(f"  {column:>6}" for column in columns))
    for operator, tally in [*tallies.items(), ("all", sum(tallies.values(), Counter()))]:
        print(f"{operator:36}" + "".join(f"  {tally[column]:{max(len(column), 6)}.0f}" for column in columns))


def main():
    parser, options = parse_options()
    if options.replay:
        return replay(options.replay)
    operators = [name for name in catalogue.BUILDERS if re.search(options.match, name)]
    if not operators:
        parser.error(f"--match must match one of {', '.join(catalogue.BUILDERS)}, got {options.match!r}")

    began, tallies = time.monotonic(), defaultdict(Counter)
    names = itertools.islice(catalogue.case_names(operators, options.first_seed), options.cases)
    names = itertools.takewhile(lambda _: time.monotonic() - began < options.seconds, names)
    for name, paths, failure, seconds in run_cases(names, options.jobs, options.threads, options.patience):
        tallies[name.partition(":")[0]].update(Counter(paths), cases=1, failed=int(bool(failure)), seconds=seconds)
        if failure:
            print(failure, flush=True)
    print_table({operator: tallies[operator] for operator in operators})
    cases, failed = (sum(tally[column] for tally in tallies.values()) for column in ("cases", "failed"))
    print(f"{cases} of {options.cases} cases ran in {time.monotonic() - began:.0f} s, and {failed} failed")
    return failed > 0


if __name__ == "__main__":
    sys.exit(main())
