"""The ways in. Each adapts a caller to the engine."""
