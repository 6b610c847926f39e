"""Clock error models, clock synchronization and NTP."""
