"""Records one call of a function on a CPU, and replays it as native code, as a CUDA graph does on a GPU.

Nothing is compiled for a model, so there is nothing to wait for or to keep on disk. docs/replay.md explains how.
"""

from tricore_hf.kernels.replay.program import UnsupportedError
from tricore_hf.kernels.replay.running import Replay

__all__ = ["Replay", "UnsupportedError"]
