"""The commands that were recorded. Each runs in a copy of project/, and its results are expected/NAME.json."""

MODEL = "hardware=cpu model.path=model"
PROMPTS = "dataset=file dataset.path=data/prompts.jsonl dataset.eval_size=2"
PAIRS = "dataset=file dataset.path=data/pairs.jsonl dataset.eval_size=2"
SAMPLING = "trainer.max_completion_length=6 eval.samples=1"
GROUPS = f"{SAMPLING} trainer.num_generations=4 trainer.per_device_train_batch_size=4"
BATCH = "trainer.per_device_train_batch_size=4"
VARIED = "reward=custom reward.custom.function=released_parts.varied"
TWO_REWARDS = "reward=[custom,length] reward.custom.function=released_parts.varied reward.length.scale=4"
LORA = "model.lora.r=2 model.lora.alpha=4 model.lora.targets=[q_proj,v_proj,down_proj]"

# With Adam's usual epsilon, the rounding of a gradient near 0 would decide the direction of a whole step.
ADAM = "trainer.learning_rate=0.01 trainer.adam_epsilon=1e-4"
# Plain SGD makes the change in the weights a multiple of the gradient. Whole weights have no random start.
SGD = "trainer.optim=sgd trainer.learning_rate=0.03 trainer.max_grad_norm=0 trainer.max_steps=2 model.lora=null"
SGD += " trainer.save_strategy=no"


def _commands(shared, cases):
    return {name: f"{MODEL} {shared} {own}".split() for name, own in cases.items()}


def _marked(file):
    return f"{LORA} dataset=file dataset.path=data/{file}.jsonl dataset.eval_size=2 trainer.max_steps=6"


# Stopped by SIGTERM in this step. The datasets are small enough that the rest crosses the end of an epoch.
STOP_STEP = 2
STOPPED = _commands(
    ADAM,
    {
        "grpo-lora": f"{LORA} {PROMPTS} {GROUPS} reward=custom reward.custom.function=released_parts.Novelty "
        "dataset.format=text dataset.size=6 trainer.max_steps=5 trainer.logging_steps=3 eval.every=2",
        "grpo-zero3": f"model.lora=null {PROMPTS} {GROUPS} reward=custom reward.custom.function=released_parts.stops "
        "hardware.processes=2 hardware/deepspeed=zero3 trainer.max_steps=4",
        "copied-rloo-stopped": f"algo=rloo algo._target_=released_rloo.RLOO {LORA} {PROMPTS} {GROUPS} {VARIED} "
        "trainer.num_iterations=2 trainer.max_steps=4",
        "ppo-critic": f"algo=ppo algo.critic=policy {LORA} {PROMPTS} {SAMPLING} {BATCH} {VARIED} "
        "trainer.adap_kl_ctrl=true trainer.horizon=10 trainer.max_steps=4",
        "ppo-head": f"algo=ppo {LORA} {PROMPTS} {SAMPLING} {BATCH} {VARIED} trainer.max_steps=4",
        "sft": f"algo=sft {LORA} {PAIRS} {BATCH} trainer.max_steps=5",
        "ric": f"algo=ric {LORA} {PAIRS} {SAMPLING} {BATCH} {TWO_REWARDS} eval.grid=2 "
        "algo.offline_steps=1 algo.rounds=2 algo.round_samples=8 algo.round_steps=2",
        # The release passed over the tools, thoughts, weights, labels and images in these files.
        "sft-marked": f"algo=sft {_marked('marked_messages')} {BATCH}",
        "sft-sharegpt": f"algo=sft {_marked('marked_sharegpt')} {BATCH}",
        "dpo-marked": f"algo=dpo {_marked('marked_pairs')} {BATCH}",
        "grpo-tools": f"{_marked('tool_questions')} {GROUPS} reward=accuracy",
    },
)

_SHORT = f"{MODEL} {PROMPTS} {GROUPS} {VARIED} trainer.max_steps=3 trainer.save_strategy=no"
FINISHED = f"{_SHORT} model.lora=null trainer.learning_rate=0.01".split()
SWEEP = f"-m {_SHORT} {LORA} trainer.learning_rate=0.03,0.06".split()
FINISHED_RUNS = ["runs/finished", "runs/sweep/0", "runs/sweep/1"]
QUESTIONS = ["I like cats", "the day was very"]
FROM_FINISHED = {
    f"from-{run.removeprefix('runs/').replace('/', '-')}": (
        f"hardware=cpu model.path={run} {SGD} {PROMPTS} {GROUPS} {VARIED}".split()
    )
    for run in FINISHED_RUNS[::2]
}

