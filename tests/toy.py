"""A minimal model file. Its forecast is persistence until it has been trained."""

from dataclasses import dataclass

import torch
from torch import nn


@dataclass(frozen=True)
class Config:
    fields: tuple[str, ...] = ("z500", "msl")
    latitudes: tuple[float, ...] = (-60.0, -20.0, 20.0, 60.0)
    longitudes: tuple[float, ...] = tuple(45.0 * index for index in range(8))
    step_hours: int = 6
    frames: int = 1
    kernel: tuple[int, int] = (3, 3)
    root: bool = False  # makes the gradient non-finite: the derivative of sqrt at 0


class Model(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.root = config.root
        field_count = len(config.fields)
        self.conv = nn.Conv2d(config.frames * field_count, field_count, config.kernel, padding="same")
        nn.init.zeros_(self.conv.weight)
        nn.init.zeros_(self.conv.bias)

    def forward(self, history):
        change = self.conv(history.flatten(1, 2))
        return history[:, -1] + (change.sqrt() if self.root else change)


SIZES = dict(paper={}, tiny={})
RECIPES = {size: dict(leads=(1, 2), epochs=(2, 1), batch_size=2, lr=1e-2) for size in SIZES}


def forecast(model, history, steps, *, static=None, calendar=None):
    for _ in range(steps):
        state = model(history)
        yield state
        history = torch.cat([history[:, 1:], state.detach()[:, None]], 1)


def rollout(model, config, batch, loss, stage):
    lead_count = batch["targets"].shape[1]
    for lead_index, state in enumerate(forecast(model, batch["history"], lead_count)):
        yield loss(state, lead_index) / lead_count
