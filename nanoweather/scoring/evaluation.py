"""What one evaluation scores, and the conversion of its sums to labeled results. Axes are as in metrics.py."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor

import nanoweather
from nanoweather import cli, data, distributed
from nanoweather.data import InputError
from nanoweather.scoring import metrics
from nanoweather.scoring.fields import ScoredFields, extract_fields
from nanoweather.scoring.forecasters import Climatology, Forecaster, TrainedRun, read_states
from nanoweather.scoring.results import DEFAULT_BASELINES, SEASONAL_CLIMATOLOGY, Results
from nanoweather.scoring.samples import Samples, get_training_mask

DIAGNOSTIC_START_COUNT = 4


@dataclass(frozen=True)
class MapRequest:
    """The forecasts to draw as maps."""

    fields: list[str]
    leads: list[int]
    start: int  # store index


@dataclass(frozen=True)
class Evaluation:
    """The forecasters, and the fields and samples of the store on which they are scored."""

    store: data.Store
    fields: ScoredFields
    forecasters: list[Forecaster]
    climatology: Climatology  # also one of `forecasters`
    samples: Samples
    has_ensemble_scores: bool

    @property
    def runs(self) -> list[TrainedRun]:
        """The forecasters that are trained models."""
        return [forecaster for forecaster in self.forecasters if isinstance(forecaster, TrainedRun)]

    @property
    def start_times(self) -> np.ndarray:
        """The times [S] of the starts."""
        return self.store.times[self.samples.starts]

    def read_truth(self, indices: np.ndarray) -> Tensor:
        """Return the scored fields [B, M, H, W] at the store's `indices`."""
        inputs = self.fields.inputs
        return extract_fields(read_states(self.store, indices, inputs), inputs, self.fields.names)

    def create_accumulators(self) -> tuple[metrics.MetricAccumulator, metrics.EnsembleAccumulator | None]:
        """Return empty sums on the device. The second is None without ensemble scores."""
        store = self.store
        device = distributed.get_device()
        lead_count = len(self.samples.leads)
        time_mean = extract_fields(torch.tensor(store.time_mean, device=device), store.fields, self.fields.names)
        sums = metrics.MetricAccumulator(
            lead_count, len(self.forecasters), store.latitudes, store.longitudes, time_mean
        )
        if not self.has_ensemble_scores:
            return sums, None
        member_counts = [forecaster.member_count for forecaster in self.forecasters]
        weights = metrics.compute_point_weights(store.latitudes, len(store.longitudes), device)
        return sums, metrics.EnsembleAccumulator(lead_count, member_counts, len(self.fields.names), weights)

    def select_maps(self, fields: list[str], leads: list[int], start_period: str | None) -> MapRequest:
        """Return the maps from the first start, in `start_period` if it is given, that is scored at all `leads`."""
        samples = self.samples
        if unscored := [lead for lead in leads if lead not in samples.leads]:
            raise InputError(f"--map-leads {unscored[0]} is not among the scored leads {samples.leads}")
        is_usable = (samples.valid_indices[[samples.leads.index(lead) for lead in leads]] >= 0).all(0)
        if not is_usable.any():
            raise InputError(f"no start is scored at all of the leads {leads}. Choose other --map-leads")
        times = self.start_times[is_usable]
        if start_period:
            is_usable &= data.is_in_period(self.start_times, cli.parse_period(start_period))
        if not is_usable.any():
            raise InputError(
                f"--map-start {start_period} is not a scored start. Choose one from {times[0]} to {times[-1]}, "
                f"every {samples.every_hours} h"
            )
        return MapRequest(fields, sorted(set(leads)), samples.starts[is_usable][0])


