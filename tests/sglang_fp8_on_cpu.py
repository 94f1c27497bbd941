"""SGLang's server with FP8 weights on a CPU. Its start, loading and checksums are a GPU's own.

Only the two matrix products, which are GPU kernels, are done in plain torch.
"""

import torch.nn.functional as F

from areal_hex.generator import sglang_server

sglang_server.install_hooks(forking=False)

from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput  # noqa: E402
from sglang.srt.layers.quantization import fp8, fp8_utils  # noqa: E402


def product(x, values, scales, bias=None):
    return F.linear(x, fp8_utils.block_quant_dequant(values, scales, [128, 128], x.dtype), bias)


def linear(_, layer, x, bias=None):
    return product(x, layer.weight, layer.weight_scale_inv, bias)


def experts(_, layer, dispatch_output):
    x, chosen, total = dispatch_output.hidden_states, dispatch_output.topk_output, 0
    for n in range(len(layer.w2_weight)):
        gate, up = product(x, layer.w13_weight[n], layer.w13_weight_scale_inv[n]).chunk(2, 1)
        share = (chosen.topk_weights * (chosen.topk_ids == n)).sum(1, keepdim=True)
        total += share * product(
            F.silu(gate) * up, layer.w2_weight[n], layer.w2_weight_scale_inv[n]
        )
    return StandardCombineInput(total.to(x.dtype))


fp8._is_cpu = False  # or it would ask for AMX, and repack the weights
fp8.Fp8LinearMethod.apply, fp8.Fp8MoEMethod.apply = linear, experts

if __name__ == "__main__":
    sglang_server.serve()
