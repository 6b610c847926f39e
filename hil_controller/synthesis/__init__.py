"""Controller synthesis: from an identified model, or from sampled trajectories, to a candidate policy."""
