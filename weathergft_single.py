"""WeatherGFT-Single: one hourly block of attention and physics, reused for any lead.

Paper: "Physics-Constrained Neural Networks for Improved Short-Term Weather Forecasting: A Case Study over the South
Pacific", sections 4.1 and A.2. docs/hybrids.md maps the paper to this file and lists the departures.

- A shifted-window transformer encodes one state into tokens of 4 x 4 grid points.
- One hour is two hybrid blocks. In each, the router, a learned weight per channel, mixes window attention with a
  branch of three PDE kernels.
- A PDE kernel blends the physical state with the tokens' estimate of it (eq. 1), integrates the equations for
  10 minutes, and adds the result to the tokens.
- One decoder, conditioned on the lead, turns the tokens of any hour into the change since the input.
- Not in the paper: a shortcut adds a learned fraction of the solver's increments to the forecast.
- `chain=True` is the WeatherGFT of Table 3: separate weights for each hour, the original solver (300 s Euler
  steps), no shortcut, and supervision at 1, 3 and 6 h. It has 12 hybrid blocks; the paper's text says 24.

Terms: a frame is one input state; a lead is a number of steps after the last frame; persistence is the forecast of no
change; a store is a prepared dataset; a recipe is a set of training hyperparameters (docs/training.md); an increment is
the change that the solver computes from the primitive equations, the PDEs in pde.py.

Axes: B batch, K leads, M fields, H x W grid points (south first, west first), h x w tokens, R windows of N tokens,
d width. States are standardized per field. Shapes with numbers are those of `Config()`.

Copy this file with pde.py. docs/copying.md shows how to load a trained checkpoint and standardize an input.

Example:
    import torch
    from weathergft_single import Config, WeatherGFTSingle, forecast

    model = WeatherGFTSingle(Config()).eval()
    history = torch.randn(1, 1, 65, 32, 64)
    with torch.no_grad():
        print(model(history, leads=(1, 3)).shape)  # 1 and 3 hours later
        for state in forecast(model, history, steps=2):
            print(state.std())
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

if TYPE_CHECKING or not __package__:
    import pde  # a copied or top-level file
else:
    from . import pde  # nanoweather.NAME, or a copy inside another package

LEVELS = (50, 100, 150, 200, 250, 300, 400, 500, 600, 700, 850, 925, 1000)  # hPa
TOKEN_SIZE = 4  # grid points along one side of a hybrid block's token
LEAD_SCALE_STEPS = 6  # the lead embedding reads the lead in this unit


@dataclass(frozen=True)
class Config:
    """The model's settings. The defaults are the paper's WeatherGFT-Single, with the shortcut."""

    # The data. train.py takes these from the store. Lists, NumPy arrays and xarray coordinates are accepted.
    fields: tuple[str, ...] = tuple(f"{variable}{level}" for variable in "ztquv" for level in LEVELS)
    latitudes: tuple[float, ...] = tuple(-38.671875 + 1.40625 * row for row in range(32))  # the South Pacific
    longitudes: tuple[float, ...] = tuple(175.78125 + 1.40625 * column for column in range(64))
    mean: tuple[float, ...] = ()  # per field, in SI units; if empty, the solver assumes a standard atmosphere
    std: tuple[float, ...] = ()
    change_std: tuple[float, ...] = ()  # standard deviation of the change over step_hours; if empty, std / 10
    step_hours: int = 1
    frames: ClassVar[int] = 1

    # The network
    leads: int = 6  # steps forecast from one encoded state, before the forecast is fed back
    chain: bool = False  # True is the original WeatherGFT
    dim: int = 1024  # width of the hybrid blocks; the encoder starts at dim / 4, and the decoder ends at dim / 2
    heads: tuple[int, ...] = (2, 4, 4, 6, 4, 4, 2)  # three encoder stages, the hybrid blocks, three decoder stages
    head_dim: int = 128
    window: tuple[int, int] = (4, 8)  # rows and columns of tokens
    lead_dim: int = 32  # width of the lead embedding

    # The physics
    physics: bool = True  # False keeps every layer and sets the solver's increment to zero
    shortcut: bool | None = None  # False is the paper's architecture; None means `not chain`
    kernels: int = 3  # PDE kernels in each of the two hybrid blocks of a step
    coarsen: int = 4  # grid points along one side of a solver cell
    gamma: float = 0.1  # weight of the physical state, eq. 1
    learn_gamma: bool = False  # eq. 2, initialized at `gamma`

    def __post_init__(self) -> None:
        object.__setattr__(self, "fields", tuple(str(getattr(field, "values", field)) for field in self.fields))
        for name in ("latitudes", "longitudes", "mean", "std", "change_std"):
            object.__setattr__(self, name, tuple(map(float, getattr(self, name))))
        if self.mean or self.std or self.change_std:
            for name in ("mean", "std", "change_std"):
                count = len(getattr(self, name))
                if count != len(self.fields) and (count or name != "change_std"):
                    raise ValueError(f"{name} must have one value for each field ({len(self.fields)}), got {count}")
        for name in ("step_hours", "leads", "dim", "head_dim", "lead_dim", "kernels"):
            if getattr(self, name) < 1:
                raise ValueError(f"{name} must be >= 1, got {getattr(self, name)}")
        if not 0 <= self.gamma <= 1:
            raise ValueError(f"gamma must be between 0 and 1, got {self.gamma}")
        for name, count in (("heads", 7), ("window", 2)):
            values = getattr(self, name)
            if len(values) != count or min(values) < 1:
                raise ValueError(f"{name} must be {count} values >= 1, got {values}")
        if self.dim % 4:
            raise ValueError(f"dim must be a multiple of 4, got {self.dim}")
        if self.coarsen not in (1, 2, 4):
            raise ValueError(f"coarsen must be 1, 2 or 4, so that solver cells tile a token, got {self.coarsen}")

    @property
    def has_shortcut(self) -> bool:
        """Whether the solver's increments reach the forecast directly."""
        return self.physics and (not self.chain if self.shortcut is None else self.shortcut)

    @property
    def supervised_leads(self) -> tuple[int, ...]:
        """The leads in the loss: all for the single block; 1, 3 and 6 for the chain (section 4.1)."""
        leads = range(1, self.leads + 1)
        if self.chain:
            return tuple(lead for lead in leads if lead in (1, self.leads) or lead % 3 == 0)
        return tuple(leads)

    @property
    def padded_shape(self) -> tuple[int, int]:
        """The numbers of rows and columns of the grid, rounded up to whole windows of tokens."""
        height, width = (TOKEN_SIZE * size for size in self.window)
        return math.ceil(len(self.latitudes) / height) * height, math.ceil(len(self.longitudes) / width) * width

    @property
    def is_periodic(self) -> bool:
        """Whether the longitudes circle the globe, so that the last column neighbors the first."""
        step = abs(self.longitudes[-1] - self.longitudes[0]) / max(len(self.longitudes) - 1, 1)
        return abs(len(self.longitudes) * step - 360) < step / 2


