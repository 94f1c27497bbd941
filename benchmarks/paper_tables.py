"""Our predictions beside the results in AReaL-Hex (arXiv 2511.00796) and AReaL (2505.24298)."""

from simulate_against_plan import SIZES, profile, recipe

from areal_hex.planner.making import make_plan
from areal_hex.spec.cluster import Cluster
from areal_hex.spec.model import load_shape


def predicted(size, cluster, *settings, **goal):
    job = recipe(size, *settings)
    return make_plan(job, cluster, load_shape(job.model), **goal).predicted


def h800s(gpus):
    """AReaL's cluster. We assume the SXM part, a fast network and enough graders."""
    pool = {"gpu": "h800", "nodes": gpus // 8, "gpus_per_node": 8, "network_gb_per_s": 200}
    return Cluster(pools={"h800": pool}, services={"reward_workers": 128})


def row(name, theirs, ours, form=".2f"):
    cells = [", ".join(f"{value:{form}}" for value in values) or "–" for values in (theirs, ours)]
    print(f"| {name} | {cells[0]} | {cells[1]} |", flush=True)


def ratios(these, those, key="tokens_per_s"):
    return [getattr(a, key) / getattr(b, key) for a, b in zip(these, those, strict=True)]


def each(cluster, *settings, **goal):
    return [predicted(size, cluster, *settings, **goal) for size in SIZES]


def main():
    print("| 1.5B, 7B, 14B | Published | Predicted |\n|---|---|---|")
    mixed, h800 = each(profile("paper")), each(profile("paper", h800=3))
    row("8 H800 + 48 H20, over 24 H800", (1.36, 1.31, 1.50), ratios(mixed, h800))
    h20 = each(profile("paper", h20=9), budget=131.04)
    row("The same, over 70 H20", (2.80, 2.76, 2.29), ratios(mixed, h20))
    small = each(profile("paper", h800=1, h20=3))
    row("8 H800 + 24 H20, over 24 H800", (0.97, 1.00, 1.06), ratios(small, h800))
    equal = [
        predicted(size, profile("paper"), target=theirs.tokens_per_s)
        for size, theirs in zip(SIZES, h800, strict=True)
    ]
    row("Cheaper at the speed of 24 H800", [1.46] * 3, ratios(h800, equal, "usd_per_hour"))
    holds = [p.weight_seconds for p in mixed]
    row("Seconds that a weight update holds the trainer", (10, 58, 113), holds, ".1f")
    row("Seconds more until it is staged", (), [p.weight_lag_seconds for p in mixed], ".1f")
    published = each(profile("paper"), method="paper")
    row("Our search over theirs, 56 GPUs", (), ratios(mixed, published))
    published = each(profile("paper", h800=1, h20=3), method="paper")
    row("Our search over theirs, 32 GPUs", (), ratios(small, published))

    print("\n| AReaL, 1.5B | Published | Predicted |\n|---|---|---|")
    theirs, bounds = (128.7, 269.3, 356.6, 356.6, 371.7, 382.4), (0, 1, 2, 4, 8, 16)
    ours = [predicted("1.5b", h800s(128), f"max_staleness={n}").tokens_per_s / 1e3 for n in bounds]
    row("Thousand tokens/s on 128 H800, staleness 0, 1, 2, 4, 8, 16", theirs, ours, ".0f")
    row("The same, over staleness 0", *([x / xs[0] for x in xs] for xs in (theirs, ours)))
    few, many = (each(h800s(gpus)) for gpus in (64, 512))
    row("Efficiency from 64 to 512 GPUs, by size", [0.92], [x / 8 for x in ratios(many, few)])


if __name__ == "__main__":
    main()
