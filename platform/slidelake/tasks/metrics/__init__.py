"""Metrics, their intervals, and the calibration of predictions."""
