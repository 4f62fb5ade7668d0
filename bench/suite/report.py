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


def times(values: Sequence[float], baseline: Sequence[float]) -> str:
    return f"{ratio(values, baseline):.2f}"
