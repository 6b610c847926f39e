"""Composition of one run: loads a bench, checks it, runs its nodes and writes the results."""
