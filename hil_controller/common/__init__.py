"""Utilities that depend on no other package of hil_controller."""
