"""The built-in grader of Python programs, and the isolated interpreter for environments."""

from areal_hex.rewards.code.grading import check_isolation, run_python, score

__all__ = ["check_isolation", "run_python", "score"]
