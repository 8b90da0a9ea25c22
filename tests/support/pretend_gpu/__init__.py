"""A `cuda:0` with no card behind it, for `pytest -p tests.support.pretend_gpu.plugin`.

Its tensors lie in the host's memory and hold real values. It counts launches and waits, refuses
mixed devices as CUDA does, and captures and replays graphs. Our launches go through Triton's real
binding of arguments, so that the kernels that a card would compile are counted, but their values
come from the CPU's. It knows nothing of the compiled code, races, `torch.compile` or speed.

It changes torch for good, and so needs a process of its own.
"""
