"""SimVP: 12 hours in, 12 hours out, by convolutions alone.

A baseline of "Physics-Constrained Neural Networks for Improved Short-Term Weather Forecasting" (Table 3), after Gao
et al., 2022, with the gated attention of SimVP's second version. docs/hybrids.md lists the departures. This file is
also a complete example of the model contract in docs/own-model.md.

- The encoder downsamples each frame to a quarter of its height and width.
- The translator stacks the frames as channels, and mixes them across time and space.
- The decoder upsamples one feature map per lead into the change since the last observation.
- Not in the paper: the fast recipe adds a linear prediction from the history, as it does for the hybrids.

Terms: a frame is one input state; a lead is a number of steps after the last frame; persistence is the forecast of no
change; a store is a prepared dataset; a recipe is a set of training hyperparameters (docs/training.md).

Axes: B batch, T frames, K leads, M fields, H x W grid points, d width. States are standardized per field.

Copy this file alone; it needs only torch. docs/copying.md shows how to load a checkpoint and standardize an input.

Example:
    import torch
    from simvp import Config, SimVP, forecast

    model = SimVP(Config()).eval()
    history = torch.randn(1, 12, 65, 32, 64)
    with torch.no_grad():
        print(model(history).shape)  # the next 12 hours
        for state in forecast(model, history, steps=2):
            print(state.std())
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

LEVELS = (50, 100, 150, 200, 250, 300, 400, 500, 600, 700, 850, 925, 1000)  # hPa


@dataclass(frozen=True)
class Config:
    """The model's settings. The defaults are the paper's baseline."""

    # The data. train.py takes these from the store. Lists, NumPy arrays and xarray coordinates are accepted.
    fields: tuple[str, ...] = tuple(f"{variable}{level}" for variable in "ztquv" for level in LEVELS)
    latitudes: tuple[float, ...] = tuple(-38.671875 + 1.40625 * row for row in range(32))  # the South Pacific
    longitudes: tuple[float, ...] = tuple(175.78125 + 1.40625 * column for column in range(64))
    std: tuple[float, ...] = ()  # per field, in physical units
    change_std: tuple[float, ...] = ()  # standard deviation of the change over step_hours; if empty, std / 10
    step_hours: int = 1

    # The network
    frames: int = 12
    leads: int = 12  # steps that training supervises
    dim: int = 16  # width of the encoder and the decoder; the M output fields are linear in this many channels
    translator_dim: int = 256  # unused if depth is 1
    depth: int = 4  # translator blocks
    extrapolation_order: int = 0  # not in the paper: the order of `extrapolate_changes`; 0 disables it

    def __post_init__(self) -> None:
        object.__setattr__(self, "fields", tuple(str(getattr(field, "values", field)) for field in self.fields))
        for name in ("latitudes", "longitudes", "std", "change_std"):
            object.__setattr__(self, name, tuple(map(float, getattr(self, name))))
        if self.std or self.change_std:
            for name in ("std", "change_std"):
                count = len(getattr(self, name))
                if count != len(self.fields) and (count or name != "change_std"):
                    raise ValueError(f"{name} must have one value for each field ({len(self.fields)}), got {count}")
        for name in ("step_hours", "frames", "leads", "dim", "translator_dim", "depth"):
            if getattr(self, name) < 1:
                raise ValueError(f"{name} must be >= 1, got {getattr(self, name)}")
        if self.extrapolation_order < 0:
            raise ValueError(f"extrapolation_order must be >= 0, got {self.extrapolation_order}")
        if self.dim % 2:
            raise ValueError(f"dim must be even for GroupNorm's 2 groups, got {self.dim}")

    @property
    def leads_per_call(self) -> int:
        """The number of leads K that one call returns. Each takes its skip connection from one frame."""
        # With extrapolation, half of `leads`: training then includes a second call, on a constant history.
        leads = math.ceil(self.leads / 2) if self.extrapolation_order else self.leads
        return min(leads, self.frames)


# Each size lists its changes to Config. A store overrides the fields and the grid; tiny's define the demo store.
SIZES: dict[str, dict[str, Any]] = {
    "paper": {},
    "small": dict(frames=6, leads=6, dim=32, translator_dim=96, depth=2),
    "tiny": dict(
        fields=tuple(f"{variable}{level}" for variable in "ztquv" for level in (250, 500, 850)),
        latitudes=tuple(-50.625 + 1.40625 * row for row in range(16)),
        longitudes=tuple(180 + 1.40625 * column for column in range(32)),
        frames=6,
        leads=6,
        depth=1,
    ),
}

# Section A.3. What it omits (betas, patience and some batch sizes) comes from the authors' code.
PAPER_RECIPE: dict[str, Any] = dict(
    leads=Config.leads, epochs=20, patience=5, batch_size=32, lr=5e-4, betas=[0.9, 0.9], loss="mse"
)
RECIPES: dict[str, dict[str, Any]] = {
    "paper": PAPER_RECIPE,
    "small": PAPER_RECIPE | dict(leads=SIZES["small"]["leads"], epochs=10, batch_size=4, lr=2e-3, warmup_epochs=0.2),
    "tiny": PAPER_RECIPE | dict(leads=SIZES["tiny"]["leads"], epochs=1.5, batch_size=4, lr=1e-2),
}
# The fast recipe overrides SIZES and RECIPES, and is the default at small and tiny size. Its loss measures each field's
# error in units of change_std.
FAST_RECIPE: dict[str, Any] = dict(extrapolation_order=4, optimizer="muon", error_scale="change", lr_factors=False)
NAMED_RECIPES: dict[str, dict[str, dict[str, Any]]] = {
    "fast": {
        "paper": FAST_RECIPE | dict(leads=24, lr=2.5e-3),
        "small": FAST_RECIPE | dict(leads=12, lr=1e-2),
        "tiny": FAST_RECIPE | dict(leads=12, epochs=0.25, lr=2e-2),
    }
}
STORE = "south-pacific"  # train.py reads stores/south-pacific by default


# ---- Inputs


def compute_change_scale(config: Config) -> Tensor:
    """Return the typical change of each standardized field over one step, [M, 1, 1]: the unit of network outputs."""
    if not config.change_std:
        return torch.full((len(config.fields), 1, 1), 0.1)
    ratios = [change_std / std for change_std, std in zip(config.change_std, config.std, strict=True)]
    return torch.tensor(ratios).clamp(min=1e-3).view(-1, 1, 1)


def check_history_shape(history: Tensor, config: Config) -> None:
    """Raise ValueError unless `history` is [B, frames, M, H, W]."""
    expected = [config.frames, len(config.fields), len(config.latitudes), len(config.longitudes)]
    if list(history.shape[1:]) != expected:
        raise ValueError(f"this model takes history of shape [batch, {str(expected)[1:-1]}], got {list(history.shape)}")


def append_changes(history: Tensor, change_scale: Tensor) -> Tensor:
    """Append to each frame its difference from the previous one, before autocast rounds both: [B, T, 2M, H, W]."""
    changes = history.diff(dim=1, prepend=history[:, :1])
    return torch.cat([history, changes / change_scale], 2)


def extrapolate_changes(history: Tensor, config: Config) -> tuple[Tensor, Tensor]:
    """Predict the change over each of the next K steps linearly: change[t] = sum_i a[i] * change[t - 1 - i].

    Returns the changes, [B, K, M, H, W], and their expected error relative to persistence's, [B, K, M, 1, 1].
    These are 0 and 1 if `extrapolation_order` is 0, or if the history is constant. Burg's method fits the coefficients
    to each sample and field, over all grid points, and always gives a stable recurrence. The error is that of each
    step's change; models that predict the change since the last frame use it as an approximation.
    """
    changes = history.diff(dim=1)
    coefficients: list[Tensor | float] = []
    error_variance = torch.ones_like(history[:, :1, :, :1, :1])  # of one step
    forward_error = backward_error = changes
    for _ in range(min(config.extrapolation_order, config.frames - 2)):
        forward, backward = forward_error[:, 1:], backward_error[:, :-1]
        energy = (forward**2 + backward**2).mean((1, 3, 4), keepdim=True)
        reflection = 2 * (forward * backward).mean((1, 3, 4), keepdim=True) / (energy + 1e-12)  # in [-1, 1]
        forward_error = forward - reflection * backward
        backward_error = backward - reflection * forward
        error_variance = error_variance * (1 - reflection**2).clamp(min=1e-6)
        pairs = zip(coefficients, reversed(coefficients), strict=True)
        coefficients = [*(a - reflection * b for a, b in pairs), reflection]  # Levinson's recursion
    if config.extrapolation_order and config.frames == 2:  # one change allows no fit: use a Gaussian decay over 6 h
        coefficients = [math.exp(-((config.step_hours / 6) ** 2))]

    def extend_autoregression(series: list[Tensor], zero: Tensor) -> Tensor:
        for _ in range(config.leads_per_call):
            series.append(sum((a * value for a, value in zip(coefficients, reversed(series), strict=False)), zero))
        return torch.cat(series, 1)

    predicted = extend_autoregression(
        [change[:, None] for change in changes.unbind(1)], torch.zeros_like(history[:, :1])
    )
    impulse_response = extend_autoregression([torch.ones_like(error_variance)], torch.zeros_like(error_variance))[
        :, :-1
    ]
    relative_error = (error_variance * impulse_response.square().cumsum(1)).sqrt().clamp(max=1)
    return predicted[:, -config.leads_per_call :], relative_error


def get_next_history(history: Tensor, states: Tensor, config: Config) -> Tensor:
    """Return the input of the next call: the newest T frames of `history` and the predicted `states`.

    Extrapolating a forecast amplifies its errors at every call. So with `extrapolation_order`, the next call gets only
    the last state, as a constant history. Training covers such a call unless `leads` is 1.
    """
    if config.extrapolation_order and config.leads > 1:
        return states[:, -1:].expand_as(history).contiguous()
    return torch.cat([history, states], 1)[:, -config.frames :]


# ---- The network


class ConvUnit(nn.Sequential):
    """A 3 x 3 convolution, GroupNorm and SiLU. `stride` downsamples the grid, and `upscale` upsamples it."""

    def __init__(self, in_channels: int, out_channels: int, stride: int = 1, upscale: int = 1) -> None:
        super().__init__(
            nn.Conv2d(in_channels, upscale**2 * out_channels, 3, stride, padding=1),
            nn.PixelShuffle(upscale) if upscale > 1 else nn.Identity(),
            nn.GroupNorm(2, out_channels),
            nn.SiLU(),
        )


class TranslatorBlock(nn.Module):
    """Gated spatiotemporal attention (gSTA) and a convolutional MLP, then a projection to `out_channels`."""

    def __init__(self, dim: int, out_channels: int) -> None:
        super().__init__()
        self.norm = nn.GroupNorm(1, dim)
        self.attention = nn.Sequential(
            nn.Conv2d(dim, dim, 1),
            nn.GELU(),
            nn.Conv2d(dim, dim, 5, padding=2, groups=dim),
            nn.Conv2d(dim, dim, 7, padding=9, dilation=3, groups=dim),
            nn.Conv2d(dim, 2 * dim, 1),
            nn.GLU(1),  # one half of the channels gates the other
            nn.Conv2d(dim, dim, 1),
        )
        self.mlp = nn.Sequential(
            nn.GroupNorm(1, dim),
            nn.Conv2d(dim, 8 * dim, 1),
            nn.Conv2d(8 * dim, 8 * dim, 3, padding=1, groups=8 * dim),
            nn.GELU(),
            nn.Conv2d(8 * dim, dim, 1),
        )
        self.layer_scales = nn.Parameter(torch.full((2, dim, 1, 1), 0.01))  # of the attention and of the MLP
        self.resize = nn.Identity() if out_channels == dim else nn.Conv2d(dim, out_channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        normalized = self.norm(x)
        x = x + self.layer_scales[0] * (normalized + self.attention(normalized))  # gSTA has an inner residual
        x = x + self.layer_scales[1] * self.mlp(x)
        return self.resize(x)


class SimVP(nn.Module):
    """Encoder, translator and decoder, with one skip connection at full resolution."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        dim = config.dim
        widths = [config.frames * dim, *[config.translator_dim] * (config.depth - 1), config.leads_per_call * dim]
        self.config = config
        self.change_scale = nn.Buffer(compute_change_scale(config), persistent=False)
        self.lead_steps = nn.Buffer(torch.arange(1.0, config.leads_per_call + 1).view(-1, 1, 1, 1), persistent=False)
        self.stem = ConvUnit(2 * len(config.fields), dim)
        self.encoder = nn.Sequential(ConvUnit(dim, dim, stride=2), ConvUnit(dim, dim), ConvUnit(dim, dim, stride=2))
        self.translator = nn.Sequential(*(TranslatorBlock(*pair) for pair in pairwise(widths)))
        self.decoder = nn.Sequential(ConvUnit(dim, dim, upscale=2), ConvUnit(dim, dim), ConvUnit(dim, dim, upscale=2))
        self.last = ConvUnit(dim, dim)
        self.head = nn.Conv2d(dim, len(config.fields), 1, bias=False)
        nn.init.zeros_(self.head.weight)  # the untrained network predicts no change

    def forward(self, history: Tensor) -> Tensor:
        """Return the K states [B, K, M, H, W] that follow `history` [B, T, M, H, W]."""
        check_history_shape(history, self.config)
        batch, frame_count, _, rows, columns = history.shape
        lead_count = self.config.leads_per_call

        x = append_changes(history, self.change_scale).flatten(0, 1)
        x = F.pad(x, (0, -columns % 4, 0, -rows % 4))  # to multiples of the total stride
        skip = self.stem(x)  # [B * T, d, H, W]
        x = self.encoder(skip)  # [B * T, d, H / 4, W / 4]

        x = x.unflatten(0, (batch, frame_count)).flatten(1, 2)  # [B, T * d, H / 4, W / 4]
        x = self.translator(x)  # [B, K * d, H / 4, W / 4]
        x = x.unflatten(1, (lead_count, -1)).flatten(0, 1)  # [B * K, d, H / 4, W / 4]

        skip = skip.unflatten(0, (batch, frame_count))[:, -lead_count:].flip(1)  # the newest frame for the first lead
        x = self.last(self.decoder(x) + skip.flatten(0, 1))  # [B * K, d, H, W]
        mean_change = self.head(x).unflatten(0, (batch, lead_count))[..., :rows, :columns]  # per step, up to each lead

        extrapolated_changes, relative_error = extrapolate_changes(history, self.config)  # 0 and 1 in the paper's model
        extrapolated_states = history[:, -1:] + extrapolated_changes.cumsum(1)
        return extrapolated_states + relative_error * self.lead_steps * self.change_scale * mean_change


