"""Scores by WeatherBench-X's definitions: area-weighted sums are pooled over all starts in float64, then divided.

Axes: L leads, K forecasters, B starts, N ensemble members, M fields, H rows, W columns, P = H * W grid points.
States are in physical units. Only sums are kept, so the sums of several ranks can be added.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from nanoweather import data

MAX_BLOCKS = 64  # of consecutive starts, which the bootstrap resamples
MIN_BLOCKS = 4
RESAMPLE_COUNT = 1000
DEFINITIONS = dict(
    weights="cell area; edge rows extend half a cell outwards",
    rmse="root of the weighted squared error, averaged over starts; for an ensemble, of its mean",
    bias="weighted mean of forecast minus truth",
    nrmse="rmse divided by the field's standard deviation in the store's training split",
    acc="correlation of anomalies from a seasonal climatology at the valid time, pooled over starts, not re-centered",
    acc_time_mean="the same with anomalies from each grid point's training mean (VeinCast, eq. 71)",
    crps="fair continuous ranked probability score; for a deterministic forecast, the mean absolute error",
    spread="root of the weighted unbiased variance of the members, averaged over starts",
    spread_skill="sqrt((members + 1) / members) * spread / rmse",
    interval="95%: Student's t times the block-bootstrap standard error of the difference in rmse",
    spectrum="variance in each zonal wavenumber at 30 to 60 degrees, or on all rows if the grid has none there",
)


def compute_point_weights(latitudes: np.ndarray, column_count: int, device: torch.device) -> Tensor:
    """Return the area weights [P], which sum to 1."""
    weights = torch.from_numpy(data.compute_area_weights(latitudes)).to(device).repeat_interleave(column_count)
    return weights / len(weights)


class ZonalSpectrum:
    """The variance in each zonal wavenumber from 1 to W // 2, averaged over the mid-latitude rows."""

    def __init__(self, latitudes: np.ndarray, longitudes: np.ndarray, device: torch.device) -> None:
        is_midlatitude = np.abs(np.abs(latitudes) - 45) <= 15
        rows = np.flatnonzero(is_midlatitude) if is_midlatitude.any() else np.arange(len(latitudes))
        weights = data.compute_area_weights(latitudes)[rows]
        self.rows = torch.tensor(rows, device=device)
        self.row_weights = torch.tensor(weights / weights.sum(), device=device)

        width = len(longitudes)
        taper = torch.ones(width)
        if not data.is_periodic(longitudes):
            taper = torch.hann_window(width + 2, periodic=False)[1:-1]
        self.taper = (taper / taper.square().mean().sqrt()).to(device)
        # A real FFT omits the negative wavenumbers. Every wavenumber but the Nyquist one has a negative counterpart.
        self.multiplicity = torch.where(2 * torch.arange(1, width // 2 + 1, device=device) == width, 1, 2)

    def sum_power(self, states: Tensor) -> Tensor:
        """Return the power [M, W // 2], summed over the states [B, M, H, W]."""
        rows = states.index_select(2, self.rows)
        rows = rows.sub_(rows.mean(-1, keepdim=True)).mul_(self.taper)
        coefficients = torch.fft.rfft(rows, norm="forward")[..., 1:]
        power = (coefficients.real.square() + coefficients.imag.square()).sum(0, dtype=torch.float64)
        return self.multiplicity * (self.row_weights @ power)


class MetricAccumulator:
    """The running sums behind RMSE, bias, ACC, confidence intervals and spectra."""

    def __init__(
        self, lead_count: int, forecaster_count: int, latitudes: np.ndarray, longitudes: np.ndarray, time_mean: Tensor
    ) -> None:
        """`time_mean` [M, H, W] is the reference of acc_time_mean. The sums are kept on its device."""
        device = time_mean.device
        field_count = len(time_mean)
        self.time_mean = time_mean
        self.root_weights = compute_point_weights(latitudes, len(longitudes), device).sqrt()
        self.spectrum = ZonalSpectrum(latitudes, longitudes, device)

        def create_sum(*shape: int) -> Tensor:
            return torch.zeros(lead_count, *shape, dtype=torch.float64, device=device)

        # With e = forecast - truth, and y = truth - reference for the two references (climatology, time mean):
        self.start_counts = create_sum(MAX_BLOCKS)
        self.squared_errors = create_sum(forecaster_count, MAX_BLOCKS, field_count)  # e e
        self.error_products = create_sum(forecaster_count, 3, field_count)  # e, then e y for each reference
        self.squared_anomalies = create_sum(2, field_count)  # y y
        self.power = create_sum(forecaster_count + 1, field_count, len(longitudes) // 2)  # the last is the truth's

    def get_sums(self) -> list[Tensor]:
        """Return the tensors that must be added across ranks."""
        return [self.start_counts, self.squared_errors, self.error_products, self.squared_anomalies, self.power]

    def compute_weighted_difference(self, truth: Tensor, other: Tensor) -> Tensor:
        """Return float64 `truth` minus `other` as [B, M, P], scaled so that a dot product is an area-weighted mean."""
        return (truth - other).flatten(-2).mul_(self.root_weights)

    def add(
        self, lead_index: int, blocks: Tensor, truth: Tensor, climatology: Tensor, forecasts: Sequence[Tensor | None]
    ) -> None:
        """Add one batch at one lead.

        `blocks` [B] holds each start's block index; `truth` and `climatology` are [B, M, H, W]. Each forecast is
        [B, N, M, H, W], or None if the forecaster lacks this lead. The errors are those of the ensemble mean. The
        spectrum is that of the first member, because averaging removes the small scales.
        """
        self.start_counts[lead_index] += blocks.bincount(minlength=MAX_BLOCKS)
        self.power[lead_index, -1] += self.spectrum.sum_power(truth)
        truth = truth.double()
        anomalies = [self.compute_weighted_difference(truth, reference) for reference in (climatology, self.time_mean)]
        self.squared_anomalies[lead_index] += torch.stack([compute_dot_products(y, y).sum(0) for y in anomalies])
        for index, members in enumerate(forecasts):
            if members is None:
                continue
            mean = members[:, 0] if members.shape[1] == 1 else sum_members(members) / members.shape[1]
            negated_error = self.compute_weighted_difference(truth, mean)
            squared_error = compute_dot_products(negated_error, negated_error)
            products = [negated_error @ self.root_weights, *(compute_dot_products(negated_error, y) for y in anomalies)]
            self.squared_errors[lead_index, index].index_add_(0, blocks, squared_error)
            self.error_products[lead_index, index] -= torch.stack(products).sum(1)
            self.power[lead_index, index] += self.spectrum.sum_power(members[:, 0])

    def compute_scores(self) -> dict[str, np.ndarray]:
        """Return each score as [L, K, M]. The ACC of a forecast that equals its reference is NaN."""
        count = self.start_counts.sum(1)[:, None, None]
        ee = self.squared_errors.sum(2)
        scores = dict(rmse=(ee / count).sqrt(), bias=self.error_products[:, :, 0] / count)
        for index, name in enumerate(("acc", "acc_time_mean")):
            # The forecast's anomaly is x = y + e. VeinCast, eq. 72.
            ey = self.error_products[:, :, 1 + index]
            yy = self.squared_anomalies[:, None, index]
            xy = yy + ey
            xx = yy + 2 * ey + ee
            scores[name] = torch.where(xx > 1e-10 * yy, xy / (xx * yy).sqrt(), torch.nan)  # below it, xx is rounding
        return {name: score.cpu().numpy() for name, score in scores.items()}

    def compute_spectra(self) -> np.ndarray:
        """Return the mean power [L, K + 1, M, W // 2]."""
        return (self.power / self.start_counts.sum(1)[:, None, None, None]).cpu().numpy()


def compute_dot_products(a: Tensor, b: Tensor) -> Tensor:
    """Return the dot products [B, M] of two tensors [B, M, P]."""
    return torch.einsum("bmp,bmp->bm", a, b)


def sum_members(members: Tensor) -> Tensor:
    """Return the float64 sum over N of [B, N, M, H, W]. Tensor.sum would first copy all members to float64."""
    total = torch.zeros_like(members[:, 0], dtype=torch.float64)
    for member in members.unbind(1):
        total += member
    return total


class EnsembleAccumulator:
    """The running sums behind the CRPS, the spread and the rank histograms."""

    def __init__(self, lead_count: int, member_counts: Sequence[int], field_count: int, weights: Tensor) -> None:
        """`member_counts` has each forecaster's N, and `weights` is the result of `compute_point_weights`."""
        self.member_counts = np.array(member_counts)
        self.weights = weights
        shape = (lead_count, len(member_counts), field_count)
        self.start_counts = weights.new_zeros(lead_count)
        self.crps = weights.new_zeros(shape)
        self.variances = weights.new_zeros(shape)
        self.rank_weights = weights.new_zeros(*shape, max(member_counts) + 1)

    def get_sums(self) -> list[Tensor]:
        """Return the tensors that must be added across ranks."""
        return [self.start_counts, self.crps, self.variances, self.rank_weights]

    def add(self, lead_index: int, truth: Tensor, forecasts: Sequence[Tensor | None]) -> None:
        """Add one batch at one lead, with the arguments of `MetricAccumulator.add`."""
        self.start_counts[lead_index] += len(truth)
        for index, members in enumerate(forecasts):
            if members is None:
                continue
            member_count = members.shape[1]
            for field_index in range(truth.shape[1]):  # one field at a time bounds the temporary memory
                cell = (lead_index, index, field_index)
                errors = members[:, :, field_index].double() - truth[:, None, field_index]
                errors = errors.flatten(-2).transpose(1, 2).contiguous()  # [B, P, N]
                self.crps[cell] += compute_fair_crps(errors).sum(0) @ self.weights
                if member_count > 1:
                    self.variances[cell] += errors.var(-1).sum(0) @ self.weights
                    self.rank_weights[cell][: member_count + 1] += count_ranks(errors, self.weights)

    def compute_scores(self, rmse: np.ndarray) -> dict[str, np.ndarray]:
        """Return each score as [L, K, M], given the RMSE of the ensemble means. One member has a spread of NaN."""
        count = self.start_counts[:, None, None]
        member_counts = self.member_counts[:, None]
        spread = np.where(member_counts > 1, (self.variances / count).sqrt().cpu().numpy(), np.nan)
        with np.errstate(divide="ignore", invalid="ignore"):
            # The mean of N calibrated members has an error variance of (N + 1) / N times the members' variance.
            spread_skill = np.sqrt((member_counts + 1) / member_counts) * spread / rmse
        return dict(
            members=np.broadcast_to(member_counts, rmse.shape),
            crps=(self.crps / count).cpu().numpy(),
            spread=spread,
            spread_skill=spread_skill,
        )

    def compute_rank_frequencies(self) -> np.ndarray:
        """Return the frequency [L, K, M, max(N) + 1] of each rank of the truth. It is NaN where it is undefined."""
        frequencies = self.rank_weights / self.rank_weights.sum(-1, keepdim=True)
        frequencies[~self.crps.isfinite()] = torch.nan
        exceeds_members = np.arange(frequencies.shape[-1]) > self.member_counts[:, None, None]
        return np.where(exceeds_members, np.nan, frequencies.cpu().numpy())


def compute_fair_crps(errors: Tensor) -> Tensor:
    """Return mean_i |e_i| - sum_ij |e_i - e_j| / (2 N (N - 1)) for the members' errors e [..., N].

    For sorted errors, sum_ij |e_i - e_j| = 2 sum_i (2 i - N - 1) e_i, which needs no N x N tensor.
    """
    member_count = errors.shape[-1]
    absolute_error = errors.abs().mean(-1)
    if member_count == 1:
        return absolute_error
    coefficients = torch.arange(1 - member_count, member_count, 2, dtype=errors.dtype, device=errors.device)
    return absolute_error - errors.sort().values @ coefficients / (member_count * (member_count - 1))


def count_ranks(errors: Tensor, weights: Tensor) -> Tensor:
    """Return the weighted histogram [N + 1] of the number of members below the truth, for errors [B, P, N].

    Where the truth equals some members, as zero precipitation does, its weight is divided among the tied ranks.
    """
    lowest_rank = (errors < 0).sum(-1)
    tied_rank_count = (errors == 0).sum(-1) + 1
    shares = (weights / tied_rank_count).flatten()
    differences = weights.new_zeros(errors.shape[-1] + 2)  # between consecutive bins
    differences.index_add_(0, lowest_rank.flatten(), shares)
    differences.index_add_(0, (lowest_rank + tied_rank_count).flatten(), -shares)
    return differences.cumsum(0)[:-1].clamp(min=0)


def assign_blocks(times: np.ndarray, lead_hours: int) -> np.ndarray:
    """Return a block index for each increasing start time. Blocks span two days and the lead, to be independent."""
    hours = (times - times[0]) // data.HOUR
    return hours // max(48, lead_hours, hours[-1] // MAX_BLOCKS + 1)


def compute_interval_half_widths(squared_errors: np.ndarray, start_counts: np.ndarray) -> np.ndarray:
    """Return the half-width [K, K, M] of the 95% confidence interval of each pair's difference in RMSE.

    `squared_errors` [K, blocks, M] and `start_counts` [blocks] are sums within blocks. All forecasters get the same
    resampled blocks. Percentile intervals would be too narrow for few blocks, so Student's t scales the standard
    error. The result is NaN below MIN_BLOCKS.
    """
    squared_errors = squared_errors[:, start_counts > 0]
    start_counts = start_counts[start_counts > 0]
    forecaster_count, n, field_count = squared_errors.shape
    if n < MIN_BLOCKS:
        return np.full((forecaster_count, forecaster_count, field_count), np.nan)
    draws = np.random.default_rng(0).multinomial(n, np.full(n, 1 / n), RESAMPLE_COUNT).astype(float)
    t_quantile = np.polyval([1.590, 2.556, 2.823, 2.372, 1.960], 1 / (n - 1))  # Abramowitz and Stegun, 26.7.5
    with np.errstate(invalid="ignore"):  # a diverged forecast has infinite errors
        rmse = np.sqrt(draws @ squared_errors / (draws @ start_counts)[:, None])  # [K, resamples, M]
        standard_errors = np.stack([(own - rmse).std(1) for own in rmse])
    return t_quantile * np.sqrt(n / (n - 1)) * standard_errors
