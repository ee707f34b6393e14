"""PI-IAM4VP: forecasts hour by hour from 12 observations, its own predictions and the primitive equations.

Paper: "Physics-Constrained Neural Networks for Improved Short-Term Weather Forecasting: A Case Study over the South
Pacific", section 4.4 and Figure 4. The backbone is IAM4VP (Seo et al., 2023). docs/hybrids.md maps the paper to this
file and lists the departures.

- The spatial encoder turns the history X into feature maps at four levels (encoder depths, not pressure levels), once.
- Before each lead, the solver advances the newest state to the target hour, in three 20-minute steps.
- The learned prior (LP) and LP physics are two more spatial encoders, of the newest state and of the solver's forecast.
  Their weighted sum is one entry of the queue, the features of the autoregressive stream Y. The queue is not stored:
  each entry is projected by its own linear layer and added to a running sum.
- The predictor, ConvNeXt blocks conditioned on the lead, transforms the deepest level of history and queue.
- Four decoder stages, one per level, give the change since the last observation.
- Not in the paper: a shortcut adds a learned fraction of the solver's increments to the forecast. The fast recipe also
  adds a linear prediction from the history.
- `physics=False` is IAM4VP: the same layers, with the solver's increment set to zero.

Terms: a frame is one input state; a lead is a number of steps after the last frame; persistence is the forecast of no
change; a store is a prepared dataset; a recipe is a set of training hyperparameters (docs/training.md); an increment is
the change that the solver computes from the primitive equations, the PDEs in pde.py.

Axes: B batch, T frames, K leads, M fields, H x W grid points (south first, west first), d width. States are
standardized per field. Features are channels-last, [B, rows, columns, d]. Shapes with numbers are those of `Config()`.

Copy this file with pde.py. docs/copying.md shows how to load a trained checkpoint and standardize an input.

Example:
    import torch
    from pi_iam4vp import Config, PIIAM4VP, forecast

    model = PIIAM4VP(Config()).eval()
    history = torch.randn(1, 12, 65, 32, 64)
    with torch.no_grad():
        print(model(history).shape)  # the next 12 hours
        for state in forecast(model, history, steps=2):
            print(state.std())
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

if TYPE_CHECKING or not __package__:
    import pde  # a copied or top-level file
else:
    from . import pde  # nanoweather.NAME, or a copy inside another package

LEVELS = (50, 100, 150, 200, 250, 300, 400, 500, 600, 700, 850, 925, 1000)  # hPa
LEAD_POSITION_SCALE = 100  # lead k has the sinusoidal encoding of position 100 k, as in IAM4VP


@dataclass(frozen=True)
class Config:
    """The model's settings. The defaults are the paper's PI-IAM4VP, with the shortcut."""

    # The data. train.py takes these from the store. Lists, NumPy arrays and xarray coordinates are accepted.
    fields: tuple[str, ...] = tuple(f"{variable}{level}" for variable in "ztquv" for level in LEVELS)
    latitudes: tuple[float, ...] = tuple(-38.671875 + 1.40625 * row for row in range(32))  # the South Pacific
    longitudes: tuple[float, ...] = tuple(175.78125 + 1.40625 * column for column in range(64))
    mean: tuple[float, ...] = ()  # per field, in SI units; if empty, the solver assumes a standard atmosphere
    std: tuple[float, ...] = ()
    change_std: tuple[float, ...] = ()  # standard deviation of the change over step_hours; if empty, std / 10
    step_hours: int = 1

    # The network
    frames: int = 12
    leads: int = 12  # steps that training supervises
    dim: int = 64  # width of the encoders and the decoder
    predictor_dim: int = 384
    depth: int = 7  # ConvNeXt blocks
    extrapolation_order: int = 0  # not in the paper: the order of `extrapolate_changes`; 0 disables it

    # The physics
    physics: bool = True  # False keeps every layer and sets the solver's increment to zero
    shortcut: bool = True  # False is the paper's architecture
    physics_weight: float = 0.1  # weight of LP physics in a queue entry, section 4.4
    coarsen: int = 4  # grid points along one side of a solver cell

    def __post_init__(self) -> None:
        object.__setattr__(self, "fields", tuple(str(getattr(field, "values", field)) for field in self.fields))
        for name in ("latitudes", "longitudes", "mean", "std", "change_std"):
            object.__setattr__(self, name, tuple(map(float, getattr(self, name))))
        if self.mean or self.std or self.change_std:
            for name in ("mean", "std", "change_std"):
                count = len(getattr(self, name))
                if count != len(self.fields) and (count or name != "change_std"):
                    raise ValueError(f"{name} must have one value for each field ({len(self.fields)}), got {count}")
        for name in ("step_hours", "frames", "leads", "dim", "predictor_dim", "depth"):
            if getattr(self, name) < 1:
                raise ValueError(f"{name} must be >= 1, got {getattr(self, name)}")
        if self.extrapolation_order < 0:
            raise ValueError(f"extrapolation_order must be >= 0, got {self.extrapolation_order}")
        if not self.physics_weight > 0:
            raise ValueError(f"physics_weight must be > 0, got {self.physics_weight}; set physics=False instead")

    @property
    def leads_per_call(self) -> int:
        """The number of leads K that one call returns: the length of the queue."""
        # With extrapolation, half of `leads`: training then includes a second call, on a constant history.
        return math.ceil(self.leads / 2) if self.extrapolation_order else self.leads


# Each size lists its changes to Config. A store overrides the fields and the grid; tiny's define the demo store.
SIZES: dict[str, dict[str, Any]] = {
    "paper": {},
    "small": dict(coarsen=2, frames=6, leads=6, dim=32, predictor_dim=96, depth=3),
    "tiny": dict(
        fields=tuple(f"{variable}{level}" for variable in "ztquv" for level in (250, 500, 850)),
        latitudes=tuple(-50.625 + 1.40625 * row for row in range(16)),
        longitudes=tuple(180 + 1.40625 * column for column in range(32)),
        frames=3,
        leads=3,
        dim=16,
        predictor_dim=32,
        depth=1,
    ),
}

# Section A.3. What it omits (betas, patience and some batch sizes) comes from the authors' code.
PAPER_RECIPE: dict[str, Any] = dict(
    leads=Config.leads, epochs=20, patience=5, batch_size=16, lr=5e-4, betas=[0.9, 0.9], loss="mse"
)
RECIPES: dict[str, dict[str, Any]] = {
    "paper": PAPER_RECIPE,
    "small": PAPER_RECIPE | dict(leads=SIZES["small"]["leads"], epochs=10, batch_size=4, lr=2e-3, warmup_epochs=0.2),
    "tiny": PAPER_RECIPE | dict(leads=SIZES["tiny"]["leads"], epochs=0.5, batch_size=4, lr=1e-2),
}
# The fast recipe overrides SIZES and RECIPES, and is the default at small and tiny size. Its loss measures each field's
# error in units of change_std.
FAST_RECIPE: dict[str, Any] = dict(extrapolation_order=4, optimizer="muon", error_scale="change", lr_factors=False)
NAMED_RECIPES: dict[str, dict[str, dict[str, Any]]] = {
    "fast": {
        "paper": FAST_RECIPE | dict(leads=24, lr=2.5e-3),
        "small": FAST_RECIPE | dict(leads=12, lr=1e-2),
        "tiny": FAST_RECIPE | dict(frames=6, leads=12, epochs=0.15, lr=2e-2),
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


# ---- The spatial encoder, the learned prior and LP physics


class ChannelsLastConv2d(nn.Conv2d):
    """nn.Conv2d on [B, rows, columns, d], the layout that LayerNorm and linear layers take."""

    def reset_parameters(self) -> None:
        # The weight's gradient is channels-last, and fused optimizers need both in the same layout.
        self.weight.data = torch.empty_like(self.weight, memory_format=torch.channels_last)
        super().reset_parameters()

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


def unpatchify(x: Tensor, size: int) -> Tensor:
    """Pixel shuffle for channels-last features: [B, h, w, size * size * d] to [B, h * size, w * size, d]."""
    batch, height, width, _ = x.shape
    x = x.reshape(batch, height, width, size, size, -1)
    return x.transpose(2, 3).reshape(batch, height * size, width * size, -1)


class ConvUnit(nn.Module):
    """A 3 x 3 convolution, LayerNorm and SiLU. `stride` downsamples the grid, and `upscale` upsamples it."""

    def __init__(self, in_channels: int, out_channels: int, stride: int = 1, upscale: int = 1) -> None:
        super().__init__()
        self.upscale = upscale
        self.conv = ChannelsLastConv2d(in_channels, upscale**2 * out_channels, 3, stride, padding=1)
        self.norm = nn.LayerNorm(out_channels)

    def forward(self, x: Tensor) -> Tensor:
        x = unpatchify(self.conv(x), self.upscale)
        return F.silu(self.norm(x))


class SpatialEncoder(nn.Module):
    """Maps states and their changes, [B, 2M, H, W], to four levels: at full, half, half and quarter resolution."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        dim = config.dim
        self.units = nn.ModuleList(
            [
                ConvUnit(2 * len(config.fields), dim),  # [B, 32, 64, 64]
                ConvUnit(dim, dim, stride=2),  # [B, 16, 32, 64]
                ConvUnit(dim, dim),  # [B, 16, 32, 64]
                ConvUnit(dim, dim, stride=2),  # [B, 8, 16, 64]
            ]
        )

    def forward(self, x: Tensor) -> list[Tensor]:
        x = F.pad(x, (0, -x.shape[3] % 4, 0, -x.shape[2] % 4))  # to multiples of the total stride
        x = x.permute(0, 2, 3, 1).contiguous()
        feature_maps = []
        for unit in self.units:
            x = unit(x)
            feature_maps.append(x)
        return feature_maps


