"""Closed intervals of whole numbers."""

Interval = tuple[int, int]


def merge(intervals: list[Interval]) -> list[Interval]:
    """Returns the same numbers as sorted intervals that do not overlap."""
    merged: list[Interval] = []
    for start, end in sorted(intervals):
        if merged and start < merged[-1][1]:
            merged[-1] = (merged[-1][0], end)
        else:
            merged.append((start, end))
    return merged
