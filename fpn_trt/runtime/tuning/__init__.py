"""Choices that are measured on the user's GPU: the configs of the convolutions, and the backend for each shape."""
