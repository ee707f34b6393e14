"""PredRNN: a recurrent network that reads 12 hours and forecasts the next ones.

A baseline of "Physics-Constrained Neural Networks for Improved Short-Term Weather Forecasting" (Table 3), after Wang
et al., 2017. docs/hybrids.md lists the departures. This file is also a complete example of the model contract in
docs/own-model.md.

- Four spatiotemporal LSTM cells are stacked, at full resolution.
- Each cell has its own cell state. One spatiotemporal memory passes up through the cells, and from the top cell
  to the bottom cell of the next step.
- The top cell gives the change over one step. The cells read one frame at a time (Table 3's "SISO"): first the
  history, then each predicted state.
- Not in the paper: the fast recipe adds a linear prediction from the history, as it does for the hybrids.

Terms: a frame is one input state; a lead is a number of steps after the last frame; persistence is the forecast of no
change; a store is a prepared dataset; a recipe is a set of training hyperparameters (docs/training.md).

Axes: B batch, T frames, K leads, M fields, H x W grid points, d width. States are standardized per field.

Copy this file alone; it needs only torch. docs/copying.md shows how to load a checkpoint and standardize an input.

Example:
    import torch
    from predrnn import Config, PredRNN, forecast

    model = PredRNN(Config(frames=2, leads=2)).eval()
    history = torch.randn(1, 2, 65, 32, 64)
    with torch.no_grad():
        print(model(history).shape)  # the next 2 hours
        for state in forecast(model, history, steps=3):
            print(state.std())
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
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
    dim: int = 128
    depth: int = 4  # cells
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
        for name in ("step_hours", "frames", "leads", "dim", "depth"):
            if getattr(self, name) < 1:
                raise ValueError(f"{name} must be >= 1, got {getattr(self, name)}")
        if self.extrapolation_order < 0:
            raise ValueError(f"extrapolation_order must be >= 0, got {self.extrapolation_order}")

    @property
    def leads_per_call(self) -> int:
        """The number of leads K that one call returns; the memories are reset at each call."""
        # With extrapolation, half of `leads`: training then includes a second call, on a constant history.
        return math.ceil(self.leads / 2) if self.extrapolation_order else self.leads


# Each size lists its changes to Config. A store overrides the fields and the grid; tiny's define the demo store.
SIZES: dict[str, dict[str, Any]] = {
    "paper": {},
    "small": dict(frames=6, leads=6, dim=24, depth=2),
    "tiny": dict(
        fields=tuple(f"{variable}{level}" for variable in "ztquv" for level in (250, 500, 850)),
        latitudes=tuple(-50.625 + 1.40625 * row for row in range(16)),
        longitudes=tuple(180 + 1.40625 * column for column in range(32)),
        frames=2,
        leads=3,
        dim=12,
        depth=1,
    ),
}

# Section A.3. What it omits (betas, patience and some batch sizes) comes from the authors' code.
PAPER_RECIPE: dict[str, Any] = dict(
    leads=Config.leads, epochs=20, patience=5, batch_size=8, lr=5e-4, betas=[0.9, 0.9], loss="mse"
)
RECIPES: dict[str, dict[str, Any]] = {
    "paper": PAPER_RECIPE,
    "small": PAPER_RECIPE | dict(leads=SIZES["small"]["leads"], epochs=10, batch_size=4, lr=2e-3, warmup_epochs=0.2),
    "tiny": PAPER_RECIPE | dict(leads=SIZES["tiny"]["leads"], epochs=1, batch_size=4, lr=1e-2),
}
# The fast recipe overrides SIZES and RECIPES, and is the default at small and tiny size. Its loss measures each field's
# error in units of change_std.
FAST_RECIPE: dict[str, Any] = dict(extrapolation_order=4, optimizer="muon", error_scale="change", lr_factors=False)
NAMED_RECIPES: dict[str, dict[str, dict[str, Any]]] = {
    "fast": {
        "paper": FAST_RECIPE | dict(leads=24, lr=2.5e-3),
        "small": FAST_RECIPE | dict(leads=12, lr=1e-2),
        "tiny": FAST_RECIPE | dict(frames=4, leads=12, epochs=0.15, lr=2e-2),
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


class SpatiotemporalLSTMCell(nn.Module):
    """The ST-LSTM of Wang et al. Its norms have a scale and a shift at every grid point: most of the parameters."""

    def __init__(self, in_channels: int, dim: int, grid_shape: tuple[int, int]) -> None:
        super().__init__()

        def build_gates(channels: int, gate_count: int) -> nn.Sequential:
            conv = nn.Conv2d(channels, gate_count * dim, 3, padding=1, bias=False)
            return nn.Sequential(conv, nn.LayerNorm([gate_count * dim, *grid_shape]))

        self.input = build_gates(in_channels, 7)
        self.hidden = build_gates(dim, 4)
        self.memory = build_gates(dim, 3)
        self.output = build_gates(2 * dim, 1)
        self.fuse = nn.Conv2d(2 * dim, dim, 1, bias=False)

    def forward(self, x: Tensor, hidden: Tensor, cell_state: Tensor, memory: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the next hidden state, cell state and spatiotemporal memory, each [B, d, H, W]."""
        # i, f, o: input, forget and output gates; g: candidate values. The suffix _m marks those of `memory`.
        x_i, x_f, x_g, x_i_m, x_f_m, x_g_m, x_o = self.input(x).chunk(7, 1)
        h_i, h_f, h_g, h_o = self.hidden(hidden).chunk(4, 1)
        m_i, m_f, m_g = self.memory(memory).chunk(3, 1)

        # The forget gates have a bias of 1.
        cell_state = (x_f + h_f + 1).sigmoid() * cell_state + (x_i + h_i).sigmoid() * (x_g + h_g).tanh()
        memory = (x_f_m + m_f + 1).sigmoid() * memory + (x_i_m + m_i).sigmoid() * (x_g_m + m_g).tanh()
        memories = torch.cat([cell_state, memory], 1)
        hidden = (x_o + h_o + self.output(memories)).sigmoid() * self.fuse(memories).tanh()
        return hidden, cell_state, memory


