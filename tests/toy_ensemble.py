"""A stochastic model file with a known forecast: each step adds half of the last change, and noise[0] / 10."""

from dataclasses import dataclass

import torch
from torch import nn


@dataclass(frozen=True)
class Config:
    fields: tuple[str, ...] = ("z500", "msl")
    latitudes: tuple[float, ...] = (-60.0, -20.0, 20.0, 60.0)
    longitudes: tuple[float, ...] = tuple(45.0 * i for i in range(8))
    step_hours: int = 6
    frames: int = 2
    min_frames: int = 1
    noise_dim: int = 3


class Model(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.unused = nn.Parameter(torch.zeros(1))  # the optimizer needs a parameter

    def forward(self, previous, state):
        return state + (state - previous) / 2 + 0 * self.unused


SIZES = dict(paper={}, tiny={})
RECIPES = {size: dict(leads=1, epochs=1, batch_size=2, lr=1e-2) for size in SIZES}


def forecast(model, history, steps, *, static=None, calendar=None, noise=None):
    previous = history[:, 0]
    state = history[:, -1]
    for step in range(steps):
        next_state = model(previous, state)
        if noise is not None:
            next_state = next_state + noise[:, step, 0, None, None, None] / 10
        previous = state
        state = next_state
        yield state


def rollout(model, config, batch, loss, stage):
    yield loss(next(forecast(model, batch["history"], 1)), 0)
