"""Excitation of a rig for identification, with signals from the bench file or designed from a pulse test.

This package runs in the plant's process, so it does not import scipy. docs/theory/excitation.md describes the method.
"""