# ---- The predictor and the decoder


class LargeKernelAttention(nn.Module):
    """Multiplies the input by a gate with a receptive field of 23 x 23: two depthwise convolutions, then a 1 x 1."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.near = ChannelsLastConv2d(dim, dim, 5, padding=2, groups=dim)
        self.far = nn.Conv2d(dim, dim, 7, padding=9, dilation=3, groups=dim)
        self.mix = nn.Linear(dim, dim)

    def forward(self, x: Tensor) -> Tensor:
        gate = self.near(x)
        gate = gate.permute(0, 3, 1, 2).contiguous()  # the dilated convolution is faster with channels first
        gate = self.far(gate).permute(0, 2, 3, 1)
        return x * self.mix(gate)


class ConvNeXtBlock(nn.Module):
    """A ConvNeXt V2 block (Woo et al., 2023) with large-kernel attention, conditioned on the lead."""

    def __init__(self, dim: int, lead_dim: int) -> None:
        super().__init__()
        self.attention = LargeKernelAttention(dim)
        self.lead = nn.Linear(lead_dim, dim)
        self.expand = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, 4 * dim), nn.GELU())
        self.response = nn.Parameter(torch.zeros(4 * dim))  # gamma of the global response normalization
        self.contract = nn.Linear(4 * dim, dim)
        self.layer_scale = nn.Parameter(torch.full((dim,), 0.1))

    def forward(self, x: Tensor, lead_embedding: Tensor) -> Tensor:
        hidden = self.expand(self.attention(x) + self.lead(lead_embedding))
        # Global response normalization: scale each channel by its spatial norm, relative to the mean over channels.
        norm = torch.linalg.vector_norm(hidden, dim=(1, 2), keepdim=True)
        gain = 1 + self.response * norm / (norm.mean(3, keepdim=True) + 1e-6)
        hidden = hidden * gain.to(hidden.dtype)
        return x + self.layer_scale * self.contract(hidden)


class Decoder(nn.Module):
    """Four stages, each with a skip connection from one level. Returns the mean change per step, [B, M, H, W]."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        dim = config.dim
        self.stages = nn.ModuleList(
            [
                ConvUnit(config.predictor_dim, dim, upscale=2),
                ConvUnit(dim, dim),
                ConvUnit(dim, dim, upscale=2),
                ConvUnit(2 * dim, dim),
            ]
        )
        self.attention = nn.Sequential(nn.Linear(dim, dim), nn.GELU(), LargeKernelAttention(dim), nn.Linear(dim, dim))
        self.head = nn.Linear(dim, len(config.fields), bias=False)
        nn.init.zeros_(self.head.weight)  # the untrained network predicts no change

    def forward(self, x: Tensor, feature_maps: list[Tensor]) -> Tensor:
        x = self.stages[0](x + feature_maps[3])  # [B, 16, 32, 64]
        x = self.stages[1](x + feature_maps[2])
        x = self.stages[2](x + feature_maps[1])  # [B, 32, 64, 64]
        x = self.stages[3](torch.cat([x, feature_maps[0]], 3))
        x = x + self.attention(x)
        return self.head(x).permute(0, 3, 1, 2)


