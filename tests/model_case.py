"""A tiny model with the calls that the commands make, for tests of the model contract."""

import dataclasses

import torch
import torch.nn.functional as F

from nanoweather import checkpoint, registry
from nanoweather.ingest import synthetic
from nanoweather.training.config import apply_overrides, get_default_settings

FIELDS = tuple(f"{variable}{level}" for variable in "ztquv" for level in (500, 850))
REGIONAL_MODEL_FILES = ("weathergft_single", "pi_predformer", "pi_iam4vp", "simvp", "predrnn")  # one name per file
HISTORY_MODEL_FILES = REGIONAL_MODEL_FILES[1:]


class ModelCase:
    """A model at tiny size under `recipe`, by default the fast one. Changes that its Config lacks are ignored."""

    def __init__(self, name, recipe=None, **changes):
        self.name = name
        self.module = registry.load_model_module(name)
        settings, training = get_default_settings(name, "tiny", recipe)
        changes = dict(fields=FIELDS, leads=3) | changes
        self.config = self.module.Config(**settings | {key: changes[key] for key in changes.keys() & settings.keys()})
        _, stages = apply_overrides(self.module, settings, training, [])
        self.stage = stages[-1]
        torch.manual_seed(0)
        self.model = self.module.Model(self.config).eval()
        self.shape = len(self.config.fields), len(self.config.latitudes), len(self.config.longitudes)

    def perturb_weights(self):
        """Add noise to every parameter, so that layers which start at zero affect the forecast."""
        for parameter in self.model.parameters():
            parameter.data += 0.03 * torch.randn_like(parameter)
        return self

    def make_batch(self, leads, size=2):
        """Return a random batch. Its targets are valid in January, at hours 0, 1, 2, ..."""
        return dict(
            history=0.3 * torch.randn(size, self.config.frames, *self.shape),
            targets=0.3 * torch.randn(size, leads, *self.shape),
            static=torch.randn(2, *self.shape[1:]),
            calendar=torch.stack([torch.ones(size, leads), torch.arange(leads).expand(size, -1)], -1),
        )

    @torch.no_grad()
    def forecast(self, batch, samples=slice(None)):
        """Return the forecast [B, leads, M, H, W] of the selected `samples`, for as many leads as there are targets."""
        history = batch["history"][samples]
        steps = batch["targets"].shape[1]
        states = self.module.forecast(
            self.model, history, steps, static=batch["static"], calendar=batch["calendar"][samples]
        )
        return torch.stack(list(states), 1)

    def rollout(self, batch, predictions=None, **stage):
        """Return the generator of loss terms. `predictions`, if given, receives each prediction by target index."""

        def compute_loss(prediction, index):
            if predictions is not None:
                predictions[index] = prediction.detach()
            return F.mse_loss(prediction, batch["targets"][:, index])

        return self.module.rollout(self.model, self.config, batch, compute_loss, self.stage | stage)


class StoreCase(ModelCase):
    """A ModelCase with the statistics of `store`, and the store's first frames as a history."""

    def __init__(self, name, store, recipe=None, **changes):
        self.store = store
        self.statistics = {key: tuple(getattr(store.manifest, key)) for key in checkpoint.STATISTICS_KEYS}
        super().__init__(name, recipe, **self.statistics | changes)
        self.mean = torch.tensor(self.statistics["mean"]).view(-1, 1, 1)
        self.std = torch.tensor(self.statistics["std"]).view(-1, 1, 1)
        self.physical_history = torch.tensor(store.values[None, : self.config.frames])
        self.history = self.standardize(self.physical_history)

    def standardize(self, states):
        return (states - self.mean) / self.std

    def save_checkpoint(self, path, static):
        contents = dict(model=self.name, config=dataclasses.asdict(self.config), weights=self.model.state_dict())
        contents |= {key: getattr(self.store.manifest, key) for key in checkpoint.MANIFEST_KEYS}
        checkpoint.save_checkpoint(path, contents | self.statistics | dict(static=static))


def write_model_store(directory, name, count):
    """Write `count` times of the demo atmosphere, on the grid and with the step of the model's tiny size."""
    settings, _ = get_default_settings(name, "tiny")
    grid = settings["latitudes"], settings["longitudes"]
    return synthetic.write_store(directory, FIELDS, *grid, settings["step_hours"], count)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-3)
