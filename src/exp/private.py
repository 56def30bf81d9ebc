"""Every private name of another library that we rely on, with the reason. Check these when a pin moves."""

from contextlib import AbstractContextManager
from typing import Any

from exp.patching import replaced


def use_one_gpu(arguments: Any) -> None:
    """A lone process would spread itself over every GPU in sight, and `n_gpu` has no setter."""
    arguments._n_gpu = min(arguments.n_gpu, 1)


def vocabulary_chunks(size: int) -> AbstractContextManager[None]:
    """TRL's fused head has no argument for how many logits it computes at once."""
    from trl.trainer import utils

    return replaced(utils, "_CHUNKED_LOGPROB_CHUNK_SIZE", size)


def attention_kernel(config: Any) -> str:
    """A config has no public name for the kernel that its model was given."""
    return str(config.get_text_config()._attn_implementation)


class SupervisedHooks:
    """Goes before one of TRL's supervised trainers among a class's bases."""

    @property
    def unlogged(self) -> dict[str, list[float]]:
        """TRL's metrics since the last log, which it doesn't save, and a resumed run needs."""
        return self._metrics["train"]  # type: ignore[attr-defined]

    def _prepare_dataset(self, dataset: Any, tokenizer: Any, args: Any, *rest: Any) -> Any:
        """Our records are tokenized already, and only the SFT trainer has a setting that says so."""
        if not getattr(args, "packing", False):
            return dataset
        return super()._prepare_dataset(self.packable(dataset), tokenizer, args, *rest)  # type: ignore[misc, attr-defined]
