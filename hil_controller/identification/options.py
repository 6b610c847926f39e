"""The tuned thresholds of identification, one dataclass for each stage.

Each comment gives the unit in brackets, then the reason. A *step* is one interval of the resampling grid, which
`segments.select_grid_step` scales to the plant, so no threshold is in seconds. A *nat* is one unit of negative log
likelihood. Constants that only set a discretization or guard against rounding are beside their algorithm.
"""

from dataclasses import dataclass

WINDOW_HALF_WIDTH = 8  # [steps] Half the support of a test function. It defines the length of a step.
WINDOW_STRIDE = 4  # [steps] Between the starts of consecutive windows.


@dataclass(frozen=True, kw_only=True)
class PreprocessingOptions:
    """Outlier removal, stiction detection and spline smoothing."""

    # [samples] Length of the median filter; it rejects bursts of up to three outliers.
    median_filter_length: int = 7
    # [90th percentiles of the filtered signal's increments] Part of the outlier threshold that allows for motion.
    outlier_increment_factor: float = 3.0
    # [upper quartiles of the deviation from the median] Part of the outlier threshold that allows for noise.
    outlier_noise_factor: float = 8.0
    # [ratio of lengths] At a smooth extremum, a plateau is at most 4.8 times as long as the adjacent one.
    stiction_length_ratio: float = 5.0
    # [RMS quantization error / standard deviation] From here, a whole oscillation can fit in one plateau.
    coarse_quantization_ratio: float = 0.01
    # [samples] Shorter plateaus arise from quantization alone.
    min_stiction_samples: int = 8
    # [factor per unit of chatter fraction] Raises that minimum, since any plateau looks abrupt beside chatter.
    chatter_penalty: float = 100.0
    # [steps] A shorter stop does not show in a window's average.
    min_stiction_duration: float = 0.5 * WINDOW_HALF_WIDTH
    # [fraction of the RMS speed] A plant that friction holds may still creep or vibrate at this speed.
    creep_speed_fraction: float = 0.03
    # [fraction of the time] Creep counts as stiction only if it is too frequent to be zero crossings.
    min_creep_time_fraction: float = 0.25
    # [weight per unit of sample density] Passes the band of a test function, and interpolates short gaps.
    spline_smoothing: float = 0.1
    # [steps] Over a longer gap the spline is not accurate.
    max_interpolated_gap: float = 0.5 * WINDOW_HALF_WIDTH
    # [exponent] A sample on a plateau of length n has weight n^-exponent: only level crossings are exact.
    plateau_weight_exponent: float = 2.5


@dataclass(frozen=True, kw_only=True)
class SegmentOptions:
    """The grid step, and the division of recordings into segments."""

    # [signal time scales] A test function of this half-width passes the fastest motion and averages the noise.
    window_time_scales: float = 1.3
    # [ratio of frequencies] An input that is faster than the fastest state by more has no visible effect on it.
    max_input_bandwidth_ratio: float = 4.0
    # [samples] Fewer samples in half a window do not resolve the test function.
    min_samples_per_half_width: float = 3.0
    # [signal time scales] Shorter data hold fewer than two periods of the motion.
    min_duration_time_scales: float = 12.0
    # [half-widths] Under stick-slip motion, several windows must fit into the median slip.
    min_slip_half_widths: float = 8.0
    # [windows] Windows are narrowed in short data, so that cross-validation has this many rows.
    target_window_count: int = 300
    # [steps] Over this length (1,400 windows), one offset and one drift describe a clock.
    max_segment_length: int = 1400 * WINDOW_STRIDE
    # [steps] A shorter segment holds too few windows to estimate its own offsets.
    min_segment_length: int = 8 * WINDOW_HALF_WIDTH
    # [segments per recording] More would add time and little accuracy.
    max_segment_count: int = 9
    # [fraction of a control's largest standard deviation] A segment with less in every control is uninformative.
    min_excitation_fraction: float = 0.1
    # [steps] Data kept on each side of a segment, so that an offset does not move it out of its samples.
    segment_margin: int = 10 * WINDOW_HALF_WIDTH
    # [fraction of a window] The equations do not hold during stiction.
    max_stiction_fraction: float = 0.05


