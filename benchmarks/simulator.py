"""Compares the real planner with models of bors-style halving and a Zuul-style window.

Time is simulated and every workload is seeded, so the figures do not depend on the machine.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from math import log2

from benchmarks.measurement import ROOT, Row
from benchmarks.models.workload import (
    Metrics,
    Workload,
    simulate_batten,
    simulate_halving,
    simulate_window,
)

Simulation = Callable[[Workload, int], Metrics]
PLOT_PATH = ROOT / "docs/simulated.svg"
SEED_COUNT = 3
PROBE_COST = 0.05
SIMULATIONS = {"batten": simulate_batten, "halving": simulate_halving, "window": simulate_window}

WITH_PROBES = Workload(0.05, probe_cost=PROBE_COST)
WORKLOADS = {
    "backlog, 5% bad": WITH_PROBES,
    "backlog, 5% bad, 4 slots": replace(WITH_PROBES, slot_count=4),
    "backlog, 5% bad, all break one test": replace(WITH_PROBES, test_count=1),
    "backlog, 5% bad, probes as slow as the gate": Workload(0.05, probe_cost=1),
    "backlog, 5% bad, no test ids": Workload(0.05),
    "backlog, 40% bad, no test ids": Workload(0.4),
    "backlog, 20% bad, no test ids, 4 slots": Workload(0.2, slot_count=4),
    "backlog, 5% bad, no test ids, 16 slots": Workload(0.05, slot_count=16),
    "3 arrivals per gate, 5% bad": replace(WITH_PROBES, arrival_rate=3),
    "3 arrivals per gate, 5% bad, no test ids, 4 slots": Workload(
        0.05, arrival_rate=3, slot_count=4
    ),
    "0.5 arrivals per gate, 5% bad, no test ids": Workload(0.05, arrival_rate=0.5),
    "1 arrival per gate, 5% bad, 10% flaky": replace(WITH_PROBES, arrival_rate=1, flake_rate=0.1),
    "1 arrival per gate, 5% bad, 10% flaky, no test ids": Workload(
        0.05, arrival_rate=1, flake_rate=0.1
    ),
}
COLUMNS = {
    "test time per change": "test_time_per_change",
    "latency of a good change": "good_latency",
    "latency of a bad change": "bad_latency",
    "good changes rejected": "false_rejections",
}


def compute_entropy(bad_rate: float) -> float:
    """Return the lower bound on pass-or-fail runs per change that identify the bad changes."""
    return -bad_rate * log2(bad_rate) - (1 - bad_rate) * log2(1 - bad_rate)


def measure_targets() -> Iterator[Row]:
    for bad_rate in 0.02, 0.05, 0.1:
        runs = simulate_batten(Workload(bad_rate), SEED_COUNT).runs_per_change
        yield (
            f"simulated backlog of 1,000, {bad_rate:.0%} bad, a gate that reports no test ids",
            "within 1.3x of the entropy bound",
            f"{runs / compute_entropy(bad_rate):.2f}x ({runs:.3f} runs per change)",
        )
    workload = replace(WITH_PROBES, slot_count=4)
    batten, window = simulate_batten(workload, SEED_COUNT), simulate_window(workload, SEED_COUNT)
    test_time_ratio = batten.test_time_per_change / window.test_time_per_change
    yield (
        "simulated backlog of 1,000, 5% bad, 4 slots, probes at 5% of a gate",
        "at least 2x a Zuul-style window's throughput, on at most half its test time",
        f"{batten.throughput / window.throughput:.0f}x, on {test_time_ratio:.0%}",
    )


def measure_flakes(seed_count: int = 20_000) -> Iterator[Row]:
    for change_count in 1, 8:
        workload = Workload(0, change_count, probe_cost=PROBE_COST, flake_rate=0.3)
        count = round(simulate_batten(workload, seed_count).false_blames * seed_count)
        yield (
            f"simulated batches of {change_count}, all good, a test that fails 30% of its runs",
            "a blame in fewer than 1 of 500",
            f"{count} in {seed_count:,}",
        )


def run_simulations(cases: list[tuple[Simulation, Workload]]) -> list[Metrics]:
    with ProcessPoolExecutor() as pool:
        futures = [pool.submit(simulation, workload, SEED_COUNT) for simulation, workload in cases]
        return [future.result() for future in futures]


def is_supported(simulation: Simulation, workload: Workload) -> bool:
    """Return False for halving with several slots, because it tests one batch at a time."""
    return workload.slot_count == 1 or simulation is not simulate_halving


def measure_comparison() -> Iterator[Row]:
    """Yield a table with each workload's best values in bold. Times are in gate durations."""
    yield ("1,000 changes", "queue", *COLUMNS)
    for title, workload in WORKLOADS.items():
        names = [name for name in SIMULATIONS if is_supported(SIMULATIONS[name], workload)]
        results = run_simulations([(SIMULATIONS[name], workload) for name in names])
        columns = [format_cells([getattr(r, field) for r in results]) for field in COLUMNS.values()]
        for name, *cells in zip(names, *columns, strict=True):
            yield (title if name == names[0] else "", name, *cells)