def collect_results(
    evaluation: Evaluation,
    sums: metrics.MetricAccumulator,
    ensemble_sums: metrics.EnsembleAccumulator | None,
    maps: MapRequest | None,
    settings: dict[str, Any],
) -> Results:
    """Label the sums of all ranks. Without `maps`, the extra forecasts that only figures need are skipped."""
    forecasters = evaluation.forecasters
    names = [forecaster.name for forecaster in forecasters]
    fields = evaluation.fields.names
    leads = evaluation.samples.leads
    has_lead = np.array([[forecaster.has_lead(lead) for forecaster in forecasters] for lead in leads])
    has_field = np.array([[forecaster.has_field(field) for field in fields] for forecaster in forecasters])
    is_forecast = has_lead[:, :, None] & has_field  # [L, K, M]

    power = sums.compute_spectra()
    power[:, :-1][~is_forecast] = np.nan
    coords = dict(lead_hours=leads, model=[*names, "truth"], field=fields, wavenumber=1 + np.arange(power.shape[-1]))
    rank_histograms = None
    if ensemble_sums and max(ensemble_sums.member_counts) > 1:
        frequencies = ensemble_sums.compute_rank_frequencies()
        rank_coords = dict(lead_hours=leads, model=names, field=fields, rank=np.arange(frequencies.shape[-1]))
        rank_histograms = xr.Dataset(dict(frequency=(tuple(rank_coords), frequencies)), rank_coords)
        rank_histograms = rank_histograms.isel(model=ensemble_sums.member_counts > 1)

    return Results(
        scores=tabulate_scores(evaluation, sums, ensemble_sums, is_forecast),
        comparisons=tabulate_comparisons(evaluation, sums, is_forecast),
        spectra=xr.Dataset(dict(power=(tuple(coords), power)), coords),
        rank_histograms=rank_histograms,
        example=forecast_example(evaluation, maps) if maps else None,
        record=describe_evaluation(evaluation, with_diagnostics=maps is not None) | settings,
    )


def tabulate_scores(
    evaluation: Evaluation,
    sums: metrics.MetricAccumulator,
    ensemble_sums: metrics.EnsembleAccumulator | None,
    is_forecast: np.ndarray,
) -> pd.DataFrame:
    """Return the rows of scores.csv: one for each forecaster, field and lead where `is_forecast` [L, K, M]."""
    fields = evaluation.fields
    scores = sums.compute_scores()
    if evaluation.climatology.description["kind"] != SEASONAL_CLIMATOLOGY:
        scores["acc"][:] = np.nan  # the annual cycle would count as skill
    for name in "acc", "acc_time_mean":
        scores[name][..., [field in fields.wind_speeds for field in fields.names]] = np.nan  # they have no reference

    model_index, field_index, lead_index = np.nonzero(is_forecast.transpose(1, 2, 0))
    cells = (lead_index, model_index, field_index)
    columns = dict(
        model=np.array([forecaster.name for forecaster in evaluation.forecasters])[model_index],
        **label_cells(evaluation, field_index, lead_index),
        rmse=scores["rmse"][cells],
        acc=scores["acc"][cells],
        bias=scores["bias"][cells],
        nrmse=(scores["rmse"] / fields.compute_std())[cells],
        starts=(evaluation.samples.valid_indices >= 0).sum(1)[lead_index],
        acc_time_mean=scores["acc_time_mean"][cells],
        synthetic=evaluation.store.synthetic,
    )
    if ensemble_sums:
        columns |= {name: score[cells] for name, score in ensemble_sums.compute_scores(scores["rmse"]).items()}
    return pd.DataFrame(columns)


def tabulate_comparisons(
    evaluation: Evaluation, sums: metrics.MetricAccumulator, is_forecast: np.ndarray
) -> pd.DataFrame:
    """Return the rows of comparisons.csv: each pair's difference in RMSE, with its confidence interval."""
    names = np.array([forecaster.name for forecaster in evaluation.forecasters])
    rmse = sums.compute_scores()["rmse"]
    start_counts = sums.start_counts.cpu().numpy()
    half_widths = np.stack(  # [L, K, K, M]
        list(map(metrics.compute_interval_half_widths, sums.squared_errors.cpu().numpy(), start_counts, strict=True))
    )
    is_pair = np.triu(np.ones((len(names), len(names)), bool), 1)
    is_compared = is_forecast[:, :, None] & is_forecast[:, None] & is_pair[:, :, None]
    model_index, reference_index, field_index, lead_index = np.nonzero(is_compared.transpose(1, 2, 3, 0))
    with np.errstate(invalid="ignore"):  # a diverged forecast has an infinite RMSE
        difference = rmse[lead_index, model_index, field_index] - rmse[lead_index, reference_index, field_index]
    half_width = half_widths[lead_index, model_index, reference_index, field_index]
    columns = dict(
        model=names[model_index],
        reference=names[reference_index],
        **label_cells(evaluation, field_index, lead_index),
        rmse_difference=difference,
        low=difference - half_width,
        high=difference + half_width,
        blocks=np.count_nonzero(start_counts, 1)[lead_index],
        synthetic=evaluation.store.synthetic,
    )
    return pd.DataFrame(columns)


