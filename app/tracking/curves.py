"""Corrects the planner's curve of hit rate against cache size by what a run has measured."""

from typing import Any

from .events import Counts, hit_rate

Curve = dict[int, float]
"""The hit rate at each cache size, in ascending order."""


def corrected_curve(planned: dict[str, Any], cache_size: int, counts: Counts) -> Curve:
    """Return the planner's curve, bent so that it passes through the measured rate.

    Without a replay, the planner counts far too few misses where shuffling spreads out a burst of one id. Misses that
    it did not expect are taken to be of equally popular rows, so they fall in a line to the size that holds every row.
    """
    curve = {point["cache_size"]: point["hit_rate"] for point in planned["hit_rates"] if point["hit_rate"] is not None}
    if (measured := hit_rate(counts)) is None or not counts["evictions"] or max(curve, default=0) <= cache_size:
        return curve
    whole, expected = max(curve), planned["hit_rate"]
    if measured < expected:
        slope = (expected - measured) / (whole - cache_size)
        curve = {size: max(rate - slope * (whole - size), 0) for size, rate in curve.items()}
    elif expected < 1:
        curve = {size: 1 - (1 - rate) * (1 - measured) / (1 - expected) for size, rate in curve.items()}
    return dict(sorted((curve | {cache_size: measured}).items()))