@dataclass(frozen=True, kw_only=True)
class TermOptions:
    """The candidate library, and cross-validated forward selection."""

    # [degree] Of a power of one state; it approximates a sine over half a period.
    max_power: int = 5
    # [standard deviations of the state] Scales of tanh terms, from early to late saturation.
    saturation_scales: tuple[float, float, float] = (0.7, 1.4, 2.8)
    # [terms] Products of one degree are omitted if there are more, to bound the time for many states.
    max_terms_per_degree: int = 250
    # [quantiles] Terms are centered on the setpoint, clipped to this range so that they stay well conditioned.
    center_quantiles: tuple[float, float] = (0.05, 0.95)
    # [folds] Each fold trains on 80% of the rows.
    fold_count: int = 5
    # [blocks] Contiguous in time, since adjacent windows are correlated; assigned to the folds cyclically.
    block_count: int = 15
    # [terms per equation] Bounds the time of the forward selection.
    max_nonlinear_terms: int = 24
    # [rows] Fewer rows for each term overfit.
    min_rows_per_term: int = 8
    # [standard errors] The one-standard-error rule: the smallest model this close to the least held-out error.
    selection_standard_errors: float = 1.0
    # [terms] The search continues past a few useless terms, since terms can help only in combination.
    max_steps_without_improvement: int = 5


@dataclass(frozen=True, kw_only=True)
class LikelihoodOptions:
    """The noise model, the information criterion and its minimization."""

    # [lags] Order of the autoregressive noise model; a window overlaps its three predecessors.
    noise_model_order: int = 3
    # [fraction of the variance] White noise assumed, so that the filter does not amplify an empty band.
    white_noise_fraction: float = 1e-3
    # [windows] Length of the local variance estimate; short enough to isolate an impact.
    local_variance_length: int = 5
    # [median local variances] A window with a larger local variance gets an inverse-variance weight.
    downweight_variance_ratio: float = 0.5
    # [factor] Limit of the error inflation for reweighting, whose formula has a pole.
    max_reweighting_inflation: float = 4.0
    # [fraction of the RMS derivative] Residual floor: splines and stencils are no more accurate.
    min_relative_residual: float = 1e-4
    # [2 nats] A term must reduce twice the cost by this: a t-statistic of 3.5, as there are many candidates.
    term_penalty: float = 12.0
    # [rows] Required beyond two for each linear term, to estimate the noise model.
    min_extra_rows: int = 20
    # [iterations] Gauss-Newton converges in fewer, except along flat directions, which are profiled instead.
    max_gauss_newton_iterations: int = 12
    # [nats] A smaller decrease is statistically insignificant.
    cost_tolerance: float = 0.1
    # [steps] Largest change of an offset in one iteration; the equations are nearly linear in it up to here.
    max_offset_step: float = 0.75 * WINDOW_HALF_WIDTH
    # [iterations] Of block coordinate descent from a linear model; the terms rarely change later.
    descent_iterations: int = 4
    # [iterations] The same, after a small change of the offsets or to compare initial estimates.
    refinement_iterations: int = 2
    # [steps] Block coordinate descent ends when the terms repeat and the offsets change by less.
    offset_tolerance: float = 0.01
    # [blocks] Enough for a variance estimate, and each much longer than the correlation of the residuals.
    jackknife_block_count: int = 20


