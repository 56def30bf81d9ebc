"""Every private name of another library that we rely on, with the reason. Check these when a pin moves."""

import atexit
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from exp.patching import replaced


def use_one_gpu(arguments: Any) -> None:
    """A lone process would spread itself over every GPU in sight, and `n_gpu` has no setter."""
    arguments._n_gpu = min(arguments.n_gpu, 1)


def fused_head_kernel(function: Any) -> AbstractContextManager[None]:
    """TRL's fused head has no argument for the function that scores the tokens, or for the size of its chunks."""
    from trl.trainer import utils

    return replaced(utils, "_ChunkedLogProbFunction", function)


def packed_linear(weight: Any, bias: Any) -> Callable[[Any], Any]:
    """oneDNN's product on a copy of the weight in its own blocks. The public way converts every input and output."""
    import torch

    product, packed = torch.ops.mkldnn._linear_pointwise.default, torch.ops.mkldnn._reorder_linear_weight(weight, 16)
    return lambda x: product(x, packed, bias, "none", [], "")


def own_attention_kernel(config: Any) -> Any:
    """A config has no public name for the kernel that its model was given."""
    return config._attn_implementation


def attention_kernel(config: Any) -> str:
    """That of the text model, where there are several."""
    return str(own_attention_kernel(config.get_text_config()))


def set_attention_kernel(config: Any, kernel: str | None) -> None:
    """`set_attn_implementation` needs a model, walks all of it, and may choose another kernel."""
    config._attn_implementation = kernel


def onednn_linear(rows: Any, weight: Any) -> Any:
    """`rows @ weight.T`. torch's public way to oneDNN in float32 needs tensors in a layout of its own."""
    import torch

    return torch.ops.mkldnn._linear_pointwise(rows, weight, None, "none", [], "")


def flash_kernels(model: Any) -> list[str] | None:
    """The only ones that suit it, if it says. Given another, transformers takes one of these in its place."""
    return getattr(model, "_compatible_flash_implementations", None)


def without_deepspeed_config() -> AbstractContextManager[None]:
    """transformers can be told to forget its DeepSpeed config, but doesn't hand it out to be put back."""
    from transformers.integrations import deepspeed

    return replaced(deepspeed, "_hf_deepspeed_config_weak_ref", None)


def sbatch_script(python: str, logs: Path, parameters: dict[str, Any]) -> str:
    """submitit writes a script only when it submits one. This one, with its command, is never run."""
    from submitit.slurm.slurm import _make_sbatch_string

    return _make_sbatch_string(f"{python} -u -m submitit.core._submit {logs}", logs, **parameters)


def run_exit_handlers() -> None:
    """Otherwise Python runs them only on the way to its teardown."""
    atexit._run_exitfuncs()


class SupervisedHooks:
    """Goes before one of TRL's supervised trainers among a class's bases."""

    @property
    def unlogged(self) -> dict[str, list[float]]:
        """TRL's metrics since the last log, which it doesn't save, and a resumed run needs."""
        return self._metrics["train"]  # type: ignore[attr-defined]
