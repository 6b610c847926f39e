from math import inf

import numpy as np
import pytest
from msgspec.structs import replace

from hil_controller.control.law import build_fallback_law
from hil_controller.control.reference import ReferenceGenerator, ReferenceProfile
from hil_controller.control.signal_layout import Control, State, build_limits

PERIOD_S = 0.01


@pytest.mark.parametrize("state", [0.8, -3.0])
def test_profile_matches_generator(state):
    limits = build_limits(1 / PERIOD_S, [State(name="x")], [Control(name="u")])
    law = replace(build_fallback_law(limits, ((0.0,),), (1.0,)), slew=(2.0,), low=(0, -0.5), high=(0, 0.5))
    targets = {40: 3.0, 70: -1.0}  # by tick; the second interrupts the ramp to the first
    generator, expected = ReferenceGenerator(law, PERIOD_S), []
    generator.initialize_reference([state])
    for tick in range(300):
        expected.append(generator.reference[0])
        if tick in targets:
            generator.set_target([targets[tick]])
        generator.advance()
    commands = [(tick * PERIOD_S, target) for tick, target in targets.items()]
    profile = ReferenceProfile(1.0, 2.0, (-0.5, 0.5), commands, start_s=0.0)
    chunks = [
        profile.evaluate(times, np.full(100, state)) for times in np.split(PERIOD_S * np.arange(300), 3)
    ]
    assert np.concatenate(chunks) == pytest.approx(expected)
    assert not generator.is_ramping


def test_profile_is_the_setpoint_if_the_law_never_started():
    profile = ReferenceProfile(1.0, 2.0, (-0.5, 0.5), [(0.5, 3.0)], start_s=inf)
    assert profile.evaluate(np.arange(3.0), np.zeros(3)).tolist() == [1.0] * 3
