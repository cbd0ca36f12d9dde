"""Predicts what a method costs on a link, and chooses among methods."""
