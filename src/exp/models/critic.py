"""The critic, which says how much reward is still to come, and the module that joins it to the policy."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

_TRUNK_INPUTS = ("position_ids", "attention_mask", "layout")


class Critic(nn.Module):
    """A value head on the policy's hidden states, or on those of a trunk of its own."""

    def __init__(self, width: int, trunk: PreTrainedModel | None = None) -> None:
        super().__init__()
        self.trunk = trunk
        self.head = nn.Linear(width, 1)
        # A random head would give the first steps advantages that are all noise.
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    def forward(self, policy_states: Tensor, input_ids: Tensor, **inputs: Any) -> Tensor:
        states = policy_states
        if self.trunk is not None:
            # Models with one tokenizer pad their embeddings to different sizes, and a policy can draw from the padding.
            known_ids = input_ids.clamp(max=self.trunk.config.get_text_config().vocab_size - 1)
            wanted = {name: inputs[name] for name in _TRUNK_INPUTS if name in inputs}
            states = self.trunk(input_ids=known_ids, use_cache=False, **wanted).last_hidden_state
        with torch.autocast(states.device.type, enabled=False):
            return self.head(states.to(self.head.weight.dtype))[..., 0].float()

    def trained_weights(self) -> dict[str, Tensor]:
        return {name: weight for name, weight in self.named_parameters() if weight.requires_grad}


class ActorCritic(nn.Module):
    """One module for DDP or DeepSpeed to wrap, so that one backward pass reduces the gradients of both."""

    def __init__(self, policy: nn.Module, critic: Critic) -> None:
        super().__init__()
        self.policy, self.critic = policy, critic

    def forward(self, **inputs: Any) -> dict[str, Any]:
        """The policy's output, with `values` beside it."""
        states: list[Tensor] = []
        trunk = next(module for module in self.policy.modules() if isinstance(module, PreTrainedModel)).base_model
        with trunk.register_forward_hook(lambda _, __, output: states.append(output.last_hidden_state)):
            output = self.policy(**inputs)
        return {**output, "values": self.critic(states[0], **inputs)}
