"""Linear extrapolation with fitted factors, as a model file: a baseline of benchmarks/skill.py.

    state[k] = last frame + factor[k, field] * (last frame - previous frame)

The `extrapolation` baseline of evaluate.py has the fixed factor k.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Config:
    fields: tuple[str, ...] = ("z500",)
    latitudes: tuple[float, ...] = tuple(range(30, 62, 2))
    longitudes: tuple[float, ...] = tuple(range(0, 64, 2))
    step_hours: int = 1
    frames: int = 2
    leads: int = 6


SIZES: dict[str, dict[str, Any]] = {"paper": {}, "small": {}, "tiny": {}}
RECIPES = {size: dict(leads=Config.leads, batch_size=4, lr=0.03) for size in SIZES}


class Model(nn.Module):
    """Maps a history [B, frames, M, H, W] to the next states [B, leads, M, H, W]."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.factors = nn.Parameter(torch.zeros(config.leads, len(config.fields), 1, 1))  # of each step's change

    def forward(self, history: Tensor) -> Tensor:
        last_change = history[:, -2:].diff(dim=1)
        return history[:, -1:] + self.factors.cumsum(0) * last_change


def rollout(
    model: nn.Module,
    config: Config,
    batch: Mapping[str, Tensor],
    loss: Callable[[Tensor, int], Tensor],
    stage: Mapping[str, Any],
) -> Iterator[Tensor]:
    """Yield the mean loss over the targets, as one term."""
    states = model(batch["history"])
    yield torch.stack([loss(states[:, index], index) for index in range(batch["targets"].shape[1])]).mean()


def forecast(
    model: Model, history: Tensor, steps: int, *, static: Tensor | None = None, calendar: Tensor | None = None
) -> Iterator[Tensor]:
    """Yield the states 1 to `steps` steps after `history`. Each call's output is the next input."""
    for offset in range(0, steps, len(model.factors)):
        states = model(history)
        yield from states[:, : steps - offset].unbind(1)
        history = torch.cat([history, states], 1)[:, -2:]
