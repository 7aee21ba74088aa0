"""Where an update runs: one device, or many through an engine."""
