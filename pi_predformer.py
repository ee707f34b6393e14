"""PI-PredFormer: 12 hours in, 12 hours out, each corrected by the primitive equations.

Paper: "Physics-Constrained Neural Networks for Improved Short-Term Weather Forecasting: A Case Study over the South
Pacific", section 4.3 and Figure 3. The backbone is PredFormer (Tang et al., 2024). docs/hybrids.md maps the paper to
this file and lists the departures.

- Each frame of the history X is split into patches. Gated transformer blocks attend along time, space, and time again.
- The tokens are decoded into a neural forecast X' of all leads at once, as changes since the last observation.
- The solver advances the last observation, and all but the last frame of X', by one hour: a physical forecast of the
  next lead. It takes section 4.3's three 20-minute steps (Table 3 says 15 minutes), for all leads in one call.
- A decoder merges the neural and the physical forecast into Y.
- Not in the paper: a shortcut adds a learned fraction of the solver's increments to Y. The fast recipe also adds a
  linear prediction from the history to X', and bounds the increments.
- `physics=False` is PredFormer: the same layers, with the solver's increment set to zero.

Terms: a frame is one input state; a lead is a number of steps after the last frame; persistence is the forecast of no
change; a store is a prepared dataset; a recipe is a set of training hyperparameters (docs/training.md); an increment is
the change that the solver computes from the primitive equations, the PDEs in pde.py.

Axes: B batch, T frames, K leads, M fields, H x W grid points (south first, west first), N patches, d width.
States are standardized per field. Shapes with numbers are those of `Config()`.

Copy this file with pde.py. docs/copying.md shows how to load a trained checkpoint and standardize an input.

Example:
    import torch
    from pi_predformer import Config, PIPredFormer, forecast

    model = PIPredFormer(Config()).eval()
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


@dataclass(frozen=True)
class Config:
    """The model's settings. The defaults are the paper's PI-PredFormer, with the shortcut."""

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
    patch: int = 8  # grid points along one side of a patch
    dim: int = 256
    heads: int = 6
    head_dim: int = 32
    layers: int = 18  # each has a temporal, a spatial and a second temporal group of blocks
    depth: int = 2  # gated transformer blocks in a group
    extrapolation_order: int = 0  # not in the paper: the order of `extrapolate_changes`; 0 disables it

    # The physics
    physics: bool = True  # False keeps every layer and sets the solver's increment to zero
    shortcut: bool = True  # False is the paper's architecture
    coarsen: int = 4  # grid points along one side of a solver cell
    shrink_increments: bool = False  # not in the paper: apply `shrink_increments`

    def __post_init__(self) -> None:
        object.__setattr__(self, "fields", tuple(str(getattr(field, "values", field)) for field in self.fields))
        for name in ("latitudes", "longitudes", "mean", "std", "change_std"):
            object.__setattr__(self, name, tuple(map(float, getattr(self, name))))
        if self.mean or self.std or self.change_std:
            for name in ("mean", "std", "change_std"):
                count = len(getattr(self, name))
                if count != len(self.fields) and (count or name != "change_std"):
                    raise ValueError(f"{name} must have one value for each field ({len(self.fields)}), got {count}")
        for name in ("step_hours", "frames", "leads", "patch", "dim", "heads", "head_dim", "layers", "depth"):
            if getattr(self, name) < 1:
                raise ValueError(f"{name} must be >= 1, got {getattr(self, name)}")
        if self.extrapolation_order < 0:
            raise ValueError(f"extrapolation_order must be >= 0, got {self.extrapolation_order}")
        if self.dim % 2:
            raise ValueError(f"dim must be even, got {self.dim}")

    @property
    def leads_per_call(self) -> int:
        """The number of leads K that one call returns. Each is decoded from the tokens of one frame."""
        # With extrapolation, half of `leads`: training then includes a second call, on a constant history.
        leads = math.ceil(self.leads / 2) if self.extrapolation_order else self.leads
        return min(leads, self.frames)


# Each size lists its changes to Config. A store overrides the fields and the grid; tiny's define the demo store.
SIZES: dict[str, dict[str, Any]] = {
    "paper": {},
    "small": dict(coarsen=2, frames=6, leads=6, patch=4, dim=128, heads=4, layers=2, depth=1),
    "tiny": dict(
        fields=tuple(f"{variable}{level}" for variable in "ztquv" for level in (250, 500, 850)),
        latitudes=tuple(-50.625 + 1.40625 * row for row in range(16)),
        longitudes=tuple(180 + 1.40625 * column for column in range(32)),
        frames=6,
        leads=6,
        patch=4,
        dim=96,
        heads=2,
        layers=1,
        depth=1,
    ),
}

# Section A.3. What it omits (betas, patience and some batch sizes) comes from the authors' code.
PAPER_RECIPE: dict[str, Any] = dict(
    leads=Config.leads, epochs=20, patience=5, batch_size=2, lr=1e-4, betas=[0.9, 0.9], loss="mse"
)
RECIPES: dict[str, dict[str, Any]] = {
    "paper": PAPER_RECIPE,
    "small": PAPER_RECIPE | dict(leads=SIZES["small"]["leads"], epochs=10, batch_size=4, lr=1e-3, warmup_epochs=0.2),
    "tiny": PAPER_RECIPE | dict(leads=SIZES["tiny"]["leads"], epochs=0.6, batch_size=4, lr=3e-3),
}
# The fast recipe overrides SIZES and RECIPES, and is the default at small and tiny size. Its loss measures each field's
# error in units of change_std.
FAST_RECIPE: dict[str, Any] = dict(
    extrapolation_order=4, shrink_increments=True, optimizer="muon", error_scale="change", lr_factors=False
)
NAMED_RECIPES: dict[str, dict[str, dict[str, Any]]] = {
    "fast": {
        "paper": FAST_RECIPE | dict(leads=24, lr=5e-4),
        "small": FAST_RECIPE | dict(leads=12, lr=5e-3),
        "tiny": FAST_RECIPE | dict(leads=24, batch_size=2, epochs=0.1, lr=1e-2),  # four calls, for stability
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


def patchify(x: Tensor, size: int) -> Tensor:
    """Zero-pad [..., C, H, W] to whole patches of size x size, and flatten each: [..., N, C * size * size]."""
    x = F.pad(x, (0, -x.shape[-1] % size, 0, -x.shape[-2] % size))
    return F.pixel_unshuffle(x, size).flatten(-2).mT


def unpatchify(x: Tensor, size: int, rows: int, columns: int) -> Tensor:
    """Invert `patchify`, and remove its padding: [..., N, C * size * size] to [..., C, rows, columns]."""
    x = x.mT.unflatten(-1, (math.ceil(rows / size), math.ceil(columns / size)))
    return F.pixel_shuffle(x, size)[..., :rows, :columns]


# ---- PredFormer (section 2)


def compute_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Return softmax(Q K^T / sqrt(d)) V."""
    if query.is_cpu and query.dtype == torch.bfloat16:  # the fused CPU kernel is slower than two matmuls in bf16
        return (query @ key.mT / math.sqrt(query.shape[-1])).softmax(-1) @ value
    return F.scaled_dot_product_attention(query, key, value)


