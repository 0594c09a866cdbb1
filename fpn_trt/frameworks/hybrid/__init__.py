"""Detectors with custom modules, for any framework: the model's own code runs, and its builtin stages are compiled."""