@dataclass(frozen=True, kw_only=True)
class SearchOptions:
    """The global search for initial offsets. Its cost is a sum of logs of unexplained variance fractions."""

    # [steps] Prior standard deviation of the offset of an unsynchronized clock: one window.
    prior_offset_std: float = 2.0 * WINDOW_HALF_WIDTH
    # [s/s] Prior standard deviation of its drift, wide enough for a ceramic resonator.
    prior_drift_std: float = 2e-3
    # [windows] Weight of the prior: windows overlap fourfold, so four count as one observation.
    prior_weight: float = 4.0
    # [steps] Range of a scan to each side: three windows.
    scan_range: float = 6.0 * WINDOW_HALF_WIDTH
    # [steps] Less than the width of a minimum's basin, which is about one half-width.
    scan_step: float = 0.4 * WINDOW_HALF_WIDTH
    # [initial points] Descended together in each iteration; the time is proportional to it.
    start_count: int = 24
    # [rows of the table] About 16 states. Beyond it, random points hardly ever lie near a minimum, and their number
    # falls with the square of the rows, which keeps the time constant.
    max_multistart_signals: int = 45
    # [fraction of each derivative's variance] With less unexplained, no channel of a large plant is misaligned by a
    # window, and the scans are skipped.
    max_converged_fraction: float = 0.003
    # [iterations] Of scanning and descending; each can correct at least one group of channels.
    max_scan_iterations: int = 8
    # [cost] A smaller improvement means that the scan found the same minimum again.
    min_scan_improvement: float = 0.1
    # [inputs] The first ones are also scanned in pairs, whose number is quadratic.
    max_paired_inputs: int = 8
    # [cost] Two minima are distinct if the cost at their midpoint is higher by this.
    min_barrier_height: float = 0.05
    # [minima] Passed on to the full model, which needs one fit for each.
    max_minimum_count: int = 3
    # [cost] The surrogate is crude, so it may rank the true minimum this far behind the best.
    max_cost_excess: float = 1.0
    # [windows per row of the table] The surrogate uses a subset of the windows, for speed.
    windows_per_signal: int = 10
    # [windows] Lower limit of that subset, which keeps the cost smooth for small plants.
    min_window_count: int = 200
    # [windows per row of the table] With fewer, any offsets fit, so no search is made.
    min_windows_per_signal: int = 3
    # [iterations] Of one descent; its result only initializes the full model.
    max_descent_iterations: int = 9
    # [steps] A descent ends at a shorter step, for the same reason.
    step_tolerance: float = 0.02
    # [multiples of the variance that a regressor explains by chance] An offset must not gain by losing windows.
    overfit_penalty: float = 5.0
    # [upper quartiles of the squared residual] A window beyond this, as after an impact, is downweighted.
    outlier_threshold: float = 3.0
    # [fraction of the anchor segment's cost] A segment with a poorer fit is not used to predict the next offsets.
    min_tracking_cost_fraction: float = 0.5
    # [steps] Allowed error in the causality test on latencies, since the surrogate confuses lag with delay.
    causality_tolerance: float = 0.5 * WINDOW_HALF_WIDTH


@dataclass(frozen=True, kw_only=True)
class UncertaintyOptions:
    """The covariance of the offsets, and the profile likelihood."""

    # [nats] Offsets within this of the best criterion fit as well; far above chi-square, for model error.
    likelihood_ratio_threshold: float = 20.0
    # [steps] Floor of the standard error: interpolation limits the accuracy, whatever the statistics.
    min_standard_error: float = 0.004
    # [steps] Along a direction with a larger standard error, the local curvature may be only noise.
    weak_standard_error: float = 0.02
    # [steps] Largest standard error of an offset that is reported as determined: 1% of a window.
    determined_standard_error: float = 0.15
    # [directions] The least identifiable ones are profiled and bounded; each costs several fits.
    max_weak_directions: int = 8
    # [standard errors] Half-width of the confidence interval, for about 95%.
    confidence_standard_errors: float = 2.0
    # [likelihood ratio thresholds] A profile continues to this height, to cross barriers between minima.
    profile_height_ratio: float = 12.0
    # [iterations] Of profiling and refitting; the terms and the midpoint depend on each other.
    max_profile_iterations: int = 4
    # [steps] A change under this first increment of a profile, or half a standard error, ends the iteration.
    profile_tolerance: float = 0.25


@dataclass(frozen=True, kw_only=True)
class PosteriorOptions:
    """The choice among minima, the clock prior and the input sparsity prior."""

    # [nats per window] Model error alone can separate the criteria of two minima by this.
    model_error_per_window: float = 0.2
    # [nats per window] Other terms cannot make up for a larger excess, so no refit is tried.
    max_cost_excess_per_window: float = 1.5
    # [steps] A minimum this close to the declared offsets is no coincidence, and is selected.
    declared_offset_tolerance: float = 0.15
    # [steps] If the estimate moves further from its initial minimum, the competing minima were as wrong.
    max_refinement_distance: float = 0.25 * WINDOW_HALF_WIDTH
    # [nats] Prior log odds against each class of clock error (20 to 1), so that good clocks are not corrected.
    clock_error_log_odds: float = 3.0
    # [fraction of an input's largest relative coefficient] A small offset produces coefficients below this.
    negligible_input_fraction: float = 0.03
    # [factor] Sensor noise biases so small a coefficient by about one more standard error.
    sparse_error_inflation: float = 2.0
    # [iterations] Of the search for the offsets at which such coefficients vanish; each about halves the error.
    max_zero_search_iterations: int = 4
    # [steps] Longest step of that search; the coefficients are nearly linear in the offsets over it.
    zero_search_step: float = 1.0
    # [nats] Log odds (400 to 1) beyond which a minimum is not a competitor.
    max_competitor_log_odds: float = 6.0
    # [nats of criterion per nat of odds] The criteria of distant minima differ by about 15 by chance.
    criterion_per_log_odds: float = 8.0
    # [steps] A minimum that is further away is another mode, not the same flat minimum.
    min_mode_distance: float = 0.35 * WINDOW_HALF_WIDTH
    # [fraction of the delay between a mode and its mirror image] Estimation error moves other channels by less.
    mirror_tolerance: float = 0.2


