"""The adapter for MMDetection 3, which is optional."""
