"""The GPU catalogue.

Figures are the makers' data sheets: dense 16-bit TFLOPS of the SXM part where there is one, and
the link (NVLink or xGMI, else PCIe x16) in one direction. FP32 is without tensor cores, which
torch leaves unused for it.
"""

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from areal_hex.spec.documents import AnyCase, Section
from areal_hex.spec.errors import suggestion


class Gpu(Section):
    name: str
    tflops: float = Field(gt=0, le=1e6)
    memory_gb: float = Field(gt=0, le=1e6)
    memory_gb_per_s: float = Field(gt=0, le=1e7)
    link_gb_per_s: float = Field(32, gt=0, le=1e6)
    fp8_tflops: float | None = Field(None, gt=0, le=1e6)
    fp32_tflops: float | None = Field(None, gt=0, le=1e6)
    bf16: bool = True
    vendor: Annotated[Literal["nvidia", "amd"], AnyCase] = "nvidia"

    def runs(self, engine: Literal["sglang", "embedded", "megatron"], precision: str) -> bool:
        """Whether the card has the precision, and the engine has kernels for both.

        SGLang's GPU kernels are 16-bit, and even in fp16 its packages have them only from compute
        capability 8.0 on, where bf16 begins. It reloads FP8 weights in place only on NVIDIA cards
        that compute in FP8.
        """
        if precision == "fp32" or (precision == "fp16" and engine != "sglang"):
            return engine != "sglang"
        has_fp8 = self.fp8_tflops is not None and self.vendor == "nvidia"
        return self.bf16 and (precision != "fp8" or has_fp8)


def _sheet(
    tflops: float,
    memory: float,
    speed: float,
    link: float,
    fp32: float | None = None,
    fp8: float | None = None,
    **rest: Any,
) -> dict[str, Any]:
    return {
        "tflops": tflops,
        "memory_gb": memory,
        "memory_gb_per_s": speed,
        "link_gb_per_s": link,
        "fp32_tflops": fp32,
        "fp8_tflops": fp8,
        **rest,
    }


CATALOGUE = {
    "a10": _sheet(125, 24, 600, 32, fp32=31.2),
    "a100-40": _sheet(312, 40, 1555, 300, fp32=19.5),
    "a100-40-pcie": _sheet(312, 40, 1555, 32, fp32=19.5),
    "a100-80": _sheet(312, 80, 2039, 300, fp32=19.5),
    "a100-80-pcie": _sheet(312, 80, 1935, 32, fp32=19.5),
    "a30": _sheet(165, 24, 933, 32, fp32=10.3),
    "a40": _sheet(149.7, 48, 696, 32, fp32=37.4),
    "a5000": _sheet(111.1, 24, 768, 32, fp32=27.8),
    "a6000": _sheet(154.8, 48, 768, 32, fp32=38.7),
    "a800": _sheet(312, 80, 2039, 200, fp32=19.5),
    "b200": _sheet(2250, 180, 7700, 900, fp32=75, fp8=4500),
    "gh200": _sheet(989, 96, 4000, 450, fp32=67, fp8=1979),
    "h100": _sheet(989, 80, 3350, 450, fp32=67, fp8=1979),
    "h100-nvl": _sheet(835.5, 94, 3900, 64, fp32=60, fp8=1670.5),
    "h100-pcie": _sheet(756.5, 80, 2000, 64, fp32=51.2, fp8=1513),
    "h20": _sheet(148, 96, 4000, 450, fp32=44, fp8=296),
    "h200": _sheet(989, 141, 4800, 450, fp32=67, fp8=1979),
    "h800": _sheet(989, 80, 3350, 200, fp32=67, fp8=1979),
    "l20": _sheet(119.5, 48, 864, 32, fp32=59.8, fp8=239),
    "l4": _sheet(121, 24, 300, 32, fp32=30.3, fp8=242),
    "l40": _sheet(181, 48, 864, 32, fp32=90.5, fp8=362),
    "l40s": _sheet(362, 48, 864, 32, fp32=91.6, fp8=733),
    "mi300x": _sheet(1307, 192, 5300, 448, fp32=163.4, fp8=2610, vendor="amd"),
    "p100": _sheet(21.2, 16, 732, 80, fp32=10.6, bf16=False),
    "rtx3090": _sheet(71, 24, 936, 32, fp32=35.6),
    "rtx4090": _sheet(165.2, 24, 1008, 32, fp32=82.6, fp8=330.3),
    "rtx8000": _sheet(130.5, 48, 672, 16, fp32=16.3, bf16=False),
    "t4": _sheet(65, 16, 300, 16, fp32=8.1, bf16=False),
    "v100": _sheet(125, 16, 900, 150, fp32=15.7, bf16=False),
    "v100-32": _sheet(125, 32, 900, 150, fp32=15.7, bf16=False),
    "v100s": _sheet(130, 32, 1134, 16, fp32=16.4, bf16=False),
}


def catalogue_name(written: str) -> str | None:
    """`H100 PCIe` and `h100_pcie` are both `h100-pcie`."""
    plain = re.sub(r"[\s_-]", "", written.lower())
    return next((name for name in CATALOGUE if name.replace("-", "") == plain), None)


def _complete(given: Any) -> Any:
    """A name takes the catalogue's entry; a mapping overrides that entry or defines a new GPU."""
    if not isinstance(given, dict | Gpu):
        given = {"name": str(given)}
    if isinstance(given, Gpu):
        return given
    given = {str(key).lower(): value for key, value in given.items()}
    written = str(given.get("name", ""))
    if name := catalogue_name(written):
        return CATALOGUE[name] | given | {"name": name}
    if written and "tflops" not in given:
        forms = " or ".join(name for name in CATALOGUE if name.startswith(f"{written.lower()}-"))
        hint = f"write {forms}." if forms else suggestion(written, CATALOGUE)
        raise ValueError(
            f"unknown GPU '{written}'; {hint} (To define a new one, "
            "give name, tflops, memory_gb and memory_gb_per_s.)"
        )
    return given


NamedGpu = Annotated[Gpu, BeforeValidator(_complete)]