def format_cells(values: list[float]) -> list[str]:
    """Format `values`, with the lowest in bold unless all are equal."""
    texts = [f"{value:.3g}" if value >= 1 or not value else f"{value:.2f}" for value in values]
    best = texts[values.index(min(values))]
    return [f"**{text}**" if text == best and len(set(texts)) > 1 else text for text in texts]


@dataclass(frozen=True)
class Panel:
    title: str
    x_label: str
    y_label: str
    metric: str  # A field of Metrics.
    workloads: dict[float, Workload]  # By x value.


PANELS = (
    Panel(
        "Cost: a backlog, 1 slot",
        "bad changes, %",
        "test time per change, in gates",
        "test_time_per_change",
        {percent: Workload(percent / 100) for percent in (1, 2, 5, 10, 20, 40)},
    ),
    Panel(
        "Latency: 5% bad, 1 slot",
        "arrivals per gate duration",
        "mean latency of a good change, in gates",
        "good_latency",
        {rate: Workload(0.05, arrival_rate=rate) for rate in (0.25, 0.5, 1, 2, 4, 8)},
    ),
    Panel(
        "Throughput: a backlog, 5% bad",
        "slots",
        "changes per gate duration",
        "throughput",
        {count: Workload(0.05, slot_count=count) for count in (1, 2, 4, 8, 16)},
    ),
)
# By label: the simulation, its probe cost, and a Matplotlib format string.
CURVES: dict[str, tuple[Simulation, float | None, str]] = {
    "batten, probes at 5% of a gate": (simulate_batten, PROBE_COST, "o-C0"),
    "batten, no test ids": (simulate_batten, None, "o--C0"),
    "bors-style halving, best batch limit": (simulate_halving, None, "s-C1"),
    "Zuul-style window": (simulate_window, None, "^-C2"),
}


def draw_plot() -> Iterator[Row]:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 4.4), layout="constrained")
    figure.suptitle(f"Simulated: 1,000 changes, mean of {SEED_COUNT} seeds, logarithmic axes")
    for axes, panel in zip(figure.subplots(1, len(PANELS)), PANELS, strict=True):
        for label, (simulation, probe_cost, style) in CURVES.items():
            workloads = {x: w for x, w in panel.workloads.items() if is_supported(simulation, w)}
            cases = [(simulation, replace(w, probe_cost=probe_cost)) for w in workloads.values()]
            y_values = [getattr(metrics, panel.metric) for metrics in run_simulations(cases)]
            axes.loglog(list(workloads), y_values, style, label=label)
        axes.set(title=panel.title, xlabel=panel.x_label, ylabel=panel.y_label)
        axes.set_xticks(list(panel.workloads), [f"{x:g}" for x in panel.workloads])
        axes.yaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    cost_axes, workloads = figure.axes[0], PANELS[0].workloads
    bounds = [compute_entropy(workload.bad_rate) for workload in workloads.values()]
    cost_axes.plot(list(workloads), bounds, ":k", label="entropy bound, without probes")
    figure.legend(*cost_axes.get_legend_handles_labels(), loc="outside lower center", ncols=5)
    # A fixed salt and no date make the file reproducible.
    with matplotlib.rc_context({"svg.hashsalt": "batten", "svg.fonttype": "none"}):
        figure.savefig(PLOT_PATH, bbox_inches="tight", metadata={"Date": None, "Creator": None})
    yield (f"wrote {PLOT_PATH.relative_to(ROOT)}",)


BENCHMARKS = {
    "targets": measure_targets,
    "flakes": measure_flakes,
    "comparison": measure_comparison,
    "plot": draw_plot,
}