class GatedTransformerBlock(nn.Module):
    """Pre-norm multi-head attention within each sequence of [sequences, length, d], then a SwiGLU layer."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        dim = config.dim
        self.heads = config.heads
        self.attention_norm = nn.LayerNorm(dim)
        self.qkv = nn.Linear(dim, config.heads * 3 * config.head_dim, bias=False)
        self.out = nn.Linear(config.heads * config.head_dim, dim)
        self.mlp_norm = nn.LayerNorm(dim)
        self.gate = nn.Linear(dim, 4 * dim)
        self.up = nn.Linear(dim, 4 * dim)
        self.down = nn.Linear(4 * dim, dim)
        for layer in (self.qkv, self.out, self.gate, self.up, self.down):
            nn.init.normal_(layer.weight, std=0.02)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(2, (self.heads, 3, -1))
        query, key, value = qkv.transpose(1, 2).unbind(3)  # each [sequences, heads, length, head_dim]
        attended = compute_attention(query, key, value)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        normalized = self.mlp_norm(x)
        return x + self.down(F.silu(self.gate(normalized)) * self.up(normalized))


def build_block_group(config: Config) -> nn.Sequential:
    """Return `config.depth` gated transformer blocks, followed by a LayerNorm."""
    return nn.Sequential(*(GatedTransformerBlock(config) for _ in range(config.depth)), nn.LayerNorm(config.dim))


class PredFormerLayer(nn.Module):
    """Factorized attention on tokens [B, T, N, d]: temporal, then spatial, then temporal."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.before = build_block_group(config)  # temporal
        self.spatial = build_block_group(config)
        self.after = build_block_group(config)  # temporal

    def forward(self, x: Tensor) -> Tensor:
        x = x.transpose(1, 2)  # [B, N, T, d]: one sequence per patch
        x = self.before(x.flatten(0, 1)).reshape(x.shape)
        x = x.transpose(1, 2)  # [B, T, N, d]: one sequence per frame
        x = self.spatial(x.flatten(0, 1)).reshape(x.shape)
        x = x.transpose(1, 2)
        x = self.after(x.flatten(0, 1)).reshape(x.shape)
        return x.transpose(1, 2)


