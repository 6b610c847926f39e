"""Plants and devices: the Plant, Controller and Rig protocols, simulated plants, and serial boards."""