# The second step is on the first one's rollouts, so that the ratios leave 1 and the clipping bites.
_REUSED = f"{GROUPS} trainer.num_iterations=2 trainer.epsilon=0.02 trainer.beta=0"
_GRPO = f"{VARIED} {_REUSED}"
_PPO = f"algo=ppo {VARIED} {SAMPLING} trainer.per_device_train_batch_size=8 trainer.num_mini_batches=1"
_PPO += " trainer.cliprange=0.02 trainer.cliprange_value=0.01 trainer.vf_coef=0.2 trainer.kl_coef=0.3"
_SEQUENCE = "trainer.importance_sampling_level=sequence"
_DPO_LOSSES = "sigmoid hinge ipo nca_pair bco_pair sppo_hard aot_unpaired apo_zero apo_down discopop sft sigmoid_norm"
_DPO = "algo=dpo trainer.beta=0.5"

# These run on fixed rollouts.
LOSSES = _commands(
    f"{SGD} {PROMPTS} trainer.shuffle_dataset=false",
    {
        **{f"loss-{loss}": f"{_GRPO} trainer.loss_type={loss}" for loss in "grpo dapo dr_grpo bnpo sapo vespo".split()},
        "loss-cispo": f"{_GRPO} trainer.loss_type=cispo trainer.epsilon_high=1.02",
        "loss-luspo": f"{_GRPO} trainer.loss_type=luspo {_SEQUENCE}",
        "loss-sequence": f"{_GRPO} trainer.loss_type=grpo {_SEQUENCE}",
        "loss-beta": f"{_GRPO} trainer.beta=0.5",
        "loss-asymmetric": f"{_GRPO} trainer.epsilon_high=0.05 trainer.mask_truncated_completions=true",
        "loss-scale-batch": f"{_GRPO} trainer.scale_rewards=batch",
        "loss-scale-none": f"{_GRPO} trainer.scale_rewards=none",
        "loss-normalize-then-sum": f"{TWO_REWARDS} {_REUSED} reward.length.weight=0.5 "
        "trainer.multi_objective_aggregation=normalize_then_sum",
        "loss-rloo": f"algo=rloo {_GRPO} trainer.epsilon=0.3",
        "loss-rloo-normalized": f"algo=rloo {_GRPO} trainer.beta=0.5 trainer.normalize_advantages=true "
        "trainer.reward_clip_range=[0.2,0.8] trainer.max_steps=4",
        "loss-ppo-k1": f"{_PPO} trainer.kl_estimator=k1",
        "loss-ppo-k3": f"{_PPO} trainer.kl_estimator=k3",
    },
) | _commands(
    f"{SGD} {PAIRS} {BATCH}",
    {
        **{f"loss-sft-{loss}": f"algo=sft trainer.loss_type={loss}" for loss in ("nll", "dft")},
        **{f"loss-dpo-{loss}": f"{_DPO} trainer.loss_type={loss}" for loss in _DPO_LOSSES.split()},
        # It differs from sigmoid only once the policy ranks a batch's pairs otherwise than the reference.
        "loss-dpo-aot": f"{_DPO} trainer.loss_type=aot trainer.learning_rate=0.1 trainer.max_steps=3 "
        "trainer.per_device_train_batch_size=12",
        **{
            f"loss-dpo-{loss}": f"{_DPO} trainer.loss_type={loss} trainer.label_smoothing=0.1"
            for loss in ("exo_pair", "robust", "udpo")
        },
    },
)

_CUSTOM = f"{PROMPTS} reward=custom reward.custom.function=released_parts"
# Plain text runs on past <end>, which the release wrongly left out of what rewards and samples.jsonl get.
_TEXT = "dataset.format=text +trainer.generation_kwargs.eos_token_id=4"
PROGRAMS = _commands(
    f"{SGD} {GROUPS}",
    {
        "reward-function": f"{_CUSTOM}.brevity {_TEXT}",
        "reward-arguments": f"{_CUSTOM}.inspects reward.custom.kwargs.scale=0.1 dataset.path=data/chats.jsonl",
        "reward-stateful": f"{_CUSTOM}.Novelty reward.custom.kwargs.scale=2 {_TEXT}",
        "rows-and-reward-class": "dataset=phrases dataset.count=20 dataset.eval_size=2 reward=contains "
        "reward.contains.bonus=2 --config-dir my_conf",
        "source": f"dataset._target_=released_parts.with_test_split dataset.size=6 dataset.seed=2 {VARIED}",
        "environment": f"{PROMPTS} env=custom env._target_=released_parts.Spelling env.hints=false env.max_turns=3 "
        "reward=[env,custom] reward.custom.function=released_parts.turns_taken",
        "copied-rloo": f"algo=rloo algo._target_=released_rloo.RLOO {PROMPTS} {_GRPO} trainer.beta=0.5 "
        "trainer.normalize_advantages=true trainer.max_steps=4",
    },
) | _commands(
    "",
    {
        "copied-sft": f"algo=sft algo._target_=released_sft.SFT {SGD} {PAIRS} {BATCH}",
        "evaluate-subclass": f"algo=eval algo._target_=released_parts.LongEvaluation algo.tokens=30 {PROMPTS} {VARIED}",
    },
)
