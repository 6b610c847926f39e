"""The firmware core, compiled for the host and called through ctypes."""