Model = SimVP
BLOCKS = (ConvUnit, TranslatorBlock)  # the units of --compile and --recompute
REPLAY = False  # train.py --replay has not been tested on this model


# ---- Training rollout and forecast. The signatures are those of docs/own-model.md; some arguments are unused here.


def rollout(
    model: nn.Module,
    config: Config,
    batch: Mapping[str, Tensor],
    loss: Callable[[Tensor, int], Tensor],
    stage: Mapping[str, Any],
) -> Iterator[Tensor]:
    """Yield the mean loss over the targets, as one term for each call of `model`."""
    history = batch["history"]
    target_count = batch["targets"].shape[1]
    for offset in range(0, target_count, config.leads_per_call):
        states = model(history)[:, : target_count - offset]
        losses = [loss(state, index) for index, state in enumerate(states.unbind(1), offset)]
        yield torch.stack(losses).sum() / target_count
        history = get_next_history(history, states.detach(), config)


def forecast(
    model: SimVP, history: Tensor, steps: int, *, static: Tensor | None = None, calendar: Tensor | None = None
) -> Iterator[Tensor]:
    """Yield the states 1 to `steps` steps after `history` [B, T, M, H, W]. `get_next_history` links the calls."""
    for offset in range(0, steps, model.config.leads_per_call):
        states = model(history)
        yield from states[:, : steps - offset].unbind(1)
        history = get_next_history(history, states, model.config)
