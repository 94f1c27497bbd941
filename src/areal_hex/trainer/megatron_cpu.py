"""Lets an unmodified Megatron-Core train on CPU tensors over gloo.

Its modules get their own view of `torch`, in which CUDA means the CPU. That changes where tensors
live, not the arithmetic. Wrapping `torch.empty` and its kin for the whole process instead would
break `torch.device("meta")`, and transformers would then load garbage.
"""

import contextlib
import importlib
import logging
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch

# A Megatron module that these do not pull in keeps the real torch, and raises on CUDA calls.
MODULES = ("models.gpt.gpt_layer_specs", "optimizer", "pipeline_parallel")
CUDA_ONLY = ("transformer_engine", "apex", "amp_C")  # Megatron uses these wherever they import


class _Overlay:
    def __init__(self, real: Any, **changes: Any) -> None:
        vars(self).update(changes, _real=real)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


class _Stream:
    """The side stream, and its event, on which the experts' token counts go to the host."""

    def wait_stream(self, other: Any) -> None: ...

    def synchronize(self) -> None: ...

    def record_event(self) -> "_Stream":
        return self


def _on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def wrapper(*args: Any, **kwargs: Any) -> torch.Tensor:
        if kwargs.get("device") == "cuda":
            kwargs["device"] = "cpu"
        return factory(*args, **kwargs)

    return wrapper


def _tensor_type(self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """Megatron's optimisers recognise dtypes by names such as "torch.cuda.FloatTensor"."""
    result = torch._C.TensorBase.type(self, *args, **kwargs)
    caller = sys._getframe(1).f_globals.get("__name__", "")
    if isinstance(result, str) and caller.startswith("megatron.core.optimizer"):
        return result.replace("torch.", "torch.cuda.")
    return result


def _unless_alone(collective: Callable[..., Any]) -> Callable[..., Any]:
    """With one replica these are in place and change nothing, but gloo would copy every buffer."""
    return lambda *args, group, **kwargs: (
        collective(*args, group=group, **kwargs) if group.size() > 1 else None
    )


def _import_for_cpu() -> None:
    modules: Any = sys.modules
    modules.update(dict.fromkeys(CUDA_ONLY))  # importing them now raises ImportError
    logging.getLogger("torch.utils.cpp_extension").disabled = True  # it would miss CUDA aloud
    library: Any = torch
    real_compile = library.compile  # Megatron decorates small functions with it at import
    library.compile = lambda function=None, **_: function or (lambda inner: inner)
    try:
        for name in MODULES:
            importlib.import_module(f"megatron.core.{name}")
    finally:
        library.compile = real_compile

    cuda = _Overlay(
        torch.cuda,
        current_device=lambda: "cpu",
        synchronize=lambda: None,
        Stream=_Stream,
        current_stream=_Stream,
        stream=contextlib.nullcontext,
        manual_seed=torch.default_generator.manual_seed,
        get_rng_state=lambda *_, **__: torch.get_rng_state(),
    )
    factories = {name: _on_cpu(getattr(torch, name)) for name in ("tensor", "zeros", "ones")}
    view = _Overlay(torch, cuda=cuda, **factories)
    for name, module in list(sys.modules.items()):
        if name.startswith("megatron.") and vars(module).get("torch") is torch:
            vars(module)["torch"] = view

    buffers = modules["megatron.core.distributed.param_and_grad_buffer"]
    buffers.dist_all_gather_func = _unless_alone(buffers.dist_all_gather_func)
    buffers.dist_reduce_scatter_func = _unless_alone(buffers.dist_reduce_scatter_func)

    # All-to-all wants its split sizes as arrays, and Megatron converts only CUDA tensors.
    modules["megatron.core.transformer.moe.token_dispatcher"].maybe_move_tensor_to_cpu = (
        lambda value, as_numpy=False, **_: (
            value.numpy() if as_numpy and value is not None else value
        )
    )

    # The only two changes that the whole process sees.
    library.Tensor.cuda = lambda self, *_, **__: self
    library.Tensor.type = _tensor_type

    # The RNG tracker now swaps states of the CPU generator, and would warn about just that.
    rng = modules["megatron.core.tensor_parallel.random"]
    rng._get_cuda_rng_state = cuda.get_rng_state
    rng._set_cuda_rng_state = lambda state, *_, **__: torch.set_rng_state(state)
    logging.getLogger(rng.__name__).setLevel(logging.ERROR)


def import_megatron() -> None:
    warnings.filterwarnings("ignore", ".*(Apex|Transformer ?Engine|absl|Mimo)")  # all are optional
    warnings.filterwarnings("ignore", category=FutureWarning)  # about Megatron's calls, not ours
    warnings.filterwarnings(
        "ignore", "full scope is deprecated|The .grad attribute", module="megatron"
    )
    warnings.filterwarnings("ignore", category=SyntaxWarning, module=".*megatron")
    # It would warn that it lays out its own buffers.
    logging.getLogger("megatron.core.distributed.distributed_data_parallel").setLevel(logging.ERROR)
    if not torch.cuda.is_available():
        _import_for_cpu()
