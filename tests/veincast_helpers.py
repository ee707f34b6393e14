"""Minimal VeinCast models for tests."""

import torch
from torch import nn

from nanoweather.veincast import Config, VeinCast

MIXED_FIELDS = ("z500", "t2m", "z850", "t850", "q700", "u500", "v925", "msl", "u10")
NARROW = dict(dim=8, heads=2, latent_dim=12, latent_heads=3, wide_dim=10, top_k=2, slots=3, drop_path=0.0)
SHALLOW = dict(depths=(2, 2), latent_depths=(2, 1, 1), patch=2, window=(2, 4))


def make_grid(row_count, column_count, longitude_span=360):
    latitudes = tuple(torch.linspace(-80, 80, row_count).tolist())
    longitudes = tuple(longitude_span * column / column_count for column in range(column_count))
    return dict(latitudes=latitudes, longitudes=longitudes)


def build_perturbed_model(**settings):
    """Return a model in which every weight affects the output. At initialization the gates are almost closed."""
    torch.manual_seed(0)
    model = VeinCast(Config(**(dict(fields=MIXED_FIELDS) | NARROW | SHALLOW | settings))).eval()
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    return model


class RecordingModel(nn.Module):
    """A mock model that adds one to its input and records its arguments."""

    def __init__(self):
        super().__init__()
        self.increment = nn.Parameter(torch.ones(()))
        self.calls = []

    def forward(self, x, **keywords):
        self.calls.append(dict(keywords, x=x))
        return x + self.increment
