"""The Temperature Control Lab, or the model of it in the tclab package."""

import tclab


class Lab:
    def __init__(self, lab):
        self.lab = lab

    def read(self):
        return {"T1": self.lab.T1, "T2": self.lab.T2}

    def write(self, outputs):
        for heater, percent in outputs.items():
            getattr(self.lab, heater)(percent)

    def close(self):
        self.lab.close()


def connect():
    return Lab(tclab.TCLab())


def connect_model():
    return Lab(tclab.TCLabModel())
