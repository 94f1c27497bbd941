"""Rotary angles, computed once for the trainer and the embedded engine so that they agree."""

import torch

from areal_hex.spec.model import ModelConfig


def rope_angles(config: ModelConfig, positions: int, device: torch.device) -> torch.Tensor:
    """[positions, head_dim]: each pair's angle, once for either half of a head."""
    exponents = torch.arange(0, config.head_dim, 2).float() / config.head_dim
    frequencies = torch.tensor(config.rope_stretch()) / config.rope.rope_theta**exponents
    return torch.outer(torch.arange(positions).float(), frequencies).repeat(1, 2).to(device)