# Each size lists its changes to Config. A store overrides the fields and the grid; tiny's define the demo store.
SIZES: dict[str, dict[str, Any]] = {
    "paper": {},
    "small": dict(coarsen=2, dim=192, heads=(2, 2, 4, 4, 4, 2, 2), head_dim=32, window=(4, 4), lead_dim=16),
    "tiny": dict(
        fields=tuple(f"{variable}{level}" for variable in "ztquv" for level in (250, 500, 850)),
        latitudes=tuple(-50.625 + 1.40625 * row for row in range(16)),
        longitudes=tuple(180 + 1.40625 * column for column in range(32)),
        leads=3,
        dim=64,
        heads=(1,) * 7,
        head_dim=32,
        window=(2, 4),
        lead_dim=8,
        kernels=1,
    ),
}

# Section A.3. What it omits (betas, patience and some batch sizes) comes from the authors' code.
PAPER_RECIPE: dict[str, Any] = dict(
    leads=Config.leads, epochs=20, patience=5, batch_size=16, lr=5e-4, betas=[0.9, 0.9], loss="mse"
)
RECIPES: dict[str, dict[str, Any]] = {
    "paper": PAPER_RECIPE,
    "small": PAPER_RECIPE | dict(epochs=10, batch_size=4, lr=1e-3, warmup_epochs=0.2),
    "tiny": PAPER_RECIPE | dict(leads=SIZES["tiny"]["leads"], epochs=0.5, batch_size=8, lr=3e-3),
}
# The fast recipe overrides SIZES and RECIPES, and is the default at small and tiny size. Its loss measures each field's
# error in units of change_std.
FAST_RECIPE: dict[str, Any] = dict(optimizer="muon", error_scale="change", lr_factors=False)
NAMED_RECIPES: dict[str, dict[str, dict[str, Any]]] = {
    "fast": {
        "paper": FAST_RECIPE | dict(lr=2.5e-3),
        "small": FAST_RECIPE | dict(lr=5e-3),
        "tiny": FAST_RECIPE | dict(lr=1.5e-2),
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


def patchify(x: Tensor, size: int) -> Tensor:
    """Merge each square of size x size tokens into one: [B, h, w, d] to [B, h / size, w / size, size * size * d]."""
    batch, height, width, dim = x.shape
    x = x.reshape(batch, height // size, size, width // size, size, dim)
    return x.transpose(2, 3).reshape(batch, height // size, width // size, size * size * dim)


def unpatchify(x: Tensor, size: int) -> Tensor:
    """Invert `patchify`: [B, h, w, size * size * d] to [B, h * size, w * size, d]."""
    batch, height, width, _ = x.shape
    x = x.reshape(batch, height, width, size, size, -1)
    return x.transpose(2, 3).reshape(batch, height * size, width * size, -1)


# ---- Shifted-window attention (Swin; Liu et al., 2021)


def build_linear(in_features: int, out_features: int, bias: bool = True) -> nn.Linear:
    """Return a linear layer with weights drawn from N(0, 0.02^2)."""
    layer = nn.Linear(in_features, out_features, bias)
    nn.init.normal_(layer.weight, std=0.02)
    return layer


def window_partition(x: Tensor, window: tuple[int, int]) -> Tensor:
    """Split tokens [B, h, w, d] into windows [B * R, N, d]."""
    batch, height, width, dim = x.shape
    x = x.reshape(batch, height // window[0], window[0], width // window[1], window[1], dim)
    return x.transpose(2, 3).reshape(-1, window[0] * window[1], dim)


def window_reverse(windows: Tensor, window: tuple[int, int], height: int, width: int) -> Tensor:
    """Invert `window_partition`: [B * R, N, d] to [B, height, width, d]."""
    dim = windows.shape[-1]
    x = windows.reshape(-1, height // window[0], width // window[1], window[0], window[1], dim)
    return x.transpose(2, 3).reshape(-1, height, width, dim)


def build_attention_mask(config: Config, token_size: int, shift: tuple[int, int]) -> Tensor:
    """Return logits [R, N, N] that separate the tokens which a cyclic `shift` brings together from opposite edges."""
    height, width = (size // token_size for size in config.padded_shape)
    region = torch.zeros(1, height, width, 1)
    region[:, : shift[0]] += 1
    has_padded_columns = config.padded_shape[1] > len(config.longitudes)
    if has_padded_columns or not config.is_periodic:
        region[:, :, : shift[1]] += 2
    region = window_partition(region, config.window)  # [R, N, 1]
    return torch.where(region == region.mT, 0.0, -1e4)


def compute_attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor) -> Tensor:
    """Return softmax(Q K^T / sqrt(d) + bias) V."""
    if query.is_cpu and query.dtype == torch.bfloat16:  # the fused CPU kernel is slower than two matmuls in bf16
        return (query @ key.mT / math.sqrt(query.shape[-1]) + bias).softmax(-1) @ value
    return F.scaled_dot_product_attention(query, key, value, bias)


class WindowAttention(nn.Module):
    """Pre-norm multi-head attention within windows, on tokens [B, h, w, d] that are `token_size` grid points wide."""

    def __init__(self, config: Config, token_size: int, dim: int, heads: int, shifted: bool) -> None:
        super().__init__()
        self.heads = heads
        self.window = config.window
        self.shift = (config.window[0] // 2, config.window[1] // 2) if shifted else (0, 0)
        self.attention_mask = nn.Buffer(build_attention_mask(config, token_size, self.shift), persistent=False)
        token_count = math.prod(config.window)
        self.bias = nn.Parameter(0.02 * torch.randn(token_count, token_count))  # position bias, shared by the heads
        self.norm = nn.LayerNorm(dim)
        self.qkv = build_linear(dim, heads * 3 * config.head_dim, bias=False)
        self.out = build_linear(heads * config.head_dim, dim)

    def forward(self, x: Tensor) -> Tensor:
        batch, height, width, _ = x.shape
        x = self.norm(x).roll(self.shift, (1, 2))
        windows = window_partition(x, self.window)  # [B * R, N, d]
        qkv = self.qkv(windows).unflatten(2, (self.heads, 3, -1))
        query, key, value = qkv.transpose(1, 2).unbind(3)  # each [B * R, heads, N, head_dim]
        bias = (self.bias + self.attention_mask).repeat(batch, 1, 1)  # [B * R, N, N]
        attended = compute_attention(query, key, value, bias[:, None])
        windows = self.out(attended.transpose(1, 2).flatten(2))
        x = window_reverse(windows, self.window, height, width)
        return x.roll((-self.shift[0], -self.shift[1]), (1, 2))


class WindowBlock(nn.Module):
    """A transformer block with window attention."""

    def __init__(self, config: Config, token_size: int, dim: int, heads: int, shifted: bool) -> None:
        super().__init__()
        self.attention = WindowAttention(config, token_size, dim, heads, shifted)
        self.mlp = nn.Sequential(nn.LayerNorm(dim), build_linear(dim, 4 * dim), nn.GELU(), build_linear(4 * dim, dim))

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(x)
        return x + self.mlp(x)


def build_block_pair(config: Config, token_size: int, dim: int, heads: int) -> list[WindowBlock]:
    """Return a block with regular windows and a block with shifted windows."""
    return [WindowBlock(config, token_size, dim, heads, shifted) for shifted in (False, True)]


# ---- The hybrid block (section A.2)
#
# Beside the tokens, the blocks pass on a physical state on the solver's coarse grid, [B, M, H / coarsen, W / coarsen].
# It is stored as `physical_change`: the change since the input, in units of `change_scale`.


class Integrator:
    """Advances the physical state for the PDE kernels of one forward pass, and sums the solver's increments."""

    def __init__(self, model: WeatherGFTSingle, initial_state: Tensor) -> None:
        config = model.config
        self.model = model
        self.seconds = 3600 * config.step_hours / (2 * config.kernels)  # per kernel: 600
        self.coarse_input = F.avg_pool2d(initial_state, config.coarsen)
        self.total_increment = torch.zeros_like(self.coarse_input)

    def advance_state(self, physical_change: Tensor) -> Tensor:
        """Return `physical_change` after `self.seconds` of the equations."""
        model = self.model
        if model.physics is None:
            return physical_change
        reference_state = self.coarse_input
        # The solver must follow the forecast, which includes the shortcut. `physical_change` contains earlier
        # increments too, but eq. 1 multiplies them by gamma at every kernel.
        if model.shortcut is not None:
            reference_state = reference_state + model.shortcut(self.total_increment)
        increment = model.physics(reference_state + model.change_scale * physical_change, self.seconds)
        self.total_increment = self.total_increment + increment
        return physical_change + increment / model.change_scale


class PDEKernel(nn.Module):
    """One solver step, between a convolution from the tokens to the physical state and a convolution back."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.cells_per_token = TOKEN_SIZE // config.coarsen  # along one side
        channels = len(config.fields) * self.cells_per_token**2
        kernel_size = 3 if self.cells_per_token == 1 else 1  # with several cells per token, 3 x 3 is too large
        self.norm = nn.LayerNorm(config.dim, elementwise_affine=False)
        self.to_state = nn.Conv2d(config.dim, channels, kernel_size, padding="same", bias=False)
        self.to_tokens = nn.Conv2d(channels, config.dim, kernel_size, padding="same")
        nn.init.zeros_(self.to_state.weight)  # at initialization the solver gets the input, without noise

    def forward(
        self, x: Tensor, physical_change: Tensor, gamma: Tensor | float, advance_state: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, Tensor]:
        rows, columns = physical_change.shape[2:]
        padded_neural_change = F.pixel_shuffle(self.to_state(self.norm(x).permute(0, 3, 1, 2)), self.cells_per_token)
        neural_change = padded_neural_change[..., :rows, :columns].to(physical_change.dtype)

        blended_change = gamma * physical_change + (1 - gamma) * neural_change  # S = gamma P + (1 - gamma) N, eqs. 1, 2
        physical_change = advance_state(blended_change)

        padded_rows, padded_columns = padded_neural_change.shape[2:]
        padded_physical_change = F.pad(physical_change, (0, padded_columns - columns, 0, padded_rows - rows))
        update = self.to_tokens(F.pixel_unshuffle(padded_physical_change, self.cells_per_token))  # [B, d, h, w]
        return x + update.permute(0, 2, 3, 1), physical_change


class HybridBlock(nn.Module):
    """Half a step: window attention and a sequence of PDE kernels in parallel, mixed per channel by the router."""

    def __init__(self, config: Config, shifted: bool) -> None:
        super().__init__()
        self.gamma: Tensor | float = config.gamma  # eq. 1
        if config.learn_gamma:
            rows = len(config.latitudes) // config.coarsen
            columns = len(config.longitudes) // config.coarsen
            self.gamma = nn.Parameter(torch.full((len(config.fields), rows, columns), float(config.gamma)))  # eq. 2
        self.neural = WindowBlock(config, TOKEN_SIZE, config.dim, config.heads[3], shifted)
        self.kernels = nn.ModuleList(PDEKernel(config) for _ in range(config.kernels))
        self.router = nn.Parameter(torch.zeros(config.dim))

    def forward(self, x: Tensor, physical_change: Tensor, integrator: Integrator) -> tuple[Tensor, Tensor]:
        physical_tokens = x
        for kernel in self.kernels:
            physical_tokens, physical_change = kernel(
                physical_tokens, physical_change, self.gamma, integrator.advance_state
            )
        return self.mix_branches(x, physical_tokens), physical_change

    def mix_branches(self, x: Tensor, physical_tokens: Tensor) -> Tensor:
        """Apply attention to `x`, mix the result with `physical_tokens`, and apply the MLP."""
        neural_tokens = x + self.neural.attention(x)
        x = (0.5 + self.router) * neural_tokens + (0.5 - self.router) * physical_tokens
        return x + self.neural.mlp(x)


class ConsolidatedBlock(nn.Module):
    """One step: a hybrid block with regular windows, then one with shifted windows (section 4.1, Figure 10)."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.entry = nn.Linear(config.dim, config.dim)
        self.blocks = nn.ModuleList(HybridBlock(config, shifted) for shifted in (False, True))
        nn.init.eye_(self.entry.weight)  # applied once per step, so any other gain would compound

    def forward(self, x: Tensor, physical_change: Tensor, integrator: Integrator) -> tuple[Tensor, Tensor]:
        x = self.entry(x)
        for block in self.blocks:
            x, physical_change = block(x, physical_change, integrator)
        return x, physical_change


# ---- The decoder and the network


class Decoder(nn.Module):
    """Maps the tokens of K leads, [B, K, h, w, d], to the mean change per step up to each lead, [B, K, M, H, W]."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        coarse_dim = config.dim + config.lead_dim
        fine_dim = config.dim // 2 + config.lead_dim
        output_dim = config.dim // 2
        self.frequencies = nn.Buffer(math.pi / 2 ** torch.linspace(1, 6, 8), persistent=False)  # radians per step
        self.lead = nn.Sequential(
            nn.Linear(1 + 2 * len(self.frequencies), config.lead_dim),
            nn.GELU(),
            nn.Linear(config.lead_dim, config.lead_dim),
        )
        self.coarse = nn.Sequential(
            nn.Linear(coarse_dim, coarse_dim),
            *build_block_pair(config, TOKEN_SIZE, coarse_dim, config.heads[4]),
            nn.Linear(coarse_dim, 4 * fine_dim),
        )
        self.fine = nn.Sequential(
            *build_block_pair(config, TOKEN_SIZE // 2, fine_dim, config.heads[5]),
            nn.Linear(fine_dim, output_dim),
            *build_block_pair(config, TOKEN_SIZE // 2, output_dim, config.heads[6]),
        )
        self.norm = nn.LayerNorm(output_dim)
        self.head = nn.Linear(output_dim, 4 * len(config.fields), bias=False)
        nn.init.zeros_(self.head.weight)  # the untrained model is persistence

    def forward(self, tokens: Tensor, lead_steps: Tensor) -> Tensor:
        batch, lead_count, height, width, _ = tokens.shape
        angles = lead_steps[:, None] * self.frequencies
        lead_features = torch.cat([lead_steps[:, None] / LEAD_SCALE_STEPS, angles.sin(), angles.cos()], 1)
        lead_embedding = self.lead(lead_features)  # [K, 32]
        lead_embedding = lead_embedding[:, None, None].expand(batch, lead_count, height, width, -1)
        x = torch.cat([tokens, lead_embedding], -1).flatten(0, 1)  # [B * K, 8, 16, 1056]
        x = unpatchify(self.coarse(x), 2)  # [B * K, 16, 32, 544]
        x = self.fine(x)  # [B * K, 16, 32, 512]
        x = unpatchify(self.head(self.norm(x)), 2)  # [B * K, 32, 64, M]
        return x.permute(0, 3, 1, 2).unflatten(0, (batch, lead_count))


class WeatherGFTSingle(nn.Module):
    """The encoder, one consolidated block (or one per lead, if `chain`), and the decoder."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        grid_shape = (len(config.latitudes), len(config.longitudes))
        if min(grid_shape) < config.coarsen:
            raise ValueError(f"coarsen must not exceed the grid's shape {grid_shape}, got {config.coarsen}")
        self.config = config
        self.change_scale = nn.Buffer(compute_change_scale(config), persistent=False)
        scheme = pde.ORIGINAL if config.chain else pde.Scheme()  # section 4.2
        self.physics = pde.Coupling(config, scheme) if config.physics else None
        self.shortcut = pde.Shortcut(len(config.fields)) if config.has_shortcut else None
        dim = config.dim
        self.fine = nn.Sequential(  # encoder stage 1
            nn.Linear(4 * len(config.fields), dim // 4),
            *build_block_pair(config, TOKEN_SIZE // 2, dim // 4, config.heads[0]),
        )
        self.coarse = nn.Sequential(  # encoder stages 2 and 3
            nn.Linear(dim, dim // 2),
            *build_block_pair(config, TOKEN_SIZE, dim // 2, config.heads[1]),
            nn.Linear(dim // 2, dim),
            *build_block_pair(config, TOKEN_SIZE, dim, config.heads[2]),
        )
        self.steps = nn.ModuleList(ConsolidatedBlock(config) for _ in range(config.leads if config.chain else 1))
        self.decoder = Decoder(config)

    def encode_state(self, state: Tensor) -> Tensor:
        """Map a state [B, M, H, W] to tokens [B, h, w, d]."""
        rows, columns = self.config.padded_shape
        x = F.pad(state, (0, columns - state.shape[3], 0, rows - state.shape[2]), "replicate")
        x = self.fine(patchify(x.permute(0, 2, 3, 1), 2))  # [B, 16, 32, 256]
        return self.coarse(patchify(x, 2))  # [B, 8, 16, 1024]

    def forward(self, history: Tensor, leads: Sequence[int] | None = None) -> Tensor:
        """Return the states [B, K, M, H, W] at `leads` steps after `history` [B, 1, M, H, W].

        `leads` defaults to 1, ..., `config.leads`. The single block accepts larger ones, on which it is not trained.
        """
        config = self.config
        check_history_shape(history, config)
        leads = range(1, config.leads + 1) if leads is None else leads
        if min(leads, default=0) < 1:
            raise ValueError(f"leads must be one or more values >= 1, got {leads}")
        if config.chain and max(leads) > config.leads:
            raise ValueError(f"leads must be <= {config.leads} with chain=True, got {max(leads)}; use `forecast`")

        initial_state = history[:, -1]
        x = self.encode_state(initial_state)
        integrator = Integrator(self, initial_state)
        physical_change = torch.zeros_like(integrator.coarse_input)
        tokens = []  # after each step
        base_states = []  # after each step: the state to which the decoder's change is added
        for step in range(max(leads)):
            block = self.steps[step if config.chain else 0]
            x, physical_change = block(x, physical_change, integrator)
            tokens.append(x)
            base_state = initial_state
            if self.physics is not None and self.shortcut is not None:
                base_state = base_state + self.shortcut(self.physics.upsample_increment(integrator.total_increment))
            base_states.append(base_state)

        lead_steps = torch.stack([history.new_full((), lead) for lead in leads])  # [K], without a host-to-device copy
        mean_change = self.decoder(torch.stack([tokens[lead - 1] for lead in leads], 1), lead_steps)
        mean_change = mean_change[..., : history.shape[3], : history.shape[4]]
        base = torch.stack([base_states[lead - 1] for lead in leads], 1)
        return base + lead_steps.view(-1, 1, 1, 1) * self.change_scale * mean_change


Model = WeatherGFTSingle
BLOCKS = (WindowBlock, HybridBlock.mix_branches, pde.Solver.tendency)  # the units of --compile and --recompute
REPLAY = True  # `forward` has no data-dependent control flow, so train.py --replay can capture it as a CUDA graph


# ---- Training rollout and forecast. The signatures are those of docs/own-model.md; some arguments are unused here.


def rollout(
    model: nn.Module,
    config: Config,
    batch: Mapping[str, Tensor],
    loss: Callable[[Tensor, int], Tensor],
    stage: Mapping[str, Any],
) -> Iterator[Tensor]:
    """Yield the mean loss over the supervised leads, as one term for each call of `model`."""
    history = batch["history"]
    target_count = batch["targets"].shape[1]
    leads = config.supervised_leads
    supervised_count = sum(index % config.leads + 1 in leads for index in range(target_count))
    for offset in range(0, target_count, config.leads):
        states = model(history, leads)
        losses = [
            loss(state, offset + lead - 1)
            for lead, state in zip(leads, states.unbind(1), strict=True)
            if offset + lead <= target_count
        ]
        yield torch.stack(losses).sum() / supervised_count
        history = states[:, -1:].detach()


def forecast(
    model: WeatherGFTSingle,
    history: Tensor,
    steps: int,
    *,
    static: Tensor | None = None,
    calendar: Tensor | None = None,
) -> Iterator[Tensor]:
    """Yield the states 1 to `steps` steps after `history` [B, 1, M, H, W]. Each call's last state is the next input."""
    for offset in range(0, steps, model.config.leads):
        lead_count = min(model.config.leads, steps - offset)
        states = model(history, range(1, lead_count + 1))
        yield from states.unbind(1)
        history = states[:, -1:]


def diagnostics(
    model: WeatherGFTSingle, history: Tensor, *, static: Tensor | None = None, calendar: Tensor | None = None
) -> dict[str, tuple[Any, ...]]:
    """Return the learned gamma, averaged over the hybrid blocks: by location (Figure 9) and by variable (A.2)."""
    if not model.config.learn_gamma:
        return {}
    gammas: list[Tensor] = [parameter for name, parameter in model.named_parameters() if name.endswith("gamma")]
    gamma = torch.stack(gammas).mean(0)  # [M, H / coarsen, W / coarsen]
    variables = [field if field in ("u10", "v10") else field.rstrip("0123456789") for field in model.config.fields]
    labels = list(dict.fromkeys(variables))
    masks = [torch.tensor([variable == label for variable in variables]) for label in labels]
    means = torch.stack([gamma[mask].mean() for mask in masks])
    return {"by location: mean gamma": (gamma.mean(0),), "by variable: mean gamma": (means, labels)}
