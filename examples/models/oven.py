"""An oven whose heating element is an unmeasured lag. `pythonfmu build -f oven.py` writes Oven.fmu."""

from pythonfmu import Fmi2Causality, Fmi2Initial, Fmi2Slave, Fmi2Variability, Real


class Oven(Fmi2Slave):
    def __init__(self, **options):
        super().__init__(**options)
        self.power = 0.0  # W
        self.ambient = self.element = self.temperature = 20.0  # C
        self.element_lag = 6.0  # s
        self.register_variable(Real("power", causality=Fmi2Causality.input))
        self.register_variable(Real("temperature", causality=Fmi2Causality.output, initial=Fmi2Initial.exact))
        for name in "ambient", "element_lag":
            self.register_variable(
                Real(name, causality=Fmi2Causality.parameter, variability=Fmi2Variability.tunable)
            )

    def do_step(self, current_time, step_size):
        self.temperature += step_size * (self.element - self.temperature) / 30.0
        self.element += step_size * (self.ambient + 0.4 * self.power - self.element) / self.element_lag
        return True