# ---- The network (Figure 4)


class PIIAM4VP(nn.Module):
    """IAM4VP with the solver in its autoregressive stream.

    At each level, the predictor and the decoder read the features of the history X and of the queue entries Y_1..Y_k as

        feature_maps = read_history(concatenate(X_1, ..., X_T)) + read_queue_1(Y_1) + ... + read_queue_k(Y_k)
    """

    def __init__(self, config: Config) -> None:
        super().__init__()
        dim = config.dim
        level_widths = (dim, dim, dim, config.predictor_dim)
        self.config = config
        self.change_scale = nn.Buffer(compute_change_scale(config), persistent=False)
        self.physics = pde.Coupling(config, pde.Scheme()) if config.physics else None  # the paper's hybrid block
        self.shortcut = pde.Shortcut(len(config.fields)) if config.physics and config.shortcut else None
        self.encoder = SpatialEncoder(config)
        self.prior = SpatialEncoder(config)  # the learned prior
        self.physics_prior = SpatialEncoder(config)  # LP physics
        self.read_history = nn.ModuleList(nn.Linear(config.frames * dim, width) for width in level_widths)
        self.read_queue = nn.ModuleList(  # indexed by 4 * queue position + level
            nn.Linear(dim, width, bias=False) for _ in range(config.leads_per_call) for width in level_widths
        )
        angles = LEAD_POSITION_SCALE * torch.arange(1, config.leads_per_call + 1)[:, None] * torch.logspace(0, -4, 32)
        self.lead_encoding = nn.Buffer(torch.cat([angles.sin(), angles.cos()], 1), persistent=False)  # [K, 64]
        self.lead = nn.Sequential(nn.Linear(64, 4 * dim), nn.GELU(), nn.Linear(4 * dim, dim), nn.GELU())
        self.predictor = nn.ModuleList(ConvNeXtBlock(config.predictor_dim, dim) for _ in range(config.depth))
        self.decoder = Decoder(config)

    def encode_history(self, frames: Tensor) -> list[Tensor]:
        """Map frames and their changes, [B, T, 2M, H, W], to the four levels of features."""
        feature_maps = []
        for project, features in zip(self.read_history, self.encoder(frames.flatten(0, 1)), strict=True):
            features = features.unflatten(0, frames.shape[:2])  # [B, T, rows, columns, d]
            feature_maps.append(project(features.movedim(1, 3).flatten(3)))  # from [B, rows, columns, T * d]
        return feature_maps

    def encode_queue_entry(self, state: Tensor, mean_change: Tensor, increment: Tensor) -> list[Tensor]:
        """Return the four levels of one queue entry: learned prior + physics_weight * LP physics.

        `mean_change` is the last observed change for the first entry, and the previous decoder output for later ones.
        """
        neural_maps = self.prior(torch.cat([state, mean_change], 1))
        physical_maps = self.physics_prior(torch.cat([state + increment, increment / self.change_scale], 1))
        return [
            neural + self.config.physics_weight * physical
            for neural, physical in zip(neural_maps, physical_maps, strict=True)
        ]

    def forward(self, history: Tensor) -> Tensor:
        """Return the K states [B, K, M, H, W] that follow `history` [B, T, M, H, W]."""
        config = self.config
        check_history_shape(history, config)
        rows, columns = history.shape[3:]
        frames = append_changes(history, self.change_scale)
        feature_maps = self.encode_history(frames)
        extrapolated_changes, relative_error = extrapolate_changes(history, config)  # 0 and 1 in the paper's model
        extrapolated_states = history[:, -1:] + extrapolated_changes.cumsum(1)

        state, mean_change = frames[:, -1].chunk(2, 1)  # the first queue entry is the last observation
        total_increment = torch.zeros_like(state)
        states = []
        for step, lead_embedding in enumerate(self.lead(self.lead_encoding)):
            if self.physics is None:
                increment = torch.zeros_like(state)
            else:
                increment = self.physics.compute_increment(state, 3600 * config.step_hours)

            entry = self.encode_queue_entry(state, mean_change, increment)
            feature_maps = [feature_maps[level] + self.read_queue[4 * step + level](entry[level]) for level in range(4)]

            x = feature_maps[3]  # [B, 8, 16, 384]
            for block in self.predictor:
                x = block(x, lead_embedding)
            mean_change = self.decoder(x, feature_maps)[..., :rows, :columns]

            change = (step + 1) * self.change_scale * mean_change  # since the last observation
            if self.shortcut is not None:
                total_increment = total_increment + increment
                change = change + self.shortcut(total_increment)
            state = extrapolated_states[:, step] + relative_error[:, step] * change
            states.append(state)
        return torch.stack(states, 1)


Model = PIIAM4VP
BLOCKS = (pde.Solver.tendency, SpatialEncoder, ConvNeXtBlock, Decoder)  # the units of --compile and --recompute
REPLAY = True  # `forward` has no data-dependent control flow, so train.py --replay can capture it as a CUDA graph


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
    model: PIIAM4VP, history: Tensor, steps: int, *, static: Tensor | None = None, calendar: Tensor | None = None
) -> Iterator[Tensor]:
    """Yield the states 1 to `steps` steps after `history` [B, T, M, H, W]. `get_next_history` links the calls."""
    for offset in range(0, steps, model.config.leads_per_call):
        states = model(history)
        yield from states[:, : steps - offset].unbind(1)
        history = get_next_history(history, states, model.config)
