"""AdamW for the papers' recipes, Muon for the fast recipe, and the learning-rate schedule of both."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from nanoweather import distributed

MUON_MOMENTUM = 0.95
NEWTON_SCHULZ_STEPS = 5
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)  # Jordan et al., 2024
MATMUL_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d)


def orthogonalize_matrices(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Bring the singular values of [count, rows, columns], rows <= columns, near 1 by Newton-Schulz iteration."""
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    x = (matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=1e-12)).to(dtype)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = torch.bmm(x, x.mT)  # G = X X^T
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)  # b G + c G^2
        x = torch.baddbmm(x, polynomial, x, beta=a)  # a X + (b G + c G^2) X
    return x.to(matrices.dtype)


class Optimizer(torch.optim.AdamW):
    """AdamW, except in groups marked `muon`. Those take the step of torch.optim.Muon, scaled to match AdamW's RMS.

    torch's Muon processes one matrix at a time, rejects convolutions, and always uses bf16, which CPUs without
    hardware support emulate slowly.
    """

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        """Update every parameter that has a gradient."""
        all_groups = self.param_groups
        dtype = torch.bfloat16 if distributed.get_fastest_precision() == "bf16" else torch.float32
        # A matrix and its transpose have the same update, so their groups share one batched iteration.
        muon_batches: dict[tuple[Any, ...], list[Tensor]] = defaultdict(list)
        for group in all_groups:
            if group["muon"]:  # its parameters have one shape
                matrix_shape = len(group["params"][0]), math.prod(group["params"][0].shape[1:])
                key = min(matrix_shape), max(matrix_shape), group["lr"], group["weight_decay"]
                muon_batches[key] += [parameter for parameter in group["params"] if parameter.grad is not None]
        for (_, column_count, lr, weight_decay), parameters in muon_batches.items():
            if parameters:
                updates = self.compute_muon_updates(parameters, dtype)
                torch.foreach.mul_(parameters, 1 - lr * weight_decay)
                torch.foreach.sub_(parameters, updates, alpha=0.2 * lr * math.sqrt(column_count))
        self.param_groups = [group for group in all_groups if not group["muon"]]
        try:
            super().step()
        finally:
            self.param_groups = all_groups

    def compute_muon_updates(self, parameters: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
        """Advance the momentum of `parameters`, and return their orthogonalized Nesterov updates."""
        for parameter in parameters:
            if not self.state[parameter]:
                self.state[parameter] = dict(step=torch.zeros(()), momentum=torch.zeros_like(parameter))
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        momenta = [self.state[parameter]["momentum"] for parameter in parameters]
        torch.foreach.lerp_(momenta, gradients, 1 - MUON_MOMENTUM)
        matrices = [update.flatten(1) for update in torch.foreach.lerp(gradients, momenta, MUON_MOMENTUM)]
        is_tall = [matrix.shape[0] > matrix.shape[1] for matrix in matrices]
        wide_matrices = [matrix.T if tall else matrix for matrix, tall in zip(matrices, is_tall, strict=True)]
        updates = orthogonalize_matrices(torch.stack(wide_matrices), dtype)
        return [
            (update.T if tall else update).reshape(parameter.shape)
            for update, tall, parameter in zip(updates, is_tall, parameters, strict=True)
        ]

    def set_learning_rate(self, learning_rate: float) -> None:
        """Set each group's learning rate to `learning_rate` times its factor."""
        for group in self.param_groups:
            group["lr"] = learning_rate * group["factor"]


def build_optimizer(model: nn.Module, stage: Mapping[str, Any], factors: Mapping[str, float]) -> Optimizer:
    """Group the parameters of `model`. `factors` scale the learning rate by prefix of the parameter name.

    Only the weights of linear and convolution layers decay or use Muon. The groups and their order are part of the
    stored optimizer state.
    """
    layers_by_weight = {layer.weight: layer for layer in model.modules() if isinstance(layer, MATMUL_LAYERS)}
    groups: dict[tuple[Any, ...], dict[str, Any]] = {}
    for name, parameter in model.named_parameters():
        layer = layers_by_weight.get(parameter)
        weight_decay = 0.0 if layer is None else stage["weight_decay"]
        factor = next((factor for prefix, factor in factors.items() if name.startswith(prefix)), 1.0)
        use_muon = stage["optimizer"] == "muon" and layer is not None and getattr(layer, "groups", 1) == 1
        key = weight_decay, factor, parameter.shape if use_muon else None
        group = groups.setdefault(key, dict(params=[], weight_decay=weight_decay, factor=factor, muon=use_muon))
        group["params"].append(parameter)
    return Optimizer(groups.values(), stage["lr"], tuple(stage["betas"]), fused=True)


def get_learning_rate(peak: float, warmup_steps: int, total_steps: int, step: int) -> float:
    """Return the learning rate at `step`: linear warm-up, then a cosine that reaches zero after the last step."""
    if step < warmup_steps:
        return peak * (step + 1) / warmup_steps
    return peak * (1 + math.cos(math.pi * (step - warmup_steps) / (total_steps - warmup_steps))) / 2
