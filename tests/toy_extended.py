"""A small model file with the optional parts of the contract: statistics, named recipes and a noise input."""

from dataclasses import dataclass

import torch
from torch import nn


@dataclass(frozen=True)
class Config:
    fields: tuple[str, ...] = ("z500", "msl")
    latitudes: tuple[float, ...] = (-60.0, -20.0, 20.0, 60.0)
    longitudes: tuple[float, ...] = tuple(45.0 * index for index in range(8))
    change_std: tuple[float, ...] = ()
    max_abs: tuple[float, ...] = ()
    step_hours: int = 6
    frames: int = 1
    bias: bool | None = None
    noise_dim: int = 0


class Model(nn.Module):
    def __init__(self, config):
        super().__init__()
        field_count = len(config.fields)
        self.conv = nn.Conv2d(field_count, field_count, 3, padding="same", bias=bool(config.bias))
        nn.init.zeros_(self.conv.weight)
        self.offset = nn.Parameter(torch.zeros(len(config.latitudes), len(config.longitudes)))
        self.unused = nn.Linear(2, 2)  # never receives a gradient
        if config.noise_dim:
            self.noise_projection = nn.Linear(config.noise_dim, field_count, bias=False)
            nn.init.normal_(self.noise_projection.weight, std=1e-3)

    def forward(self, state, noise):
        state = state + 0.1 * (self.conv(state) + self.offset)
        return state if noise is None else state + self.noise_projection(noise)[..., None, None]


SIZES = dict(paper={}, tiny={})
RECIPES = {size: dict(leads=1, epochs=2, batch_size=2, lr=1e-2) for size in SIZES}
NAMED_RECIPES = dict(
    fast=dict(tiny=dict(bias=True, lr=2e-2, error_scale="change")),
    ensemble=dict(tiny=dict(noise_dim=4, leads=2, loss="crps", members=2)),
)


def forecast(model, history, steps, *, static=None, calendar=None, noise=None):
    state = history[:, -1]
    for step in range(steps):
        state = model(state.detach(), None if noise is None else noise[:, step])
        yield state


def rollout(model, config, batch, loss, stage):
    lead_count = batch["targets"].shape[1]
    for lead_index, state in enumerate(forecast(model, batch["history"], lead_count, noise=batch.get("noise"))):
        yield loss(state, lead_index) / lead_count
