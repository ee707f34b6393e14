"""VeinCast: one 6-hour step of 69 global weather fields. Copy this file alone; it needs only torch.

Paper: "VeinCast: Physics-Guided Dynamic Field Graphs with Graph-Conditioned Fusion for Global Medium-Range
Weather Forecasting". Equation, table and figure numbers are the paper's; appendix A specifies the model.

- Every field (z500, t850, msl, ...) keeps its own tokens. Fields are never merged into channels.
- In each spatial window the fields form a graph: fixed physical relations plus the Top-K learned edges.
- The context that a field reads from that graph adapts the keys of its own window attention.
- Four latents per location attend to all fields, pass through a U-shaped backbone, and feed back through gates.
- A decoder queries each field, with a bias toward related ones, and adds a softly bounded change to the input.

`Config()` is the paper's model; details marked "authors' code" are not in its text. Our additions are the last
settings of `Config`, and all are off by default.

Axes: B batch, M fields, H x W grid points (south first, west first), N = h x w tokens, R windows of T tokens,
Z latent slots, d channels. Outside shapes, capital letters are the paper's tensors. States are standardized per
field. docs/copying.md shows how to load a trained checkpoint and standardize an input with only this file.

Example:
    import torch
    from veincast import Config, VeinCast, forecast

    model = VeinCast(Config()).eval()
    x = torch.randn(1, 69, 121, 240)
    with torch.no_grad():
        print(model(x).shape)  # 6 hours later
        for state in forecast(model, x[:, None], steps=2):
            print(state.std())
"""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

LEVELS = (50, 100, 150, 200, 250, 300, 400, 500, 600, 700, 850, 925, 1000)  # hPa, eq. 26
FIELDS = (*(f"{variable}{level}" for variable in "ztquv" for level in LEVELS), "t2m", "u10", "v10", "msl")
ABLATIONS = ("none", "no_graph", "static_graph", "no_gc_fusion", "fixed_gates", "wide")  # the rows of Table 3


@dataclass(frozen=True)
class Config:
    """The architecture. train.py takes the fields, the grid and the statistics from the dataset."""

    fields: tuple[str, ...] = FIELDS
    latitudes: tuple[float, ...] = tuple(-90 + 1.5 * row for row in range(121))
    longitudes: tuple[float, ...] = tuple(1.5 * column for column in range(240))
    std: tuple[float, ...] = ()  # of each field, in physical units; only the additions use it
    change_std: tuple[float, ...] = ()  # of each field's change over one step; a quarter of std if not given
    max_abs: tuple[float, ...] = ()  # each field's largest standardized magnitude in training; see `get_state_limits`
    step_hours: int = 6  # delta
    patch: int = 4  # grid points along one side of a token
    window: tuple[int, int] = (4, 8)  # token rows and columns
    dim: int = 96  # at high resolution; twice this at low resolution
    depths: tuple[int, int] = (2, 4)  # encoder blocks at high and low resolution
    heads: int = 4  # at high resolution; twice this at low resolution
    top_k: int = 4  # K, the learned edges into each field
    slots: int = 4  # N_z
    latent_dim: int = 384  # d_z; twice this in the bottleneck
    latent_depths: tuple[int, int, int] = (3, 4, 2)  # down, bottleneck, up
    latent_heads: int = 12  # twice this in the bottleneck
    decoder_depth: int = 2
    drop_path: float = 0.02  # the largest stochastic-depth rate
    ablation: str = "none"
    wide_dim: int = 512  # replaces `dim` in the wide ablation, to match the full model's parameter count

    # Additions to the paper. docs/veincast.md describes them.
    frames: int = 1  # 2 also embeds the change since the previous state
    time_features: bool = False  # add local solar time and season to the field tokens
    daily_cycle: bool = False  # learn each variable's mean daily cycle at each grid point
    query_residual: bool = False  # add each field's own tokens to its decoder query
    scale_by_change: bool = False  # predict the update in units of change_std
    filter_channels: int = 0  # channels of the dynamic filter on the full grid; 0 is none
    noise_dim: int = 0  # length of the noise vector that makes an ensemble member; 0 is deterministic
    min_frames: ClassVar[int] = 1  # a model with frames=2 also forecasts from a single state

    def __post_init__(self) -> None:
        object.__setattr__(
            self, "fields", tuple(str(name.item() if hasattr(name, "item") else name) for name in self.fields)
        )
        for name in ("latitudes", "longitudes", "std", "change_std", "max_abs"):  # accepts NumPy and xarray values
            object.__setattr__(self, name, tuple(map(float, getattr(self, name))))
        for name in ("std", "change_std", "max_abs"):
            if (count := len(getattr(self, name))) not in (0, len(self.fields)):
                raise ValueError(f"{name} must have one value for each of the {len(self.fields)} fields, got {count}")
        if self.change_std and not self.std:
            raise ValueError("change_std requires std")
        minimums = dict(step_hours=1, patch=1, window=1, dim=1, depths=1, heads=1, slots=1, latent_dim=1)
        minimums |= dict(latent_heads=1, wide_dim=1, top_k=0, latent_depths=0, decoder_depth=0)
        minimums |= dict(filter_channels=0, noise_dim=0)
        for name, minimum in minimums.items():
            value = getattr(self, name)
            if min(value if isinstance(value, tuple | list) else [value]) < minimum:
                raise ValueError(f"{name} must be >= {minimum}, got {value}")
        if self.ablation not in ABLATIONS:
            raise ValueError(f"ablation must be one of {', '.join(ABLATIONS)}, got {self.ablation!r}")
        if self.frames not in (1, 2):
            raise ValueError(f"frames must be 1 or 2, got {self.frames}")
        if not 0 <= self.drop_path < 1:
            raise ValueError(f"drop_path must be in [0, 1), got {self.drop_path}")
        if self.field_dim % self.heads:
            raise ValueError(f"dim (or wide_dim) must be a multiple of heads={self.heads}, got {self.field_dim}")
        if self.latent_dim % self.latent_heads:
            raise ValueError(
                f"latent_dim must be a multiple of latent_heads={self.latent_heads}, got {self.latent_dim}"
            )

    @property
    def field_dim(self) -> int:
        """The channels of a high-resolution field token."""
        return self.wide_dim if self.ablation == "wide" else self.dim

    @property
    def is_periodic(self) -> bool:
        """Whether the longitudes circle the globe, so that the last column neighbors the first."""
        step = abs(self.longitudes[-1] - self.longitudes[0]) / max(len(self.longitudes) - 1, 1)
        return abs(len(self.longitudes) * step - 360) < step / 2


# Each size lists its changes to Config. The grid of "tiny" is that of the synthetic demo dataset.
SIZES: dict[str, dict[str, Any]] = {
    "paper": {},
    "small": dict(dim=48, heads=2, depths=(2, 2), latent_dim=64, latent_depths=(1, 1, 1), latent_heads=2, wide_dim=92),
    "tiny": dict(
        latitudes=tuple(-84.375 + 11.25 * row for row in range(16)),
        longitudes=tuple(11.25 * column for column in range(32)),
        window=(2, 4),
        dim=32,
        heads=1,
        depths=(1, 1),
        latent_dim=32,
        latent_depths=(1, 1, 1),
        latent_heads=1,
        wide_dim=57,
    ),
}

# Table 1, with the warm-up and input dropout of the authors' code. A tuple holds one value for each stage.
PAPER_RECIPE: dict[str, Any] = dict(
    leads=(1, 2, 4),  # S, the rollout steps
    epochs=(150, 10, 10),
    batch_size=6,
    accumulate=(1, 4, 4),
    lr=(1e-4, 1e-5, 1e-5),
    teacher_forcing=(0.0, 0.25, 0.25),  # p_TF of eq. 68
    warmup_epochs=(2.0, 1.0, 1.0),
    input_dropout=(0.15, 0.05, 0.05),  # probability that a variable is marked unavailable
    calendar_dropout=0.02,  # probability that a sample's time is unknown, which trains the unknown-time embedding
    history_dropout=0.05,  # probability that a sample has no previous state, if frames=2
    weight_decay=1e-3,
    loss="huber",
)
SHORT_RECIPE = PAPER_RECIPE | dict(batch_size=2, accumulate=1, warmup_epochs=(0.2, 0.0, 0.0), input_dropout=0.02)
RECIPES: dict[str, dict[str, Any]] = {  # --recipe paper
    "paper": PAPER_RECIPE,
    "small": SHORT_RECIPE | dict(epochs=(10, 0.5, 0.25), lr=(2e-3, 2e-4, 2e-4)),
    "tiny": SHORT_RECIPE | dict(epochs=(3, 0.2, 0.1), lr=(3e-3, 3e-4, 3e-4)),
}

