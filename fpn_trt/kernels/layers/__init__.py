"""The kernels of layers other than convolutions, on channels-last maps."""
