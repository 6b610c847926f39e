"""Policies, and the control step that runs them."""
