"""Lets the real SGLang server run on a CPU, for `device: cpu` pools.

SGLang imports GPU, vision and audio packages that a dense text model on a CPU never calls. Its own
modules get placeholders for those; torch and transformers still see them as missing. A
placeholder raises if it is called after import time.
"""

import builtins
import sys
from types import FrameType
from typing import Any

ABSENT = {
    "compressed_tensors",
    "gguf",
    "sentencepiece",
    "sgl_kernel",
    "soundfile",
    "torchvision",
    "triton",
    "tvm_ffi",
    "xgrammar",
}
VISION = "sglang.srt.multimodal.exact_gpu_image_preprocess"  # asks transformers for torchvision
# SGLang looks these up to find a working Triton driver, and copes with their absence.
HIDDEN_ATTRIBUTES = {"active", "kernel_load_start_hook"}


def _importing() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name != "_find_and_load":
        frame = frame.f_back
    return frame is not None


class _Placeholder(type):
    """Passes for a module, a base class, an annotation or a decorator."""

    def __getattr__(cls, name: str) -> Any:
        if name == "__version__":
            return "99.0.0"
        if name.startswith("__") or name in HIDDEN_ATTRIBUTES:
            raise AttributeError(name)
        return _Placeholder(f"{cls.__name__}.{name}", (), {})

    def __getitem__(cls, _: Any) -> Any:
        return cls

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if not _importing():
            raise RuntimeError(f"{cls.__name__} is not available on a CPU")
        return _Placeholder(f"{cls.__name__}()", (), {})

    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> dict[str, str]:
        return {"type": "any"}


def excuse_gpu_imports() -> None:
    real_import = builtins.__import__

    def import_or_placeholder(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        package = name.partition(".")[0]
        absent = level == 0 and (package in ABSENT or name == VISION)
        if absent and (globals or {}).get("__name__", "").startswith("sglang."):
            return _Placeholder(name if fromlist else package, (), {})
        return real_import(name, globals, locals, fromlist, level)

    builtins.__import__ = import_or_placeholder
