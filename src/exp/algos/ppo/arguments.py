"""PPO's `trainer.*`, under the names and defaults of the `PPOConfig` that TRL used to have."""

from dataclasses import dataclass
from typing import Annotated, ClassVar

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from trl import GRPOConfig

from exp.objectives.kl import KLEstimator
from exp.training.arguments import GRPO_ONLY

Fraction = Annotated[float, Field(ge=0, le=1)]


@dataclass
class PPOConfig(GRPOConfig):
    """Sampling, the optimizer, logging and saving are as in `GRPOConfig`."""

    UNUSED: ClassVar[dict[str, str | None]] = {
        **GRPO_ONLY,
        "beta": "trainer.kl_coef",
        "num_iterations": "trainer.num_ppo_epochs",
        "scale_rewards": "trainer.whiten_rewards",
        **dict.fromkeys(("epsilon", "epsilon_high"), "trainer.cliprange"),
        **dict.fromkeys(("generation_batch_size", "steps_per_generation"), "trainer.num_mini_batches"),
        **dict.fromkeys(("log_completions", "log_completions_hub_repo"), "the run's samples.jsonl"),
        **dict.fromkeys(("sync_ref_model", "ref_model_mixup_alpha", "ref_model_sync_steps")),
        **dict.fromkeys(("router_aux_loss_coef", "neftune_noise_alpha", "use_transformers_continuous_batching")),
    }

    total_episodes: PositiveInt | None = None
    num_ppo_epochs: PositiveInt = 4
    num_mini_batches: PositiveInt = 1
    target_kl: PositiveFloat | None = None

    kl_coef: NonNegativeFloat = 0.05
    kl_estimator: KLEstimator = "k1"
    adap_kl_ctrl: bool = False
    target: PositiveFloat = 6.0
    horizon: PositiveInt = 10_000

    missing_eos_penalty: NonNegativeFloat | None = None
    whiten_rewards: bool = False
    gamma: Fraction = 1.0
    lam: Fraction = 0.95

    cliprange: PositiveFloat = 0.2
    cliprange_value: PositiveFloat = 0.2
    vf_coef: NonNegativeFloat = 0.1
    critic_learning_rate: NonNegativeFloat | None = None

    num_generations: int = 1
    router_aux_loss_coef: float = 0.0
    vllm_importance_sampling_mode: str = "token_truncate"  # to PPO, each token is an action

    def __post_init__(self) -> None:
        # To transformers' Trainer, a step of PPO is one batch. It is `algo.token_budget` that cuts it into passes.
        self.per_device_train_batch_size: int = self.per_device_train_batch_size * self.gradient_accumulation_steps
        self.gradient_accumulation_steps: int = 1
        self.beta = self.kl_coef  # above 0, the trainer keeps a reference
        # GRPOConfig refuses groups of one, so it is shown two batches in pairs.
        group_size, self.num_generations, self.steps_per_generation = self.num_generations, 2, 2
        super().__post_init__()
        self.num_generations, self.steps_per_generation = group_size, 1
        self.generation_batch_size = self.per_device_train_batch_size * self.world_size
