"""Evaluation of a recorded run. Only this package and the reports read the ground truth of a simulation."""
