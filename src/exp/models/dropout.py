"""On-policy training compares the model with itself, so its forward pass must not be random."""

from torch import nn


def disable_dropout(model: nn.Module) -> bool:
    """Turn off every kind of dropout, and return whether any was on."""
    was_on = False
    for module in model.modules():
        # Attention layers keep their rate as a plain number, which a search for nn.Dropout misses.
        rates = [name for name, value in vars(module).items() if _is_rate(name, value)]
        for name in ["p"] if isinstance(module, nn.Dropout) else rates:
            was_on = was_on or getattr(module, name) > 0
            setattr(module, name, 0.0)
    return was_on


def _is_rate(name: str, value: object) -> bool:
    return isinstance(value, float) and any(word in name for word in ("dropout", "pdrop", "layerdrop", "jitter_noise"))
