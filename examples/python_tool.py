"""An environment: a turn that prints is run as Python, isolated, and the model reads the output."""

from areal_hex.rewards.code import run_python


class PythonTool:
    def step(self, response: str) -> str | None:
        if "print(" not in response:
            return None  # that was its answer
        return run_python(response, seconds=2).strip()