class PredRNN(nn.Module):
    """A stack of ST-LSTM cells, and a 1 x 1 convolution from the top hidden state to the change over one step."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        grid_shape = (len(config.latitudes), len(config.longitudes))
        input_widths = [2 * len(config.fields), *[config.dim] * (config.depth - 1)]
        self.config = config
        self.change_scale = nn.Buffer(compute_change_scale(config), persistent=False)
        self.cells = nn.ModuleList(SpatiotemporalLSTMCell(width, config.dim, grid_shape) for width in input_widths)
        self.head = nn.Conv2d(config.dim, len(config.fields), 1, bias=False)
        nn.init.zeros_(self.head.weight)  # the untrained network predicts no change

    def forward(self, history: Tensor) -> Tensor:
        """Return the K states [B, K, M, H, W] that follow `history` [B, T, M, H, W]."""
        config = self.config
        check_history_shape(history, config)
        zeros = history.new_zeros(len(history), config.dim, *history.shape[3:])
        memory = zeros
        hidden_states = [zeros] * config.depth
        cell_states = [zeros] * config.depth
        inputs = list(append_changes(history, self.change_scale).unbind(1))  # each prediction is appended
        extrapolated_changes, relative_error = extrapolate_changes(history, config)  # 0 and 1 in the paper's model

        state = history[:, -1]
        states = []
        for time_index in range(config.frames + config.leads_per_call - 1):
            x = inputs[time_index]
            for layer, lstm_cell in enumerate(self.cells):
                x, cell_states[layer], memory = lstm_cell(x, hidden_states[layer], cell_states[layer], memory)
                hidden_states[layer] = x
            step = time_index - (config.frames - 1)
            if step >= 0:  # the whole history has been read
                scaled_change = extrapolated_changes[:, step] / self.change_scale
                scaled_change = scaled_change + relative_error[:, step] * self.head(x)
                state = state + self.change_scale * scaled_change
                states.append(state)
                inputs.append(torch.cat([state, scaled_change], 1))
        return torch.stack(states, 1)


Model = PredRNN
BLOCKS = (SpatiotemporalLSTMCell,)  # the units of --compile and --recompute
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
    model: PredRNN, history: Tensor, steps: int, *, static: Tensor | None = None, calendar: Tensor | None = None
) -> Iterator[Tensor]:
    """Yield the states 1 to `steps` steps after `history` [B, T, M, H, W]. `get_next_history` links the calls."""
    for offset in range(0, steps, model.config.leads_per_call):
        states = model(history)
        yield from states[:, : steps - offset].unbind(1)
        history = get_next_history(history, states, model.config)
