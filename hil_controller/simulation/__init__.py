"""Simulation of a rig: a plant, its sensors and actuators, and a controller on the host."""