FAST_RECIPE: dict[str, Any] = dict(
    frames=2,
    time_features=True,
    daily_cycle=True,
    query_residual=True,
    scale_by_change=True,
    filter_channels=16,
    optimizer="muon",
    error_scale="change",
    lr_factors=False,
)
SHORT_FAST_RECIPE = FAST_RECIPE | dict(  # in a run of minutes, more steps of a shallower network do better
    dim=32,
    depths=(1, 1),
    latent_dim=32,
    latent_depths=(0, 1, 0),
    drop_path=0.0,
    teacher_forcing=0.0,
    weight_decay=0.1,
)
ENSEMBLE_RECIPE: dict[str, Any] = dict(
    noise_dim=64,
    drop_path=0.0,  # the noise vector must be the only difference between the members
    teacher_forcing=0.0,
    input_dropout=0.0,
    calendar_dropout=0.0,
    history_dropout=0.0,
    loss="crps",
    members=2,
)
# --recipe fast, the default below paper size, and --recipe ensemble. Each changes Config and RECIPES[size].
NAMED_RECIPES: dict[str, dict[str, dict[str, Any]]] = {
    "fast": {
        "paper": FAST_RECIPE | dict(lr=(5e-4, 5e-5, 5e-5)),
        "small": dict(
            SHORT_FAST_RECIPE,
            window=(4, 4),
            filter_channels=32,
            wide_dim=50,
            leads=(1, 4, 8),
            epochs=(6, 0.4, 0.2),
            batch_size=8,
            lr=(8e-3, 1e-3, 5e-4),
        ),
        "tiny": dict(SHORT_FAST_RECIPE, wide_dim=53, epochs=(0.8, 0.05, 0.025), batch_size=1, lr=(1.4e-2, 1e-3, 5e-4)),
    },
    "ensemble": {
        "paper": dict(ENSEMBLE_RECIPE, leads=(1, 4), epochs=(8, 4), lr=5e-5),
        "small": dict(
            ENSEMBLE_RECIPE,
            leads=(2, 8, 24),
            epochs=(0.3, 0.2, 0.1),
            batch_size=4,
            lr=(3e-3, 1.5e-3, 5e-4),
            validate_every=1000,  # a few long rollouts are too noisy to choose among intermediate weights
            validation_samples=32,
        ),
        "tiny": dict(ENSEMBLE_RECIPE, leads=(1, 4), epochs=(0.3, 0.05), lr=1e-3),
    },
}
# Learning-rate multipliers by prefix of the parameter name (authors' code).
LR_FACTORS = dict.fromkeys(("recovery.", "feedback.gate.", "reader.gate.", "pool.centrality."), 0.25)
STORE = "global-1.5deg"  # the directory under stores/ that holds the paper's data


# ---- The relation registry (Table 6)


class Relation(IntEnum):
    """The type of an edge between two fields. LEARNED is every pair that no physical rule covers."""

    SELF = 0
    VERTICAL = 1
    WIND_GEOPOTENTIAL = 2
    TEMPERATURE_MOISTURE = 3
    MOISTURE_TRANSPORT = 4
    SURFACE = 5
    LEARNED = 6


NEARBY_LEVEL_RELATIONS = {  # the two variables are in alphabetical order
    ("u", "z"): Relation.WIND_GEOPOTENTIAL,
    ("v", "z"): Relation.WIND_GEOPOTENTIAL,
    ("q", "t"): Relation.TEMPERATURE_MOISTURE,
    ("q", "u"): Relation.MOISTURE_TRANSPORT,
    ("q", "v"): Relation.MOISTURE_TRANSPORT,
}
SURFACE_RELATIONS = {"t2m": ("t", "q"), "u10": ("u", "z"), "v10": ("v", "z"), "msl": ("z", "u", "v", "t")}


class Field(NamedTuple):
    """One variable at one level."""

    variable: str
    level: int  # hPa; 0 at the surface

    @property
    def log_pressure(self) -> float:
        return math.log(self.level / 1000) if self.level else 0.0  # eq. 28


def parse_field(name: str) -> Field:
    """Return Field("z", 500) for "z500". Trailing digits are a level in hPa, except in "u10" and "v10"."""
    match = None if name in SURFACE_RELATIONS else re.fullmatch(r"(.*\D)(\d+)(?:hPa)?", name)
    return Field(match[1], int(match[2])) if match else Field(name, 0)


def get_variable_ids(fields: list[Field]) -> list[int]:
    """Number the variables in order of first appearance, and return each field's number."""
    variables = list(dict.fromkeys(field.variable for field in fields))
    return [variables.index(field.variable) for field in fields]


def get_relation(a: Field, b: Field) -> Relation:
    """Return the type of the edge between two fields, which is the same in both directions."""
    if a == b:
        return Relation.SELF
    if a.level and b.level:
        if a.variable == b.variable:
            return Relation.VERTICAL
        if abs(a.log_pressure - b.log_pressure) >= 0.45:  # eq. 34
            return Relation.LEARNED
        first, second = sorted([a.variable, b.variable])
        return NEARBY_LEVEL_RELATIONS.get((first, second), Relation.LEARNED)
    surface, upper_air = sorted([a, b], key=lambda field: field.level)
    if upper_air.level >= 700 and upper_air.variable in SURFACE_RELATIONS.get(surface.variable, ()):
        return Relation.SURFACE
    return Relation.LEARNED


def get_relation_matrix(fields: list[Field]) -> list[list[int]]:
    """Return rho [target, source]."""
    return [[int(get_relation(target, source)) for source in fields] for target in fields]


def get_relation_prior(a: Field, b: Field) -> float:
    """Return the decoder's fixed attention bias eta (eq. 54)."""
    match get_relation(a, b):
        case Relation.SELF:
            return 2.0
        case Relation.VERTICAL:
            return 1.5 - abs(a.log_pressure - b.log_pressure)
        case Relation.LEARNED:
            return -2.0
    return 0.75


# ---- Optimizations. Each returns the same values as the plain expression in its docstring.

CHUNK_ELEMENTS = 2**19  # a tensor of this size stays in a CPU's cache
MAX_LAUNCH_SIZE = 65535  # CUDA's attention kernels take at most this many batch entries, and this many heads