@dataclass(frozen=True, kw_only=True)
class NonlinearityOptions:
    """Static input nonlinearities."""

    # [fits] The first fit and up to four repetitions, each of which costs a whole identification.
    max_iterations: int = 5
    # [quantiles of the command] Breakpoints lie in this range, outside which there are too few samples.
    command_quantiles: tuple[float, float] = (0.01, 0.99)
    # [equal bins] Each must hold a command: steps between fewer levels do not determine the local gain.
    min_level_count: int = 16
    # [fraction of the control's RMS] A smaller deviation from linearity hardly changes the gain.
    min_nonlinear_fraction: float = 0.02
    # [fraction of the residual variance] A nonlinearity that explains less may be fitting other model error.
    min_explained_fraction: float = 0.5
    # [factor on the last two] Less evidence is needed to refine a nonlinearity that is known to exist.
    refinement_factor: float = 0.2
    # [fraction of the mean gain] Floor of the local gain, which keeps the function invertible.
    min_gain_fraction: float = 0.01
    # [fraction of the total increase] An actuator's characteristic is monotonic, up to estimation error.
    max_decrease_fraction: float = 0.1
    # [fraction of the range outside dead zones] A relay has no local gain to design for.
    min_active_fraction: float = 0.25


@dataclass(frozen=True, kw_only=True)
class DiagnosticOptions:
    """Checks of the data and of the fit."""

    # [samples per channel, in all recordings] Fewer indicate a wrong file, not a short experiment.
    min_sample_count: int = 100
    # [samples per channel] A recording with fewer cannot be filtered, and is ignored.
    min_recording_sample_count: int = 10
    # [fraction of the variance] A measurement with more white noise carries no usable signal.
    max_white_noise_fraction: float = 0.8
    # [fraction of a recording] Stiction does not hold an excited plant for longer.
    max_constant_fraction: float = 0.2
    # [fraction of a recording] The same for a value that never changes again, as after a sensor failure.
    max_final_constant_fraction: float = 0.05
    # [fraction of a control's standard deviation] With less excitation, a constant measurement is no fault.
    min_control_activity: float = 0.5
    # [NRMSE] Between a measured rate and its position's derivative; above this they are nearly unrelated.
    max_rate_pair_nrmse: float = 0.8
    # [NRMSE] Above this, the model explains less than half of a derivative's variance.
    max_nrmse: float = 0.7
    # [ratio of medians] A larger autocorrelated residual biases the fit by more than the jackknife shows.
    max_median_residual_ratio: float = 0.2
    # [fraction of the windows] The largest residuals, such as impacts, are excluded from the NRMSE.
    trimmed_fraction: float = 0.01
    # [windows] Standard deviation of the smoothing that separates a slow state's derivative from noise.
    slow_state_smoothing: float = 2.0
    # [fraction of an input's RMS] Less that is independent of the other variables does not identify its gain.
    min_independent_fraction: float = 0.02
    # [fraction of a sensor's noise RMS] At most this remains after averaging over a window.
    window_noise_fraction: float = 0.5
    # [residual RMS] If the independent part of an input has a larger effect, its gain is identified anyway.
    min_independent_effect: float = 2.0
    # [standardized coefficient] From here, a message names an input as collinear with another.
    min_collinear_coefficient: float = 0.1
    # [windows per variable] With fewer, any input is explained by overfitting, so the test is skipped.
    min_windows_per_variable: int = 6


@dataclass(frozen=True, kw_only=True)
class IdentificationOptions:
    """All the settings of `identify`. If `estimate_offsets` is false, the timestamps are taken as exact."""

    estimate_offsets: bool = True
    preprocessing: PreprocessingOptions = PreprocessingOptions()
    segments: SegmentOptions = SegmentOptions()
    terms: TermOptions = TermOptions()
    likelihood: LikelihoodOptions = LikelihoodOptions()
    search: SearchOptions = SearchOptions()
    uncertainty: UncertaintyOptions = UncertaintyOptions()
    posterior: PosteriorOptions = PosteriorOptions()
    nonlinearity: NonlinearityOptions = NonlinearityOptions()
    diagnostics: DiagnosticOptions = DiagnosticOptions()


DEFAULT_OPTIONS = IdentificationOptions()
