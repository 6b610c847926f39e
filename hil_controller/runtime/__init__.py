"""Executes nodes, in real time or in virtual time."""