class PredFormer(nn.Module):
    """Maps frames and their changes, [B, T, 2M, H, W], to the mean change per step up to each lead, [B, K, M, H, W]."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        dim = config.dim
        self.patch = config.patch
        self.lead_count = config.leads_per_call
        patch_count = math.ceil(len(config.latitudes) / self.patch) * math.ceil(len(config.longitudes) / self.patch)
        token_index = torch.arange(config.frames * patch_count).view(config.frames, patch_count, 1)
        angles = token_index * 1e4 ** (-torch.arange(0, dim, 2) / dim)
        sinusoids = torch.stack([angles.sin(), angles.cos()], -1).flatten(2)  # [T, N, d]
        self.position_encoding = nn.Buffer(sinusoids, persistent=False)
        self.embed = nn.Linear(2 * len(config.fields) * self.patch**2, dim)
        self.static = nn.Linear(2 * self.patch**2, dim, bias=False)
        self.layers = nn.Sequential(*(PredFormerLayer(config) for _ in range(config.layers)))
        self.head = nn.Linear(dim, len(config.fields) * self.patch**2, bias=False)
        nn.init.zeros_(self.head.weight)  # the untrained network predicts no change

    def forward(self, frames: Tensor, static: Tensor) -> Tensor:
        x = self.embed(patchify(frames, self.patch))  # [B, 12, 32, 256]
        static_embedding = self.static(patchify(static.unsqueeze(-4), self.patch))  # the same for every frame
        x = self.layers(x + (self.position_encoding + static_embedding))
        x = x[:, -self.lead_count :].flip(1)  # lead k is decoded from the tokens of the k-th newest frame
        return unpatchify(self.head(x), self.patch, *frames.shape[3:])


# ---- The hybrid (section 4.3)


def shrink_increments(increments: Tensor, change_scale: Tensor) -> Tensor:
    """Scale down each field of the solver's `increments` [B, K, M, H, W], to an RMS of at most `change_scale`.

    The solver turns an unbalanced forecast into large increments, on which the merge and the shortcut act linearly.
    Without a bound, repeated calls can therefore amplify an imbalance exponentially.
    """
    mean_square = (increments / change_scale).square().mean((3, 4), keepdim=True)
    return increments / (1 + mean_square / 4)


class MergeDecoder(nn.Module):
    """The decoder of Figure 3. Returns the correction Y - X', in units of `change_scale`.

    Both inputs, [B, K, M, H, W], are changes over the step that ends at each lead, from the same neural frame. So their
    difference is the physical forecast minus the neural one, and a weight of 1 selects the physical forecast if the
    convolution, the shortcut and the fast recipe's additions are zero or disabled.
    """

    def __init__(self, config: Config) -> None:
        super().__init__()
        field_count = len(config.fields)
        self.weight = nn.Parameter(torch.zeros(config.leads_per_call, field_count, 1, 1))
        self.nearby = nn.Conv2d(2 * field_count, field_count, 3, padding=1, bias=False)
        nn.init.zeros_(self.nearby.weight)

    def forward(self, neural_change: Tensor, physical_change: Tensor, lead_steps: Tensor) -> Tensor:
        # The convolution mixes fields and neighboring points. All leads share it, so its output is a change per step.
        changes = torch.cat([neural_change, physical_change], 2)
        mean_change = self.nearby(changes.flatten(0, 1)).view_as(physical_change)
        return self.weight * (physical_change - neural_change) + lead_steps * mean_change


class PIPredFormer(nn.Module):
    """PredFormer, the solver and the decoder that merges their forecasts."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.change_scale = nn.Buffer(compute_change_scale(config), persistent=False)
        self.lead_steps = nn.Buffer(torch.arange(1.0, config.leads_per_call + 1).view(-1, 1, 1, 1), persistent=False)
        self.physics = pde.Coupling(config, pde.Scheme()) if config.physics else None
        self.shortcut = pde.Shortcut(len(config.fields)) if config.physics and config.shortcut else None
        self.backbone = PredFormer(config)
        self.merge = MergeDecoder(config)

    def forward(self, history: Tensor, *, static: Tensor | None = None) -> Tensor:
        """Return the K states [B, K, M, H, W] that follow `history` [B, T, M, H, W].

        `static` is the standardized land-sea mask and orography, [2, H, W] or [B, 2, H, W], which the authors' code
        embeds. It is zero by default: pass the values that the model was trained with.
        """
        config = self.config
        check_history_shape(history, config)
        if static is None:
            static = history.new_zeros(2, *history.shape[3:])
        last_frame = history[:, -1:]

        # Stage 1: the neural forecast X'
        extrapolated_changes, relative_error = extrapolate_changes(history, config)  # 0 and 1 in the paper's model
        extrapolated_states = last_frame + extrapolated_changes.cumsum(1)
        mean_change = self.backbone(append_changes(history, self.change_scale), static)
        neural_states = extrapolated_states + relative_error * self.lead_steps * self.change_scale * mean_change

        # Stage 2: the solver advances the frame before each lead by one step
        previous_states = torch.cat([last_frame, neural_states[:, :-1]], 1)
        if self.physics is None:
            increments = torch.zeros_like(previous_states)
        else:
            increments = self.physics.compute_increment(previous_states.flatten(0, 1), 3600 * config.step_hours)
            increments = increments.view_as(previous_states)
            if config.shrink_increments:
                increments = shrink_increments(increments, self.change_scale)

        # The decoder merges both forecasts into Y
        neural_change = (neural_states - previous_states) / self.change_scale
        correction = self.change_scale * self.merge(neural_change, increments / self.change_scale, self.lead_steps)
        if self.shortcut is not None:
            correction = correction + self.shortcut(increments.cumsum(1))
        return neural_states + relative_error * correction


Model = PIPredFormer
BLOCKS = (PredFormerLayer, pde.Solver.tendency)  # the units of --compile and --recompute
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
        states = model(history, static=batch["static"])[:, : target_count - offset]
        losses = [loss(state, index) for index, state in enumerate(states.unbind(1), offset)]
        yield torch.stack(losses).sum() / target_count
        history = get_next_history(history, states.detach(), config)


def forecast(
    model: PIPredFormer, history: Tensor, steps: int, *, static: Tensor | None = None, calendar: Tensor | None = None
) -> Iterator[Tensor]:
    """Yield the states 1 to `steps` steps after `history` [B, T, M, H, W]. `get_next_history` links the calls."""
    for offset in range(0, steps, model.config.leads_per_call):
        states = model(history, static=static)
        yield from states[:, : steps - offset].unbind(1)
        history = get_next_history(history, states, model.config)
