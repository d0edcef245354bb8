"""GPU memory, streams and graphs, through `cuda.bindings` or pycuda."""
