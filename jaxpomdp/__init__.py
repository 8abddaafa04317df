"""Reinforcement learning of memoryless stochastic policies where the state is hidden."""

import lazy_loader

__version__ = "0.6.0"

# The public names are in __init__.pyi. They load on first use, so that `jaxpomdp --help` does not wait for JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
