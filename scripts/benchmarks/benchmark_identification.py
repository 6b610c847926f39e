"""Measure the CPU time and memory of `identify_state_space`, and compare its accuracy with SIPPY's.

The comparison needs `pip install sippy_unipi`, and is skipped without it. SIPPY gets the true order and delay.
Accuracy is 1 - NRMSE of a free simulation against the noise-free response to an input that no fit has seen.
Run it on an idle machine with OPENBLAS_NUM_THREADS=1.
"""

import tracemalloc
from importlib.util import find_spec
from time import process_time

import numpy as np
from scipy.signal import cont2discrete, dlsim, lfilter
lazy import sippy_unipi

from hil_controller.control.problem import LearningProblem
from hil_controller.control.signal_layout import Control, State
from hil_controller.identification.state_space import identify_state_space
from hil_controller.learning.pipeline import learn_policy
from hil_controller.signals.time_series import Recording, TimeSeries

PROBLEM = LearningProblem(rate=1.0, states=(State(name="y"),), controls=(Control(name="u"),))
PLANTS = {  # numerator and denominator in s, with time in ticks, and the delay in ticks
    "two lags": ([1.0], np.polymul([40.0, 1.0], [8.0, 1.0]), 10),
    "resonance": ([1.0], np.polymul([30.0, 1.0], [25.0, 0.3, 1.0]), 2),
    "inverse response": ([-12.0, 1.0], np.polymul([400.0, 28.0, 1.0], [5.0, 1.0]), 0),
}
NOISE_FRACTION = 0.05  # of the output's RMS
COMPARISON_SAMPLE_COUNT = 3000
SEED_COUNT = 3


def generate_log(plant, sample_count, seed):
    """Return the input, the noise-free output and the measured output."""
    rng = np.random.default_rng(seed)
    inputs = rng.choice([-1.0, 1.0], sample_count // 10).repeat(10)
    numerator, denominator, _ = cont2discrete(plant[:2], 1.0)
    outputs = lfilter(np.append(np.zeros(plant[2]), numerator), denominator, inputs)
    return inputs, outputs, outputs + NOISE_FRACTION * outputs.std() * rng.standard_normal(sample_count)


def build_recording(inputs, outputs):
    times = np.arange(len(inputs), dtype=float)
    return Recording({"y": TimeSeries(times, outputs), "u": TimeSeries(times, inputs)})


def fit_prediction_error(plant, inputs, outputs):
    """Return a function that simulates the fitted model. `plant` is not used: the structure is searched."""
    recording = build_recording(inputs, outputs)
    system = identify_state_space(PROBLEM, [recording]).model.discretize(1.0).absorb_delays()
    return lambda signal: dlsim((system.A, system.B, system.C, np.zeros((1, 1)), 1.0), signal)[1][:, 0]


def fit_parsim(plant, inputs, outputs):
    def delay(signal):
        return np.append(np.zeros(plant[2]), signal)[: len(signal)]

    model = sippy_unipi.system_identification(
        outputs, delay(inputs), "PARSIM-K", SS_fixed_order=len(plant[1]) - 1
    )
    return lambda signal: dlsim((model.A, model.B, model.C, model.D, 1.0), delay(signal))[1][:, 0]


def fit_output_error(plant, inputs, outputs):
    order = len(plant[1]) - 1
    system = sippy_unipi.system_identification(outputs, inputs, "OE", OE_orders=[order, order, plant[2]]).G
    numerator, denominator = system.num[0][0], system.den[0][0]
    return lambda signal: lfilter(
        np.pad(numerator, (len(denominator) - len(numerator), 0)), denominator, signal
    )


def report_scaling():
    for sample_count in (10_000, 100_000):
        inputs, _, outputs = generate_log(PLANTS["two lags"], sample_count, 0)
        start_s = process_time()
        fit_prediction_error(None, inputs, outputs)
        duration_s = process_time() - start_s
        tracemalloc.start()
        fit_prediction_error(None, inputs, outputs)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        print(f"{sample_count} samples: {duration_s:.2f} s of CPU, peak {peak_bytes / 1e6:.0f} MB")


def report_update_time():
    """Time identification, design and verification together, on 10,000 samples."""
    for plant_name, plant in PLANTS.items():
        inputs, _, outputs = generate_log(plant, 10_000, 0)
        start_s = process_time()
        result = learn_policy(PROBLEM, [build_recording(inputs, outputs)])
        print(
            f"{plant_name}, whole update: {process_time() - start_s:.2f} s of CPU, {result.reason or 'accepted'}"
        )


def report_accuracy():
    methods = {"hil": fit_prediction_error}
    if find_spec("sippy_unipi"):
        methods |= {"PARSIM-K": fit_parsim, "OE": fit_output_error}
    for plant_name, plant in PLANTS.items():
        test_inputs, expected, _ = generate_log(plant, COMPARISON_SAMPLE_COUNT, SEED_COUNT)
        for method_name, fit_model in methods.items():
            errors, start_s = [], process_time()
            for seed in range(SEED_COUNT):
                inputs, _, outputs = generate_log(plant, COMPARISON_SAMPLE_COUNT, seed)
                errors.append(np.linalg.norm(fit_model(plant, inputs, outputs)(test_inputs) - expected))
            fit = 1 - np.mean(errors) / np.linalg.norm(expected - expected.mean())
            print(
                f"{plant_name}, {method_name}: fit {fit:.2%}, {(process_time() - start_s) / SEED_COUNT:.2f} s of CPU"
            )


if __name__ == "__main__":
    report_scaling()
    report_update_time()
    report_accuracy()
