"""Figures as they are written out."""


def rounded(value: float, digits: int = 7) -> float:
    """To so many significant digits."""
    return float(f"{value:.{digits}g}")
