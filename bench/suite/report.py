"""Prints results as they come, in Markdown."""

from collections.abc import Sequence
from statistics import median


def table(title: str, *columns: str) -> None:
    print(f"\n### {title}\n")
    row(*columns)
    print("|---" * len(columns) + "|", flush=True)


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def spread(values: Sequence[float], digits: int = 0) -> str:
    """The median, and half the range as a share of it."""
    middle = median(values)
    return f"{middle:,.{digits}f} ±{(max(values) - min(values)) / 2 / middle:.0%}"


def ratio(values: Sequence[float], baseline: Sequence[float]) -> float:
    """The median of the ratios within each round."""
    return median(value / base for value, base in zip(values, baseline, strict=True))


def at_least(value: float, target: float | None) -> str:
    if target is None:
        return f"{value:.2f}"
    return f"{value:.2f} ({verdict(round(value, 2) >= target)} {target:g})"


def under(value: float, limit: float, digits: int = 2) -> str:
    return f"{value:.{digits}f} ({verdict(value < limit)} {limit:g})"


def verdict(is_met: bool) -> str:
    return "meets" if is_met else "**misses**"
