"""Scenarios that every rank runs together, in threads or under a real launcher."""
