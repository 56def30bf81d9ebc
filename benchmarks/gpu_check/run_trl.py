"""Stock TRL's side of a timing, without cuDNN's attention.

torch prefers that on an H100, and it plans anew for each length. `generate` makes a new length with every token, so a
short timing would measure the planning, which a long run pays only once.
"""

import torch

from benchmarks import run_trl
from benchmarks.measure import Trial


def run(trial: Trial) -> list[dict[str, float]]:
    torch.backends.cuda.enable_cudnn_sdp(False)
    return run_trl.run(trial)
