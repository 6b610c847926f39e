"""Timestamped samples: their storage, their resampling, and the waveforms that drive a rig."""