def apply_chunked(function: Callable[..., Tensor], dim: int, *tensors: Tensor, **shared: Any) -> Tensor:
    """`function(*tensors, **shared)`, for a function that treats the indices of `dim` independently.

    A CPU processes a few indices at a time, so that the activations stay in its cache. The chunks have equal
    sizes, so that they share one compiled graph.
    """
    size = tensors[0].shape[dim]
    max_chunk_count = min(tensors[0].numel() // CHUNK_ELEMENTS, size)
    if max_chunk_count < 2 or not tensors[0].is_cpu or torch.compiler.is_compiling():
        return function(*tensors, **shared)
    chunk_count = max(count for count in range(1, max_chunk_count + 1) if size % count == 0)
    chunks = zip(*(tensor.chunk(chunk_count, dim) for tensor in tensors), strict=True)
    return torch.cat([function(*(tensor.contiguous() for tensor in chunk), **shared) for chunk in chunks], dim)


def checkpoint_activations(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """`function(*inputs)`, for a norm or activation followed by one Linear.

    Only `inputs` are saved for the backward pass, which recomputes the norm or activation but not the matmul. Small
    inputs are not worth the overhead, and torch.func does not support checkpointing.
    """
    is_small = max(tensor.numel() for tensor in inputs) < CHUNK_ELEMENTS // 2
    if is_small or not torch.is_grad_enabled() or torch._C._are_functorch_transforms_active():
        return function(*inputs)
    return checkpoint(function, *inputs, use_reentrant=False, preserve_rng_state=False)


def compute_attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> Tensor:
    """`softmax(query @ key.mT / sqrt(d) + bias) @ value`, on [batch, heads, L, d]."""
    if query.is_cpu and (query.dtype == torch.bfloat16 or query.requires_grad):  # the fused CPU kernel is slower here
        logits = (query * query.shape[-1] ** -0.5) @ key.mT
        if bias is not None:
            logits += bias.to(logits.dtype)
        return logits.softmax(-1) @ value
    for dim in (0, 1):
        if query.shape[dim] > MAX_LAUNCH_SIZE:
            biases = (bias, bias) if bias is None or bias.shape[dim] == 1 else bias.chunk(2, dim)
            halves = zip(query.chunk(2, dim), key.chunk(2, dim), value.chunk(2, dim), biases, strict=True)
            return torch.cat([compute_attention(*half) for half in halves], dim)
    return F.scaled_dot_product_attention(query, key, value, bias)


class LayerNorm(nn.LayerNorm):
    """`nn.LayerNorm`, with the output in the input's dtype. CUDA's autocast would store float32 copies."""

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_cuda:
            return super().forward(x)
        with torch.autocast("cuda", enabled=False):
            return F.layer_norm(x, self.normalized_shape, self.weight.to(x.dtype), self.bias.to(x.dtype))


class ConcatLinear(nn.Module):
    """`[linear(norm(cat([a, b, c], -1))) for norm, linear in zip(norms, linears)]`, without the concatenation.

    `a` has the full shape. `b` and `c` broadcast to it, so their matmuls run at their own smaller sizes.
    """

    def __init__(self, dim: int, *output_dims: int) -> None:
        super().__init__()
        self.norms = nn.ModuleList(LayerNorm(3 * dim) for _ in output_dims)
        self.linears = nn.ModuleList(nn.Linear(3 * dim, output_dim) for output_dim in output_dims)

    def forward(self, a: Tensor, b: Tensor, c: Tensor, *output_layers: Callable[[Tensor], Tensor]) -> list[Tensor]:
        """Return each output after its entry of `output_layers`, an activation followed by one Linear."""
        # The norm's mean and variance are sums over the three parts.
        dtype = torch.promote_types(a.dtype, torch.float32)
        channel_count = 3 * a.shape[-1]
        total: Any = sum(part.sum(-1, keepdim=True).to(dtype) for part in (a, b, c))
        squares: Any = sum(torch.linalg.vector_norm(part, dim=-1, keepdim=True).to(dtype) ** 2 for part in (a, b, c))
        variance = F.relu(squares / channel_count - (total / channel_count) ** 2)
        inverse_std = torch.rsqrt(variance + 1e-5)

        outputs = []
        for norm, linear, output_layer in zip(self.norms, self.linears, output_layers, strict=True):
            assert isinstance(norm, LayerNorm) and isinstance(linear, nn.Linear)
            weight = linear.weight * norm.weight
            weight = weight - weight.mean(1, keepdim=True)  # equivalent to subtracting the input's mean
            weight_a, weight_b, weight_c = weight.chunk(3, 1)
            projection = F.linear(b, weight_b) + F.linear(c, weight_c) + F.linear(a, weight_a)

            def finish_output(*terms: Tensor, output_layer: Callable[[Tensor], Tensor] = output_layer) -> Tensor:
                return output_layer(torch.addcmul(*terms))  # bias + projection * inverse_std

            bias = linear(norm.bias)
            outputs.append(checkpoint_activations(finish_output, bias, projection, inverse_std.to(projection.dtype)))
        return outputs


# ---- Common layers

MASKED_LOGIT = -1e4  # a logit whose softmax weight is exactly 0; unlike with -inf, a row of only these stays finite


def make_buffer(values: Any) -> Tensor:
    """Return a constant tensor that moves with its module and is not saved in checkpoints."""
    return nn.Buffer(torch.as_tensor(values), persistent=False)


def make_parameter(*shape: int, std: float = 0.02) -> nn.Parameter:
    """Return a parameter with normally distributed initial values."""
    return nn.Parameter(std * torch.randn(shape))


def make_embedding_mlp(feature_count: int, dim: int) -> nn.Sequential:
    """Return the MLP that maps Fourier features to an embedding."""
    return nn.Sequential(nn.Linear(feature_count, dim), nn.SiLU(), nn.Linear(dim, dim))


def encode_angles(angles: Tensor) -> Tensor:
    """Return the sines and then the cosines: [..., K] to [..., 2K]."""
    return torch.cat([angles.sin(), angles.cos()], -1)


def soft_clamp(x: Tensor, limit: Tensor | float) -> Tensor:
    """SC_L(x) of eq. 60."""
    return limit * torch.tanh(x / limit)


def apply_attention(query: Tensor, key: Tensor, value: Tensor, heads: int, bias: Tensor | None = None) -> Tensor:
    """Multi-head attention along L in [..., L, P, d], independently for each index of P.

    L indexes the tokens of a window and P the windows, or L indexes the fields or slots and P the locations.
    P is merged with the heads, so `bias` must broadcast to [batch, P x heads, L, L'].
    """
    *_, position_count, dim = query.shape

    def split_heads(x: Tensor) -> Tensor:
        return x.reshape(-1, x.shape[-3], position_count * heads, dim // heads).transpose(1, 2)

    output = compute_attention(split_heads(query), split_heads(key), split_heads(value), bias)
    return output.transpose(1, 2).reshape(query.shape)


class LocationAttention(nn.Module):
    """MHA at each location: the tokens `x` [B, L, N, d] attend to the tokens `memory` [B, L', N, d']."""

    def __init__(self, dim: int, memory_dim: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query = nn.Linear(dim, dim)
        self.key = nn.Linear(memory_dim, dim, bias=False)  # a key bias would cancel in the softmax
        self.value = nn.Linear(memory_dim, dim)
        self.out = nn.Linear(dim, dim)

    def forward(self, x: Tensor, memory: Tensor, bias: Tensor | None = None) -> Tensor:
        return self.out(apply_attention(self.query(x), self.key(memory), self.value(memory), self.heads, bias))


class MLP(nn.Sequential):
    """LayerNorm, Linear, GELU, Linear."""

    def __init__(self, dim: int, ratio: int) -> None:
        super().__init__(LayerNorm(dim), nn.Linear(dim, ratio * dim), nn.GELU(), nn.Linear(ratio * dim, dim))

    def forward(self, x: Tensor) -> Tensor:
        norm, up_projection, gelu, down_projection = self
        hidden = checkpoint_activations(lambda x: up_projection(norm(x)), x)
        return checkpoint_activations(lambda hidden: down_projection(gelu(hidden)), hidden)


class DropPath(nn.Module):
    """Stochastic depth. Returns the factors [2, B, 1, 1, 1] that drop or rescale a block's two residual branches."""

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate

    def forward(self, x: Tensor) -> Tensor:
        return F.dropout(x.new_ones(2, len(x), 1, 1, 1), self.rate, self.training)


# ---- The token grid: patches, windows and changes of resolution


class TokenGrid(NamedTuple):
    """The shape of the N = height x width tokens, which are stored row by row."""

    height: int
    width: int
    is_periodic: bool

    def downsample(self, factor: int) -> TokenGrid:
        """Return the grid of patches of `factor` x `factor` tokens."""
        return TokenGrid(math.ceil(self.height / factor), math.ceil(self.width / factor), self.is_periodic)

    def get_token_indices(self, rows: Tensor, columns: Tensor) -> Tensor:
        """Return indices into N. Padding is periodic in longitude on a globe, and otherwise replicates the edge."""
        columns = columns % self.width if self.is_periodic else columns.clamp(0, self.width - 1)
        return rows.clamp(0, self.height - 1) * self.width + columns


def patchify(x: Tensor, size: int) -> Tensor:
    """Zero-pad [B, M, H, W, C] to whole patches, and make each patch a token: [B, M, N, size x size x C]."""
    x = F.pad(x, (0, 0, 0, -x.shape[3] % size, 0, -x.shape[2] % size))
    x = x.unflatten(3, (-1, size)).unflatten(2, (-1, size))  # [B, M, h, size, w, size, C]
    return x.transpose(3, 4).flatten(4).flatten(2, 3)


def unpatchify(x: Tensor, grid: TokenGrid, size: int) -> Tensor:
    """Turn [B, M, N, size x size] into [B, M, h x size, w x size]."""
    x = x.view(*x.shape[:2], grid.height, grid.width, size, size)
    return x.transpose(3, 4).flatten(4).flatten(2, 3)


def get_window_layout(size: int, window_size: int, shift: int, is_periodic: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Lay windows along one axis of `size` tokens, padded to whole windows and shifted as in Swin.

    Returns, for each position in the windows, the coordinate of its token and whether the cyclic shift brought it
    from the opposite edge; and, for each token, the position that holds its output.
    """
    padded_size = math.ceil(size / window_size) * window_size
    period = size if is_periodic else padded_size
    coordinates = torch.arange(padded_size) - shift
    is_from_opposite_edge = (coordinates < 0) & (not is_periodic)
    positions = torch.arange(size) + shift
    positions = torch.where(positions < padded_size, positions, positions - period)
    return coordinates % period, is_from_opposite_edge, positions


class Windows(nn.Module):
    """Swin's padding, cyclic shift and window partition, precomputed as one index into the tokens."""

    def __init__(self, grid: TokenGrid, window: tuple[int, int], shifted: bool) -> None:
        super().__init__()
        height, width = window
        row_shift = height // 2 if shifted else 0
        column_shift = width // 2 if shifted else 0
        rows, is_wrapped_row, row_positions = get_window_layout(grid.height, height, row_shift, is_periodic=False)
        columns, is_wrapped_column, column_positions = get_window_layout(
            grid.width, width, column_shift, grid.is_periodic
        )
        self.band_count = len(rows) // height  # latitude bands of windows
        self.token_count = height * width  # T

        def partition_image(image: Tensor) -> Tensor:
            """[padded rows, padded columns] to [T x R]."""
            return image.view(self.band_count, height, -1, width).permute(1, 3, 0, 2).flatten()

        self.partition_index = make_buffer(partition_image(grid.get_token_indices(rows[:, None], columns)))
        positions = partition_image(torch.arange(len(rows) * len(columns))).argsort().view(len(rows), -1)
        self.reverse_index = make_buffer(positions[row_positions][:, column_positions].flatten())
        # Tokens from opposite edges of the domain share a shifted window, but must not attend to each other.
        region_ids = partition_image(2 * is_wrapped_row[:, None] + is_wrapped_column).view(self.token_count, -1).T
        self.attention_mask = make_buffer(MASKED_LOGIT * (region_ids[:, :, None] != region_ids[:, None]))  # [R, T, T]

    def window_partition(self, x: Tensor) -> Tensor:
        """[B, M, N, d] to [B, M, T, R, d]."""
        return x.index_select(2, self.partition_index).unflatten(2, (self.token_count, -1))

    def window_reverse(self, x: Tensor) -> Tensor:
        """[B, M, T, R, d] to [B, M, N, d]."""
        return x.flatten(2, 3).index_select(2, self.reverse_index)

    def broadcast_to_tokens(self, x: Tensor) -> Tensor:
        """Give each token the value of its window: [B, M, R, d] to [B, M, N, d]."""
        return x.index_select(2, self.reverse_index % x.shape[2])


class DepthwiseConvolution(nn.Conv2d):
    """A depthwise 3 x 3 convolution over the token grid, on [B, M, N, d]."""

    def __init__(self, grid: TokenGrid, dim: int) -> None:
        super().__init__(dim, dim, 3, groups=dim, bias=False)
        rows = torch.arange(-1, grid.height + 1)
        columns = torch.arange(-1, grid.width + 1)
        self.padding_index = make_buffer(grid.get_token_indices(rows[:, None], columns))  # [h + 2, w + 2]

    def forward(self, x: Tensor) -> Tensor:
        padded = x.index_select(2, self.padding_index.flatten()).view(-1, *self.padding_index.shape, x.shape[-1])
        return super().forward(padded.permute(0, 3, 1, 2)).permute(0, 2, 3, 1).reshape(x.shape)


class PatchMerge(nn.Module):
    """Halves the resolution and doubles the channels: [B, M, N, d] to [B, M, N / 4, 2d]."""

    def __init__(self, grid: TokenGrid, dim: int) -> None:
        super().__init__()
        self.grid = grid
        self.project = nn.Sequential(LayerNorm(4 * dim), nn.Linear(4 * dim, 2 * dim, bias=False))

    def forward(self, x: Tensor) -> Tensor:
        return apply_chunked(self.merge_tokens, 1, x)

    def merge_tokens(self, x: Tensor) -> Tensor:
        x = x.unflatten(2, (self.grid.height, self.grid.width))
        return checkpoint_activations(self.project, patchify(x, 2))


def get_interpolation_matrix(source_size: int, target_size: int, is_periodic: bool) -> Tensor:
    """Return the weights [target_size, source_size] of linear interpolation between cell centers."""
    centers = (torch.arange(target_size)[:, None] + 0.5) * source_size / target_size - 0.5
    neighbors = torch.arange(-1, source_size + 1)
    weights = (1 - (centers - neighbors).abs()).relu()
    source_indices = neighbors % source_size if is_periodic else neighbors.clamp(0, source_size - 1)
    return torch.zeros(target_size, source_size).index_add(1, source_indices, weights)


class BilinearResize(nn.Module):
    """Bilinear interpolation between token grids. Unlike F.interpolate, it is periodic in longitude on a globe."""

    def __init__(self, source: TokenGrid, target: TokenGrid) -> None:
        super().__init__()
        self.source = source
        self.row_weights = make_buffer(get_interpolation_matrix(source.height, target.height, is_periodic=False))
        self.column_weights = make_buffer(get_interpolation_matrix(source.width, target.width, source.is_periodic))

    def forward(self, x: Tensor) -> Tensor:
        batch_size, field_count, _, dim = x.shape
        x = self.row_weights @ x.reshape(batch_size * field_count, self.source.height, -1)
        x = self.column_weights @ x.reshape(-1, self.source.width, dim)
        return x.reshape(batch_size, field_count, -1, dim)


class PatchExpand(nn.Module):
    """Projects and upsamples coarse tokens [B, M, N / 4, 2d], and fuses them with fine tokens [B, M, N, d]."""

    def __init__(self, fine_grid: TokenGrid, dim: int) -> None:
        super().__init__()
        self.project = nn.Linear(2 * dim, dim)
        self.resize = BilinearResize(fine_grid.downsample(2), fine_grid)
        # The paper says "linearly fused"; the norm and the GELU are from the authors' code.
        self.fuse = nn.Sequential(LayerNorm(2 * dim), nn.Linear(2 * dim, dim), nn.GELU())

    def forward(self, fine: Tensor, coarse: Tensor) -> Tensor:
        return apply_chunked(self.fuse_scales, 1, fine, coarse)

    def fuse_scales(self, fine: Tensor, coarse: Tensor) -> Tensor:
        return self.fuse(torch.cat([fine, self.resize(self.project(coarse))], -1))


# ---- Dual-modality field encoding (eqs. 28 to 31)


class FourierEmbedding(nn.Module):
    """An MLP on constant `values`, optional `flags`, and the values' Fourier features (eq. 29). Returns [values, d]."""

    def __init__(self, dim: int, values: list[float], *flags: list[float]) -> None:
        super().__init__()
        scalars = torch.tensor([values, *flags]).T
        frequencies = torch.logspace(0, 6, 8, base=2)  # omega_k, from 1 to 64
        self.features = make_buffer(torch.cat([scalars, encode_angles(scalars[:, :1] * frequencies)], -1))
        self.mlp = make_embedding_mlp(self.features.shape[1], dim)

    def forward(self) -> Tensor:
        return self.mlp(self.features)


class FieldMetadata(nn.Module):
    """The embedding e_m of each field's variable, pressure and surface flag (eq. 30). Returns [M, 1, d]."""

    def __init__(self, fields: list[Field], dim: int) -> None:
        super().__init__()
        variable_ids = get_variable_ids(fields)
        surface_flags = [0.0 if field.level else 1.0 for field in fields]  # s_m
        self.variable_ids = make_buffer(variable_ids)
        self.surface_ids = make_buffer(torch.tensor(surface_flags).long())
        self.variable = nn.Embedding(max(variable_ids) + 1, dim)
        self.pressure = FourierEmbedding(dim, [field.log_pressure for field in fields], surface_flags)
        self.surface = nn.Embedding(2, dim)

    def forward(self) -> Tensor:
        return (self.variable(self.variable_ids) + self.pressure() + self.surface(self.surface_ids))[:, None]


class Stem(nn.Module):
    """Embeds one modality, the surface or the upper-air fields, which are those at `field_indices` (eq. 31)."""

    def __init__(self, config: Config, fields: list[Field], field_indices: list[int], grid: TokenGrid) -> None:
        super().__init__()
        dim = config.field_dim
        self.patch = config.patch
        self.field_indices = make_buffer(field_indices)
        channel_count = 3 if config.frames == 2 else 1  # the state; with frames=2 also `get_last_change`
        self.embed = nn.Linear(config.patch**2 * channel_count, dim)
        self.group_norm = nn.GroupNorm(1, dim)
        self.depthwise = DepthwiseConvolution(grid, dim)
        self.pointwise = nn.Linear(dim, dim)
        self.metadata = FieldMetadata([fields[index] for index in field_indices], dim)
        self.missing = make_parameter(dim)  # m_m
        self.norm = LayerNorm(dim)

    def forward(self, inputs: Tensor, present: Tensor) -> Tensor:
        """From inputs [B, M, H, W, C], return the tokens of this modality, [B, len(field_indices), N, d]."""
        x = self.embed(patchify(inputs[:, self.field_indices], self.patch))
        is_missing = ~present[:, self.field_indices, None, None]
        return apply_chunked(self.refine_tokens, 1, x, self.metadata() + is_missing * self.missing)

    def refine_tokens(self, x: Tensor, metadata: Tensor) -> Tensor:
        images = x.flatten(0, 1).mT[..., None]  # [B x M, d, N, 1], a channels-last view
        normalized = self.group_norm(images).squeeze(-1).mT.reshape(x.shape)
        x = x + self.pointwise(F.gelu(self.depthwise(normalized)))
        return self.norm(x + metadata.to(x.dtype))  # eq. 31


# ---- The physics-guided dynamic field graph (eqs. 33 to 38)


class FieldGraph(nn.Module):
    """Builds a graph over the fields in each unshifted window, and aggregates each field's context from it."""

    def __init__(self, fields: list[Field], windows: Windows, dim: int, top_k: int) -> None:
        super().__init__()
        self.windows = windows
        self.top_k = min(top_k, len(fields))
        relations = get_relation_matrix(fields)
        # Only the relation types that these fields can use get parameters.
        types = sorted({relation for row in relations for relation in row if top_k or relation != Relation.LEARNED})
        self.is_physical = make_buffer(torch.tensor(relations) != Relation.LEARNED)  # P^phy, [target, source]
        type_one_hot = torch.tensor(relations)[..., None] == torch.tensor(types)
        self.type_one_hot = make_buffer(type_one_hot.to(torch.get_default_dtype()))  # [target, source, type]
        self.norm = LayerNorm(dim)
        self.query = nn.Linear(dim, dim, bias=False)
        self.key = nn.Linear(dim, dim, bias=False)
        self.values = nn.Linear(dim, len(types) * dim, bias=False)  # W_v^l of all types l
        self.type_bias = make_parameter(len(types), std=1.0)  # e_rho

    def forward(self, x: Tensor, present: Tensor) -> tuple[Tensor, Tensor]:
        """From tokens [B, M, N, d], return the context C [B, M, R, d] and the adjacency A [B, R, target, source]."""
        dim = x.shape[-1]
        descriptors = apply_chunked(lambda x: self.windows.window_partition(x).mean(2), 1, x)  # eq. 33
        descriptors = descriptors.transpose(1, 2)  # [B, R, M, d]
        normalized = self.norm(descriptors)
        scores = self.query(normalized) @ self.key(normalized).mT * dim**-0.5
        scores = scores + (self.type_one_hot * self.type_bias).sum(-1) + self.is_physical  # eq. 35 with lambda = 1

        is_available = present[:, None, None]  # [B, 1, 1, source]
        candidate_scores = scores.detach().masked_fill(self.is_physical | ~is_available, -math.inf)  # eq. 36
        learned_edges = candidate_scores.topk(self.top_k).indices  # any at -inf are physical, or are masked below
        is_edge = self.is_physical.expand_as(scores).scatter(-1, learned_edges, True) & is_available  # Omega
        adjacency = scores.masked_fill(~is_edge, MASKED_LOGIT).softmax(-1) * is_edge  # eq. 37

        values = self.values(descriptors).unflatten(-1, (-1, dim)).flatten(2, 3)  # [B, R, source x type, d]
        typed_adjacency = (adjacency[..., None] * self.type_one_hot).flatten(3)  # [B, R, target, source x type]
        context = typed_adjacency @ values  # eq. 38
        return context.transpose(1, 2), adjacency


# ---- Graph-adapted Earth-window attention (eqs. 32 and 39 to 41)


class KeyAdapter(nn.Module):
    """Returns the adapted key K^ada [..., d] and the gate g^key [..., heads] from H^ada = [X, C, S] (eqs. 39, 40)."""

    def __init__(self, dim: int, heads: int) -> None:
        super().__init__()
        self.hidden = ConcatLinear(dim, 2 * dim, dim)  # the first layers of f_ada and f_gate
        self.adapter = nn.Linear(2 * dim, dim)  # the second layer of f_ada
        self.key = nn.Linear(dim, dim)  # W_ada
        self.gate = nn.Linear(dim, heads)  # the second layer of f_gate
        nn.init.ones_(self.gate.bias)

    def forward(self, x: Tensor, context: Tensor, static: Tensor) -> tuple[Tensor, Tensor]:
        f_ada, f_gate = self.hidden(
            x,
            context,
            static,
            lambda hidden: self.adapter(F.gelu(hidden)),
            lambda hidden: self.gate(F.silu(hidden)),
        )
        return self.key(f_ada), f_gate.sigmoid()  # eq. 40


class EarthWindowBlock(nn.Module):
    """A Swin block on each field or slot of [B, M, N, d]. With a `graph`, the other fields adapt its keys."""

    def __init__(
        self,
        config: Config,
        grid: TokenGrid,
        dim: int,
        heads: int,
        shifted: bool,
        drop_rate: float,
        graph: FieldGraph | None = None,
    ) -> None:
        super().__init__()
        height, width = config.window
        self.heads = heads
        self.shifted = shifted
        self.graph = graph
        self.windows = Windows(grid, config.window, shifted)
        if graph:
            self.adapter = KeyAdapter(dim, heads)
        offsets = (torch.arange(height)[:, None] * (2 * width - 1) + torch.arange(width)).flatten()
        self.relative_position_index = make_buffer(offsets[:, None] - offsets + offsets[-1])  # [T, T]
        self.relative_bias = make_parameter(heads, (2 * height - 1) * (2 * width - 1))  # B^rel
        self.latitude_bias = make_parameter(self.windows.band_count, 1, heads, len(offsets), len(offsets), std=0.01)
        self.norm = LayerNorm(dim)
        self.query = nn.Linear(dim, dim)
        self.key = nn.Linear(dim, dim, bias=graph is not None)  # without the gate, a key bias cancels in the softmax
        self.value = nn.Linear(dim, dim)
        self.out = nn.Linear(dim, dim)
        self.mlp = MLP(dim, 4)
        self.drop_path = DropPath(drop_rate)

    def forward(self, x: Tensor, static: Tensor | None = None, present: Tensor | None = None) -> Tensor:
        bias = self.relative_bias[:, self.relative_position_index] + self.latitude_bias  # eq. 32
        bias = bias + self.windows.attention_mask.unflatten(0, (self.windows.band_count, -1, 1))
        bias = bias.flatten(0, 2)[None].to(x.dtype)  # [1, R x heads, T, T]
        branch_scales = self.drop_path(x)
        if self.graph is None or static is None:
            return apply_chunked(self.update_tokens, 1, x, bias=bias, branch_scales=branch_scales)
        context, _ = self.graph(x, present)
        static = self.graph.windows.window_partition(static)
        return apply_chunked(self.update_tokens, 1, x, context, static=static, bias=bias, branch_scales=branch_scales)

    def update_tokens(
        self,
        x: Tensor,
        context: Tensor | None = None,
        *,
        bias: Tensor,
        branch_scales: Tensor,
        static: Tensor | None = None,
    ) -> Tensor:
        windowed = self.windows.window_partition(x)  # [B, M, T, R, d]
        normalized = self.norm(windowed)
        key = self.key(normalized)
        if self.graph and context is not None:
            # The context belongs to the graph's unshifted windows, so the adapter runs in that layout.
            unshifted = self.graph.windows.window_partition(x) if self.shifted else windowed
            adapted_key, gate = self.adapter(unshifted, context[:, :, None], static)
            if self.shifted:
                adapted_key = self.windows.window_partition(self.graph.windows.window_reverse(adapted_key))
                gate = self.windows.window_partition(self.graph.windows.window_reverse(gate))
            key = key.unflatten(-1, (self.heads, -1))
            key = torch.lerp(adapted_key.view_as(key), key, gate[..., None]).flatten(-2)  # eq. 41: g K + (1 - g) K^ada
        attended = apply_attention(self.query(normalized), key, self.value(normalized), self.heads, bias)
        x = x.addcmul(self.out(self.windows.window_reverse(attended)), branch_scales[0])
        return x.addcmul(self.mlp(x), branch_scales[1])


# ---- Graph-conditioned latent fusion (eqs. 42 to 51)


def get_calendar_phases(calendar: Tensor) -> tuple[Tensor, Tensor]:
    """From month and UTC hour [B, 2], return the angles of the year and the day [B, 2], and their validity [B, 1]."""
    month, hour = calendar.unbind(1)
    is_known = ((month >= 1) & (month <= 12) & (hour >= 0) & (hour < 24))[:, None]  # false for NaN
    phases = 2 * math.pi * torch.stack([(month - 1) / 12, hour / 24], 1)
    return torch.where(is_known, phases, 0), is_known


class LatentInitialization(nn.Module):
    """Returns Z^0 [B, Z, N, d_z]: slot identity plus static, geographic, lead-time and calendar terms (eq. 42)."""

    def __init__(self, config: Config, grid: TokenGrid, static_dim: int) -> None:
        super().__init__()
        dim = config.latent_dim
        rows = torch.linspace(-1, 1, grid.height)
        columns = 2 * torch.arange(grid.width) / grid.width - 1
        coordinates = torch.cartesian_prod(rows, columns)  # [N, 2]
        fourier_features = encode_angles(math.pi * coordinates[..., None] * 2 ** torch.arange(8)).flatten(1)
        self.geographic_features = make_buffer(torch.cat([coordinates, fourier_features], 1))  # G_geo
        self.harmonics = make_buffer(torch.arange(1, 9))
        self.slots = make_parameter(config.slots, 1, dim)  # Z^learn
        self.static = nn.Sequential(LayerNorm(static_dim), nn.Linear(static_dim, dim))
        self.geography = make_embedding_mlp(self.geographic_features.shape[1], dim)
        self.lead = FourierEmbedding(dim, [config.step_hours / 24])
        self.calendar = make_embedding_mlp(2 * 2 * len(self.harmonics), dim)  # month and hour, sine and cosine
        self.unknown_time = make_parameter(dim)

    def forward(self, static: Tensor, calendar: Tensor) -> Tensor:
        phases, is_known = get_calendar_phases(calendar)
        time = self.calendar(encode_angles(phases[..., None] * self.harmonics).flatten(1))
        time = torch.where(is_known, time, self.unknown_time)[:, None, None]
        z = self.slots + self.static(static) + self.geography(self.geographic_features) + self.lead() + time  # eq. 42
        return z.to(static.dtype)


class GraphConditionedFusion(nn.Module):
    """At each location the latents attend to the fields, guided by graph context and centrality (eqs. 43 to 47)."""

    def __init__(self, config: Config, dim: int, is_conditioned: bool) -> None:
        super().__init__()
        self.heads = config.latent_heads
        input_dim = 2 * dim if is_conditioned else dim
        latent_dim = config.latent_dim
        self.field_norm = LayerNorm(input_dim)
        self.enrich = nn.Linear(input_dim, latent_dim)  # W_x
        self.latent_norm = LayerNorm(latent_dim)
        self.query = nn.Linear(latent_dim, latent_dim, bias=False)
        self.key = nn.Linear(latent_dim, latent_dim, bias=False)
        self.value = nn.Linear(latent_dim, latent_dim, bias=False)
        self.out = nn.Linear(latent_dim, latent_dim)
        if is_conditioned:
            self.centrality = nn.Sequential(
                nn.Linear(1, 8), nn.SiLU(), nn.Linear(8, config.slots, bias=False)
            )  # f_cent

    def forward(self, z: Tensor, x: Tensor, present: Tensor, graph: FieldGraph | None) -> Tensor:
        """Update the latents z [B, Z, N, d_z] from the field tokens x [B, M, N, d]."""
        bias = (MASKED_LOGIT * ~present)[:, None, None].to(x.dtype)  # eq. 47, [B, 1, 1, M]
        if graph:
            context, adjacency = graph(x, present)  # the last graph module, applied again to X^l (authors' code)
            x = torch.cat([x, graph.windows.broadcast_to_tokens(context)], -1)
            centrality = adjacency.mean(2).mT[..., None]  # eq. 44, [B, M, R, 1]
            centrality_bias = self.centrality(centrality.clamp(min=1e-4).log())  # eq. 45, [B, M, R, Z]
            centrality_bias = graph.windows.broadcast_to_tokens(centrality_bias).permute(0, 2, 3, 1)  # [B, N, Z, M]
            bias = bias + centrality_bias.repeat_interleave(self.heads, 1)
        x = self.enrich(self.field_norm(x))  # eq. 43
        query = self.query(self.latent_norm(z))
        return z + self.out(apply_attention(query, self.key(x), self.value(x), self.heads, bias))  # eqs. 46 and 47


class FusionBlock(nn.Module):
    """Mixes locations within each slot (B_s), then slots within each location (B_z) (eq. 48)."""

    def __init__(self, config: Config, grid: TokenGrid, dim: int, heads: int, shifted: bool, drop_rate: float) -> None:
        super().__init__()
        self.spatial = EarthWindowBlock(config, grid, dim, heads, shifted, drop_rate)
        self.norm = LayerNorm(dim)
        self.attention = LocationAttention(dim, dim, heads)
        self.mlp = MLP(dim, 4)
        self.drop_path = DropPath(drop_rate)

    def forward(self, z: Tensor) -> Tensor:
        return self.mix_slots(self.spatial(z), self.drop_path(z))

    def mix_slots(self, z: Tensor, branch_scales: Tensor) -> Tensor:
        normalized = self.norm(z)
        z = z.addcmul(self.attention(normalized, normalized), branch_scales[0])
        return z.addcmul(self.mlp(z), branch_scales[1])


def get_drop_rates(max_rate: float, block_count: int) -> Iterator[float]:
    """Return stochastic-depth rates that rise linearly from 0 to `max_rate`."""
    return (max_rate * index / max(block_count - 1, 1) for index in range(block_count))


class LatentUBackbone(nn.Module):
    """A U-Net of fusion blocks on the latents [B, Z, N, d_z]."""

    def __init__(self, config: Config, grid: TokenGrid) -> None:
        super().__init__()
        drop_rates = get_drop_rates(config.drop_path, sum(config.latent_depths))

        def make_stage(depth: int, scale: int) -> nn.Sequential:
            dim = scale * config.latent_dim
            heads = scale * config.latent_heads
            stage = nn.Sequential()
            for index in range(depth):
                stage.append(FusionBlock(config, grid.downsample(scale), dim, heads, index % 2 == 1, next(drop_rates)))
            return stage

        self.down = make_stage(config.latent_depths[0], scale=1)
        self.bottleneck = make_stage(config.latent_depths[1], scale=2)
        self.up = make_stage(config.latent_depths[2], scale=1)
        self.merge = PatchMerge(grid, config.latent_dim)
        self.expand = PatchExpand(grid, config.latent_dim)
        self.norm = LayerNorm(config.latent_dim)

    def forward(self, z: Tensor) -> Tensor:
        skip = self.down(z)  # [B, 4, 16 x 30, 384]
        z = self.bottleneck(self.merge(skip))  # [B, 4, 8 x 15, 768]
        return self.norm(self.up(self.expand(skip, z)))


class BoundedGate(nn.Module):
    """Returns `limit * sigmoid(f([x, update, metadata]))`, [B, M, N, 1]: alpha of eq. 50 or beta of eq. 57."""

    def __init__(self, dim: int, limit: float, initial_bias: float) -> None:
        super().__init__()
        self.limit = limit
        self.hidden = ConcatLinear(dim, dim)
        self.out = nn.Linear(dim, 1)
        nn.init.normal_(self.out.weight, std=0.01)
        nn.init.constant_(self.out.bias, initial_bias)

    def forward(self, x: Tensor, update: Tensor, metadata: Tensor) -> Tensor:
        (logits,) = self.hidden(x, update, metadata, lambda hidden: self.out(F.silu(hidden)))
        return self.limit * logits.sigmoid()


class GatedLatentAttention(nn.Module):
    """The field tokens x attend to the latents z, and a bounded gate weights the result.

    The feedback of eqs. 49 to 51 adds it to x. The decoder of eqs. 56 to 58 interpolates between x and it.
    """

    def __init__(self, config: Config, dim: int, limit: float, initial_bias: float, interpolates: bool) -> None:
        super().__init__()
        self.fixed_gate = limit / 2
        self.interpolates = interpolates
        self.norm = LayerNorm(dim)
        self.latent_norm = LayerNorm(config.latent_dim)
        self.attention = LocationAttention(dim, config.latent_dim, 2 * config.heads)
        self.gate = None if config.ablation == "fixed_gates" else BoundedGate(dim, limit, initial_bias)

    def forward(self, x: Tensor, z: Tensor, metadata: Tensor) -> Tensor:
        return apply_chunked(self.update_tokens, 2, x, z, metadata=metadata)

    def update_tokens(self, x: Tensor, z: Tensor, metadata: Tensor) -> Tensor:
        update = self.attention(self.norm(x), self.latent_norm(z))  # eq. 49 or 56
        gate = self.gate(x, update, metadata) if self.gate else self.fixed_gate  # eq. 50 or 57
        if self.interpolates:
            return x + gate * (update - x)  # eq. 58
        return x + gate * update  # eq. 51


# ---- The relation-aware forecast decoder (eqs. 52 to 61)


class FieldQuery(nn.Module):
    """At each location, each output field attends to all available fields, with the bias eta (eqs. 52 to 55)."""

    def __init__(self, config: Config, fields: list[Field], dim: int, heads: int) -> None:
        super().__init__()
        self.has_query_residual = config.query_residual
        self.relation_prior = make_buffer([[get_relation_prior(a, b) for b in fields] for a in fields])  # eq. 54
        self.metadata = FieldMetadata(fields, dim)
        self.lead = FourierEmbedding(dim, [config.step_hours / 24])
        self.norm = LayerNorm(dim)
        self.attention = LocationAttention(dim, dim, heads)
        self.mlp = MLP(dim, 2)

    def get_queries(self) -> Tensor:
        """Return q_i with the embedding of the step length, [M, 1, d]."""
        return self.metadata() + self.lead()  # eq. 52

    def forward(self, x: Tensor, present: Tensor) -> Tensor:
        return apply_chunked(self.read_fields, 2, x, queries=self.get_queries().to(x.dtype), present=present)

    def read_fields(self, x: Tensor, queries: Tensor, present: Tensor) -> Tensor:
        mask = present[..., None, None]  # [B, M, 1, 1]
        available = mask * x
        field_mean = available.sum(1, keepdim=True) / mask.sum(1, keepdim=True).clamp(min=1)
        hidden = queries + field_mean.to(x.dtype)  # eq. 53
        if self.has_query_residual:
            hidden = hidden + available
        bias = self.relation_prior + MASKED_LOGIT * ~present[:, None, None]  # [B, 1, M, M]
        hidden = hidden + self.attention(self.norm(hidden), x, bias)  # eq. 55
        return hidden + self.mlp(hidden)  # this MLP and both residual connections are from the authors' code


class PatchRecovery(nn.Module):
    """Returns the update R [B, M, H, W] from the decoded tokens (eqs. 59 and 60)."""

    def __init__(self, config: Config, fields: list[Field], grid: TokenGrid) -> None:
        super().__init__()
        self.grid = grid
        self.patch = config.patch
        self.row_count = len(config.latitudes)
        self.column_count = len(config.longitudes)
        variable_ids = get_variable_ids(fields)
        self.variable_ids = make_buffer(variable_ids)
        self.project = nn.Linear(config.field_dim, config.patch**2)
        self.affine = nn.Parameter(torch.zeros(2, max(variable_ids) + 1, 1, 1))  # a_v and c_v
        nn.init.normal_(self.project.weight, std=0.001)
        nn.init.zeros_(self.project.bias)

    def forward(self, x: Tensor) -> Tensor:
        raw_update = unpatchify(self.project(x), self.grid, self.patch)[..., : self.row_count, : self.column_count]
        raw_update = raw_update.to(self.affine.dtype)  # U; full precision from here on
        a, c = self.affine[:, self.variable_ids]
        scale = 1 + 0.25 * a.tanh()  # eq. 59
        shift = 0.25 * c.tanh()
        return scale * soft_clamp(raw_update, 8) + shift  # eq. 60


def get_state_limits(config: Config) -> list[float]:
    """Return the bound of eq. 61 for each field: 12 for the paper's 69 FIELDS, otherwise max(12, 8 * max_abs)."""
    max_abs = config.max_abs or [0.0] * len(config.fields)
    return [12.0 if name in FIELDS else max(12.0, 8 * peak) for name, peak in zip(config.fields, max_abs, strict=True)]


# ---- Additions to the paper


def get_change_scales(config: Config) -> list[float]:
    """Return the standard deviation of each standardized field's change over one step."""
    if not config.change_std:
        return [0.25] * len(config.fields)
    return [max(change / std, 1e-3) for change, std in zip(config.change_std, config.std, strict=True)]


class TimeFeatures(nn.Module):
    """Embeds local solar time and season at each token, [B, 1, N, d].

    In the paper the calendar reaches the fields only through the latents, behind gates that start almost closed.
    """

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.patch = config.patch
        self.latitudes = make_buffer(torch.tensor(config.latitudes).deg2rad()[:, None])
        self.longitudes = make_buffer(torch.tensor(config.longitudes).deg2rad())
        self.step_angle = 2 * math.pi * config.step_hours / 24
        self.embed = nn.Linear(8 * config.patch**2, config.field_dim, bias=False)
        self.unknown_time = make_parameter(config.field_dim)

    def forward(self, calendar: Tensor) -> Tensor:
        phases, is_known = get_calendar_phases(calendar)
        season, utc_time = phases[..., None, None].unbind(1)  # each [B, 1, 1]
        local_time = utc_time + self.longitudes  # 0 at local midnight
        declination = -0.409 * torch.cos(season + 0.43)  # at the middle of the month, in radians

        def get_insolation(local_time: Tensor) -> Tensor:
            """The cosine of the solar zenith angle by day, and 0 at night."""
            daily_mean = self.latitudes.sin() * declination.sin()
            return F.relu(daily_mean - self.latitudes.cos() * declination.cos() * local_time.cos())

        features = [get_insolation(local_time), get_insolation(local_time - self.step_angle)]
        for angle in (local_time, 2 * local_time, season):  # the daily cycle, the semidiurnal tide and the year
            features += [angle.sin(), angle.cos()]
        image = torch.stack(torch.broadcast_tensors(*features), -1)[:, None]  # [B, 1, H, W, 8]
        tokens = self.embed(patchify(image, self.patch))
        return torch.where(is_known[..., None, None], tokens, self.unknown_time.to(tokens.dtype))


class DailyCycle(nn.Module):
    """Each variable's mean daily cycle at each grid point: two learned harmonics, in units of change_std."""

    GAIN = 3  # raises the effective learning rate

    def __init__(self, config: Config, fields: list[Field]) -> None:
        super().__init__()
        variable_ids = get_variable_ids(fields)
        self.variable_ids = make_buffer(variable_ids)
        self.harmonics = make_buffer([1, 2])
        self.step_angle = 2 * math.pi * config.step_hours / 24
        grid_shape = len(config.latitudes), len(config.longitudes)
        self.amplitudes = nn.Parameter(torch.zeros(max(variable_ids) + 1, 4, *grid_shape))

    def forward(self, calendar: Tensor, steps_back: int) -> Tensor:
        """Return the cycle's change [B, M, H, W] over the step that ends `steps_back` steps before the valid time."""
        phases, is_known = get_calendar_phases(calendar)
        end = phases[:, 1:] - steps_back * self.step_angle  # [B, 1]
        basis_change = encode_angles(end * self.harmonics) - encode_angles((end - self.step_angle) * self.harmonics)
        coefficients = self.GAIN * is_known * basis_change  # [B, 4]; zero if the time is unknown
        return (coefficients[:, None, :, None, None] * self.amplitudes).sum(2).index_select(1, self.variable_ids)


class DynamicFilter(nn.Module):
    """Returns a second update [B, M, H, W]: sum_k weight_k * feature_k at each grid point.

    The features are learned stencils of a field's gradient and last change, plus learned maps for each variable.
    The decoded tokens supply the weights, which vary smoothly in space. Advection (wind times gradient) has this
    form, and patch recovery alone is slow to learn it.
    """

    MAP_GAIN = 10  # raises the effective learning rate of the maps

    def __init__(self, config: Config, grid: TokenGrid) -> None:
        super().__init__()
        channel_count = config.filter_channels  # K
        variable_ids = get_variable_ids([parse_field(name) for name in config.fields])
        self.variable_ids = make_buffer(variable_ids)
        points = TokenGrid(len(config.latitudes), len(config.longitudes), grid.is_periodic)
        rows = torch.arange(-2, points.height + 2)
        columns = torch.arange(-2, points.width + 2)
        self.padding_index = make_buffer(points.get_token_indices(rows[:, None], columns))  # [H + 4, W + 4]
        self.padded_grid = TokenGrid(grid.height * config.patch, grid.width * config.patch, grid.is_periodic)
        self.stencils = nn.Conv2d(4, channel_count, 5)
        self.maps = make_parameter(max(variable_ids) + 1, len(config.latitudes), len(config.longitudes), channel_count)
        self.weights = nn.Linear(config.field_dim, channel_count)
        self.resize = BilinearResize(grid, self.padded_grid)
        nn.init.zeros_(self.weights.weight)
        nn.init.zeros_(self.weights.bias)

    def forward(self, tokens: Tensor, x: Tensor, change: Tensor, change_scales: Tensor) -> Tensor:
        return apply_chunked(self.filter_fields, 1, tokens, x, change, change_scales[None], self.variable_ids[None])

    def filter_fields(
        self, tokens: Tensor, x: Tensor, change: Tensor, change_scales: Tensor, variable_ids: Tensor
    ) -> Tensor:
        row_count, column_count = x.shape[2:]
        padded = self.pad_grid(x)
        eastward_difference = (padded[:, :, 2:-2, 3:-1] - x) / change_scales
        northward_difference = (padded[:, :, 3:-1, 2:-2] - x) / change_scales
        inputs = self.pad_grid(torch.stack([x, eastward_difference, northward_difference, change], -1))
        images = inputs.flatten(0, 1).movedim(-1, 1)  # [B x M, 4, H + 4, W + 4], a channels-last view
        features = self.stencils(images).movedim(1, -1).unflatten(0, x.shape[:2])  # [B, M, H, W, K]
        features = features + (self.MAP_GAIN * self.maps).index_select(0, variable_ids[0]).to(features.dtype)
        weights = self.resize(self.weights(tokens)).unflatten(2, (self.padded_grid.height, self.padded_grid.width))
        return (weights[:, :, :row_count, :column_count] * features).sum(-1) / math.sqrt(features.shape[-1])

    def pad_grid(self, x: Tensor) -> Tensor:
        """Pad [B, M, H, W, ...] by two points. The gradient of F.pad fails to compile in channels-last layout."""
        return x.flatten(2, 3).index_select(2, self.padding_index.flatten()).unflatten(2, self.padding_index.shape)


class NoiseConditioning(nn.Module):
    """Perturbs tokens [B, M, N, d] by linear functions of a noise vector [B, noise_dim].

    Each channel gets one scale and one shift, as in a conditional norm. Learned patterns add a shift that varies
    with the location.
    """

    PATTERN_CHANNELS = 4

    def __init__(self, noise_dim: int, grid: TokenGrid, dim: int) -> None:
        super().__init__()
        self.modulation = nn.Linear(noise_dim, 2 * dim, bias=False)
        self.patterns = make_parameter(grid.height * grid.width, self.PATTERN_CHANNELS, noise_dim, std=noise_dim**-0.5)
        self.pattern_projection = nn.Linear(self.PATTERN_CHANNELS, dim, bias=False)
        nn.init.normal_(self.modulation.weight, std=0.1 * noise_dim**-0.5)
        nn.init.normal_(self.pattern_projection.weight, std=0.1)

    def forward(self, x: Tensor, noise: Tensor) -> Tensor:
        scale, shift = self.modulation(noise)[:, None, None].chunk(2, -1)  # each [B, 1, 1, d]
        local_shift = self.pattern_projection(torch.einsum("nck,bk->bnc", self.patterns, noise))[:, None]
        return x * (1 + scale).to(x.dtype) + (shift + local_shift).to(x.dtype)


# ---- The network (eq. 27)


class VeinCast(nn.Module):
    """The transition operator F_theta: one state to the state `step_hours` later."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        fields = [parse_field(name) for name in config.fields]
        dim = config.field_dim
        heads = config.heads
        high_grid = TokenGrid(len(config.latitudes), len(config.longitudes), config.is_periodic).downsample(
            config.patch
        )
        low_grid = high_grid.downsample(2)
        has_graph = config.ablation not in ("no_graph", "wide")
        self.has_fusion = config.ablation != "wide"
        self.is_graph_conditioned = has_graph and config.ablation != "no_gc_fusion"
        top_k = 0 if config.ablation == "static_graph" else config.top_k
        drop_rates = get_drop_rates(config.drop_path, sum(config.depths))

        def make_blocks(grid: TokenGrid, scale: int, depth: int, is_encoder: bool) -> nn.ModuleList:
            graph_windows = Windows(grid, config.window, shifted=False)
            blocks = nn.ModuleList()
            for index in range(depth):
                graph = FieldGraph(fields, graph_windows, scale * dim, top_k) if is_encoder and has_graph else None
                drop_rate = next(drop_rates) if is_encoder else config.drop_path / 2
                shifted = index % 2 == 1
                blocks.append(EarthWindowBlock(config, grid, scale * dim, scale * heads, shifted, drop_rate, graph))
            return blocks

        # Encoder
        upper_air = [index for index, field in enumerate(fields) if field.level]
        surface = [index for index, field in enumerate(fields) if not field.level]
        self.stems = nn.ModuleList(
            Stem(config, fields, indices, high_grid) for indices in (upper_air, surface) if indices
        )
        self.field_order = make_buffer(torch.tensor(upper_air + surface).argsort())  # from the stems' order
        degrees = torch.meshgrid(torch.tensor(config.latitudes), torch.tensor(config.longitudes), indexing="ij")
        self.location_features = make_buffer(encode_angles(torch.stack(degrees, -1).deg2rad()))  # [H, W, 4]
        self.static_high = nn.Linear((2 + 4) * config.patch**2, dim)  # mask, orography and location features
        self.static_low = nn.Sequential(BilinearResize(high_grid, low_grid), nn.Linear(dim, 2 * dim))
        self.high_blocks = make_blocks(high_grid, 1, config.depths[0], is_encoder=True)
        self.merge = PatchMerge(high_grid, dim)
        self.low_blocks = make_blocks(low_grid, 2, config.depths[1], is_encoder=True)

        # Latent fusion
        if self.has_fusion:
            self.start = LatentInitialization(config, low_grid, 2 * dim)
            self.pool = GraphConditionedFusion(config, 2 * dim, self.is_graph_conditioned)
            self.backbone = LatentUBackbone(config, low_grid)
            self.feedback = GatedLatentAttention(config, 2 * dim, limit=0.25, initial_bias=-3.0, interpolates=False)
            self.reader = GatedLatentAttention(config, 2 * dim, limit=0.5, initial_bias=-2.0, interpolates=True)

        # Decoder
        self.low_query = FieldQuery(config, fields, 2 * dim, 2 * heads)
        self.high_query = FieldQuery(config, fields, dim, heads)
        self.expand = PatchExpand(high_grid, dim)
        self.decoder = nn.Sequential(*make_blocks(high_grid, 1, config.decoder_depth, is_encoder=False))
        self.recovery = PatchRecovery(config, fields, high_grid)
        self.state_limits = make_buffer(torch.tensor(get_state_limits(config))[:, None, None])

        # Additions to the paper
        self.change_scales = make_buffer(torch.tensor(get_change_scales(config))[:, None, None])
        if config.time_features:
            self.time_features = TimeFeatures(config)
        if config.daily_cycle:
            self.daily_cycle = DailyCycle(config, fields)
        if config.filter_channels:
            self.filter = DynamicFilter(config, high_grid)
        if config.noise_dim:
            self.encoder_noise = NoiseConditioning(config.noise_dim, high_grid, dim)
            self.decoder_noise = NoiseConditioning(config.noise_dim, high_grid, dim)

    def forward(
        self,
        x: Tensor,
        *,
        static: Tensor | None = None,
        present: Tensor | None = None,
        calendar: Tensor | None = None,
        previous: Tensor | None = None,
        noise: Tensor | None = None,
    ) -> Tensor:
        """Return the state one step after x [B, M, H, W]. Shapes in the comments are those of Table 5.

        static: standardized land-sea mask and orography, [2, H, W] or [B, 2, H, W]; zero if not given.
        present: the availability mask P [B, M]. A field marked false is not read, and starts from its mean, 0.
        calendar: [B, 2], month (1 to 12) and UTC hour at the valid time; any other value means an unknown time.
        previous: with frames=2, the state one step before x; NaN or None where it is unknown.
        noise: with noise_dim > 0, a standard normal vector [B, noise_dim]; zero if not given.
        """
        state_shape = (len(self.config.fields), len(self.config.latitudes), len(self.config.longitudes))
        if x.shape[1:] != state_shape:
            raise ValueError(f"this model takes x of shape [batch, *{state_shape}], got {list(x.shape)}")
        if noise is not None and not self.config.noise_dim:
            raise ValueError("noise requires a model with noise_dim > 0, got noise_dim=0")
        if noise is not None and noise.shape != (len(x), self.config.noise_dim):
            raise ValueError(f"noise must be [batch, noise_dim={self.config.noise_dim}], got {list(noise.shape)}")
        present = x.new_ones(x.shape[:2], dtype=torch.bool) if present is None else present.bool().contiguous()
        calendar = x.new_zeros(len(x), 2) if calendar is None else calendar.to(self.state_limits.dtype)
        static = x.new_zeros(2, *state_shape[1:]) if static is None else static
        x = torch.where(present[..., None, None], x, 0)
        last_change = self.get_last_change(x, previous, present, calendar)

        # Encoder
        static_high = self.embed_static(static, calendar)
        high = self.embed_fields(x, last_change, present) + static_high
        if noise is not None:
            high = self.encoder_noise(high, noise)
        for block in self.high_blocks:
            high = block(high, static_high, present)  # X^h, [B, 69, 31 x 60, 96]
        static_low = self.static_low(static_high)
        low = self.merge(high) + static_low
        for block in self.low_blocks:
            low = block(low, static_low, present)  # X^l, [B, 69, 16 x 30, 192]

        # Latent fusion
        if self.has_fusion:
            graph = self.low_blocks[-1].graph if self.is_graph_conditioned else None
            z = self.pool(self.start(static_low, calendar), low, present, graph)  # eqs. 42 to 47
            z = self.backbone(z)  # Z, [B, 4, 16 x 30, 384]
            low = self.feedback(low, z, self.low_query.metadata())  # eqs. 49 to 51

        # Decoder
        low = self.low_query(low, present)  # eqs. 52 to 55
        if self.has_fusion:
            low = self.reader(low, z, self.low_query.get_queries())  # eqs. 56 to 58
        high = self.expand(self.high_query(high, present), low)
        if noise is not None:
            high = self.decoder_noise(high, noise)
        high = self.decoder(high)  # [B, 69, 31 x 60, 96]
        update = self.recovery(high)  # R
        if self.config.filter_channels:
            update = update + soft_clamp(self.filter(high, x, last_change[..., 0], self.change_scales), 8)
        if self.config.daily_cycle:
            update = update + self.daily_cycle(calendar, steps_back=0)
        return self.apply_update(x, update)

    def get_last_change(self, x: Tensor, previous: Tensor | None, present: Tensor, calendar: Tensor) -> Tensor:
        """Return [B, M, H, W, 2]: x - previous in units of change_std, and a flag that is 1 where that is unknown."""
        if previous is None or self.config.frames == 1:
            return torch.arange(2, dtype=x.dtype, device=x.device).expand(*x.shape, 2)  # change 0, flag 1
        is_known = previous.isfinite() & present[..., None, None]
        change = (x - torch.where(is_known, previous, x)) / self.change_scales
        if self.config.daily_cycle:  # the network then sees only the weather's part of the change
            change = change - is_known * self.daily_cycle(calendar, steps_back=1)
        return torch.stack([change, (~is_known).to(x.dtype)], -1)

    def embed_static(self, static: Tensor, calendar: Tensor) -> Tensor:
        """Return the tokens S [1 or B, 1, N, d] that all fields share."""
        static = static.movedim(-3, -1)
        image = torch.cat([static, self.location_features.expand(*static.shape[:-1], -1)], -1)
        tokens = self.static_high(patchify(image.view(-1, 1, *image.shape[-3:]), self.config.patch))
        if self.config.time_features:
            tokens = tokens + self.time_features(calendar)
        return tokens

    def embed_fields(self, x: Tensor, last_change: Tensor, present: Tensor) -> Tensor:
        """Return the field tokens [B, M, N, d] of both stems, in the order of `config.fields`."""
        inputs = torch.cat([x[..., None], last_change], -1) if self.config.frames == 2 else x[..., None]
        return torch.cat([stem(inputs, present) for stem in self.stems], 1).index_select(1, self.field_order)

    def apply_update(self, x: Tensor, update: Tensor) -> Tensor:
        """Add the update R to the state x, and bound the result."""
        if not self.config.scale_by_change:
            return soft_clamp(x + 0.25 * update, self.state_limits)  # eq. 61
        # The clamp can shrink a slowly varying field by more than its usual change. Invert it first, so that a zero
        # update is persistence for any x within the limits.
        unclamped = self.state_limits * torch.atanh((x / self.state_limits).clamp(-0.999, 0.999))
        return soft_clamp(unclamped + self.change_scales * update, self.state_limits)


Model = VeinCast
BLOCKS: tuple[Any, ...] = (  # the units that --recompute and --compile wrap
    Stem.refine_tokens,
    FieldGraph,
    EarthWindowBlock.update_tokens,
    PatchMerge.merge_tokens,
    GraphConditionedFusion,
    FusionBlock.mix_slots,
    GatedLatentAttention.update_tokens,
    FieldQuery.read_fields,
    PatchExpand.fuse_scales,
    DynamicFilter.filter_fields,
)
REPLAY = True  # `forward` has no data-dependent control flow, so it can be captured as a CUDA graph


# ---- Training rollout and forecast (eqs. 65 to 68)


def sample_availability(config: Config, x: Tensor, dropout: float) -> Tensor:
    """Return a mask P [B, M] that drops all levels of a variable with probability `dropout`, and keeps at least two."""
    variable_ids = torch.tensor(get_variable_ids([parse_field(name) for name in config.fields]))
    draws = torch.rand(x.shape[:2], device=x.device)[:, variable_ids.to(x.device, non_blocking=True)]
    second_largest = draws.masked_fill(draws == draws.amax(1, keepdim=True), 0).amax(1, keepdim=True)
    return (draws >= dropout) | (draws >= second_largest)


def mask_random_samples(x: Tensor, probability: float) -> Tensor:
    """Replace each sample of x [B, ...] by NaN, which the model reads as unknown, with this probability."""
    if probability == 0:
        return x
    is_dropped = torch.rand(len(x), *[1] * (x.ndim - 1), device=x.device) < probability
    return torch.where(is_dropped, math.nan, x)


def mask_fields(x: Tensor, present: Tensor | None) -> Tensor:
    """Replace the unavailable fields of x [B, M, H, W] by NaN, for use as the next step's `previous`."""
    return x if present is None else torch.where(present.bool()[..., None, None], x, math.nan)


def rollout(
    model: nn.Module,
    config: Config,
    batch: Mapping[str, Tensor],
    loss: Callable[[Tensor, int], Tensor],
    stage: Mapping[str, Any],
) -> Iterator[Tensor]:
    """Yield the terms of eq. 65. The caller backpropagates each at once, so memory does not grow with the steps.

    batch: "history" [B, frames, M, H, W], "targets" [B, S, M, H, W], "static" [2, H, W], "calendar" [B, S, 2], and
        for an ensemble "noise" [B, S, noise_dim].
    loss: `loss(prediction, step)` scores a prediction against `batch["targets"][:, step]`.
    stage: one stage of a recipe. A whole recipe, such as RECIPES["paper"], stands for its first stage.
    """

    def get_probability(key: str) -> float:
        value = stage.get(key, 0.0) if model.training else 0.0
        return value[0] if isinstance(value, tuple) else value

    history = batch["history"]
    targets = batch["targets"]
    step_count = targets.shape[1]  # S
    x = history[:, -1]
    present: Tensor | None = sample_availability(config, x, get_probability("input_dropout"))
    calendar = mask_random_samples(batch["calendar"], get_probability("calendar_dropout"))
    previous = mask_random_samples(history[:, -2], get_probability("history_dropout")) if history.shape[1] > 1 else None
    for step in range(step_count):
        noise = batch["noise"][:, step] if "noise" in batch else None
        prediction = model(  # eq. 66
            x, static=batch["static"], present=present, calendar=calendar[:, step], previous=previous, noise=noise
        )
        yield loss(prediction, step) / step_count
        prediction = prediction.detach()
        is_forced = torch.rand(len(x), 1, 1, 1, device=x.device) < get_probability("teacher_forcing")  # xi
        if config.frames == 2:  # a true state gets its true predecessor
            true_previous = targets[:, step - 1] if step else x
            previous = torch.where(is_forced, true_previous, mask_fields(x, present))
        x = torch.where(is_forced, targets[:, step], prediction)  # eq. 68
        present = None  # eq. 67


def forecast(
    model: VeinCast,
    history: Tensor,
    steps: int,
    *,
    static: Tensor | None = None,
    present: Tensor | None = None,
    calendar: Tensor | None = None,
    noise: Tensor | None = None,
) -> Iterator[Tensor]:
    """Yield the states 1 to `steps` steps after history [B, 1 or 2, M, H, W].

    calendar is [B, steps, 2] and noise is [B, steps, noise_dim]; see `VeinCast.forward`.
    """
    x = history[:, -1]
    previous = history[:, -2] if history.shape[1] > 1 else None
    for step in range(steps):
        prediction = model(
            x,
            static=static,
            present=present,
            calendar=None if calendar is None else calendar[:, step],
            previous=previous,
            noise=None if noise is None else noise[:, step],
        )
        previous = mask_fields(x, present) if model.config.frames == 2 else None
        x = prediction
        present = None  # eq. 67
        yield x


def diagnostics(model: VeinCast, history: Tensor, **conditions: Tensor) -> dict[str, tuple[Any, ...]]:
    """Return the panels of Figure 4 for one step, as values and labels. `conditions` are the keywords of `forecast`."""
    graphs = [module for module in model.modules() if isinstance(module, FieldGraph)]
    gates = [module for module in model.modules() if isinstance(module, BoundedGate)]
    outputs: dict[nn.Module, list[Any]] = {module: [] for module in (*graphs, *gates)}
    hooks = [module.register_forward_hook(lambda module, _, out: outputs[module].append(out)) for module in outputs]
    try:
        next(forecast(model, history, 1, **conditions))
    finally:
        for hook in hooks:
            hook.remove()

    fields = [parse_field(name) for name in model.config.fields]
    field_groups = [field.variable if field.level else "surface" for field in fields]
    groups = list(dict.fromkeys(field_groups))
    membership = torch.tensor([[group == name for name in field_groups] for group in groups]).to(history)  # [groups, M]
    group_mean = membership / membership.sum(1, keepdim=True)
    panels: dict[str, tuple[Any, ...]] = {}
    if graphs:
        adjacencies = [adjacency.mean((0, 1)) for _, adjacency in (outputs[graph][0] for graph in graphs)]
        adjacency = torch.stack(adjacencies).mean(0).to(history)  # [target, source]
        relations = torch.tensor(get_relation_matrix(fields), device=history.device)
        type_shares = torch.bincount(relations.flatten(), adjacency.flatten(), len(Relation)) / len(fields)
        type_names = [relation.name.lower().replace("_", " ") for relation in Relation]
        panels["adjacency (rows read columns): share of weight"] = group_mean @ adjacency @ membership.T, groups, groups
        panels["edge types: share of weight"] = type_shares, type_names
    for title, gate in zip(("feedback gate: mean alpha", "query gate: mean beta"), gates, strict=False):
        field_means = torch.cat(outputs[gate], 2).mean((0, 2, 3))  # a chunked call has several outputs
        panels[title] = group_mean @ field_means.to(history), groups
    return panels
