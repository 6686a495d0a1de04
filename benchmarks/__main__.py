"""Print the table rows of docs/benchmarks.md: python -m benchmarks [MODULE or BENCHMARK ...]"""

import sys

from benchmarks import cap, checkouts, landing, remote, simulator, startup

MODULES = (landing, startup, checkouts, remote, cap, simulator)


def main(requested_names: list[str]) -> None:
    names_by_benchmark = {
        benchmark: {name, module.__name__.rpartition(".")[2]}
        for module in MODULES
        for name, benchmark in module.BENCHMARKS.items()
    }
    known_names = set().union(*names_by_benchmark.values())
    if unknown_names := set(requested_names) - known_names:
        choices = ", ".join(sorted(known_names))
        sys.exit(f"Unknown benchmark {min(unknown_names)!r}. Choose from: {choices}")
    for benchmark, names in names_by_benchmark.items():
        if not requested_names or names.intersection(requested_names):
            for row in benchmark():
                print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