def label_cells(evaluation: Evaluation, field_index: np.ndarray, lead_index: np.ndarray) -> dict[str, np.ndarray]:
    """Return the columns field, units and lead_hours."""
    return dict(
        field=np.array(evaluation.fields.names)[field_index],
        units=np.array(evaluation.fields.units)[field_index],
        lead_hours=np.array(evaluation.samples.leads)[lead_index],
    )


def describe_evaluation(evaluation: Evaluation, with_diagnostics: bool) -> dict[str, Any]:
    """Return the contents of record.json."""
    store = evaluation.store
    samples = evaluation.samples
    runs = evaluation.runs
    times = evaluation.start_times
    evenly_spaced = samples.starts[np.unique(np.linspace(0, len(times) - 1, DIAGNOSTIC_START_COUNT).astype(int))]
    return dict(
        version=nanoweather.__version__,
        store=str(store.path.resolve()),
        store_fingerprint=store.fingerprint,
        source=store.manifest.source,
        synthetic=store.synthetic,
        models={forecaster.name: forecaster.origin for forecaster in evaluation.forecasters},
        runs={run.name: run.model.identity | dict(frames=run.frames) for run in runs},
        derived_fields=list(evaluation.fields.wind_speeds),
        split=samples.split,
        starts=dict(count=len(times), first=str(times[0]), last=str(times[-1]), every_hours=samples.every_hours),
        starts_in_training_period={
            run.name: int(get_training_mask(store, run.model.saved["training_periods"])[samples.starts].sum())
            for run in runs
        },
        samples_excluded_for_training_period=samples.excluded_count,
        climatology=evaluation.climatology.description,
        definitions=metrics.DEFINITIONS,
        diagnostics={run.name: run.compute_diagnostics(evenly_spaced) for run in runs if with_diagnostics},
        grid=dict(latitudes=store.latitudes.tolist(), longitudes=store.longitudes.tolist()),
    )


@torch.no_grad()
def forecast_example(evaluation: Evaluation, maps: MapRequest) -> xr.Dataset:
    """Return the truth and each model's forecast (an ensemble's mean) from one start. Absent forecasts are NaN."""
    store = evaluation.store
    models = [forecaster for forecaster in evaluation.forecasters if forecaster.name not in DEFAULT_BASELINES]
    models = models or evaluation.forecasters[:1]
    start_time = store.times[maps.start]
    valid_indices = store.find_time_indices(start_time + np.array(maps.leads) * data.HOUR)
    truth = extract_fields(evaluation.read_truth(valid_indices), evaluation.fields.names, maps.fields)
    states = torch.full((1 + len(models), *truth.shape), torch.nan)
    states[0] = truth
    for model_index, model in enumerate(models, 1):
        for lead_index, members in enumerate(model.forecast_fields(np.array([maps.start]), maps.leads, maps.fields)):
            if members is not None:
                states[model_index, lead_index] = members[0].mean(0)
    coords = dict(
        model=["truth", *(model.name for model in models)],
        lead_hours=maps.leads,
        field=maps.fields,
        latitude=store.latitudes,
        longitude=store.longitudes,
    )
    variables = dict(state=(tuple(coords), states.numpy()), land_sea_mask=(("latitude", "longitude"), store.static[0]))
    return xr.Dataset(variables, coords, dict(start=str(start_time)))
