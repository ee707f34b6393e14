"""The plan of a run: everything that determines what it computes. It is stored as config.json."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from nanoweather.training.config import Recipe


@dataclass(frozen=True, kw_only=True)
class Stage(Recipe):
    """One stage of the curriculum: its recipe, and its schedule in optimizer steps.

    `validate_every` and `validation_samples` are resolved. Early runs have no `validation_samples`, and use all.
    """

    global_batch: int
    steps: int
    warmup_steps: int
    model_settings: dict[str, Any]  # the recipe keys that only the model's rollout reads

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Build a stage from the flat dictionary that config.json and checkpoints store."""
        names = {field.name for field in dataclasses.fields(cls)}
        model_settings = {key: value for key, value in values.items() if key not in names}
        return cls(**{key: value for key, value in values.items() if key in names}, model_settings=model_settings)

    def to_dict(self) -> dict[str, Any]:
        """Return the flat dictionary that is stored, and that a model's rollout receives as `stage`."""
        return {key: value for key, value in vars(self).items() if key != "model_settings"} | self.model_settings


@dataclass(frozen=True)
class Statistics:
    """The standardization of each field, in physical units."""

    mean: list[float]
    std: list[float]
    change_std: list[float]  # over the model's step_hours


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The contents of config.json."""

    model: str  # a key of registry.MODELS, or the absolute path of a model file
    size: str
    config: dict[str, Any]  # the arguments of the model's Config
    stages: list[Stage]
    seed: int
    max_steps: int | None
    init_from: str | None
    statistics: Statistics
    data: dict[str, Any]  # a copy of the store's manifest, without `source`
    store: str
    out: str
    versions: dict[str, str]  # of Python and the libraries

    # Runs from before version 0.2 record none of these.
    version: str | None = None
    recipe: str | None = None
    overrides: dict[str, str] = dataclasses.field(default_factory=dict)  # the text of each --set key
    model_sha256: str | None = None
    store_fingerprint: str | None = None
    training_periods: list[list[str]] = dataclasses.field(default_factory=list)  # of this run and its ancestors

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Build a plan from parsed JSON."""
        converted: dict[str, Any] = dict(
            config={key: convert_lists_to_tuples(value) for key, value in values["config"].items()},
            stages=[Stage.from_dict(stage) for stage in values["stages"]],
            statistics=Statistics(**values["statistics"]),
        )
        return cls(**dict(values) | converted)

    def to_dict(self) -> dict[str, Any]:
        """Return the plan as plain values."""
        return vars(self) | dict(stages=[stage.to_dict() for stage in self.stages], statistics=vars(self.statistics))


def convert_lists_to_tuples(value: Any) -> Any:
    """Restore the tuples of a Config setting that JSON has turned into lists."""
    return tuple(map(convert_lists_to_tuples, value)) if isinstance(value, list) else value
