"""Accuracy, agreement, speed and plots."""
