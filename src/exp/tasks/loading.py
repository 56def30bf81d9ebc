"""From a run's settings to its task. The cheap checks come first: all data is read before a reward loads."""

from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import replace
from functools import partial

from exp.config.measures import preference_of
from exp.config.parts import PartSettings, set_settings, sources_of, training_settings, working_on
from exp.config.scale import QUICK_COMPLETION_LENGTH
from exp.config.schema import SAMPLING_FIELDS, RunConfig
from exp.data.mix import routed
from exp.data.overlap import trained_questions
from exp.data.reading import reading_of
from exp.data.rows import Source
from exp.data.splits import TRAINED_ON_HELD_OUT, HoldOut, load_splits
from exp.environments.collector import load_collector
from exp.errors import UserError
from exp.job import Job
from exp.models.policy import PolicyLoader
from exp.models.tokenizer import declared_end_ids
from exp.rewards.code.reward import check_sandbox
from exp.rewards.combined import Rewards, RoutedRewards, prompt_readers
from exp.rewards.reward import Reward
from exp.rollout.sampler import Sampler, Speed
from exp.rollout.settings import Sampling
from exp.tasks import task_checks as checks
from exp.tasks.mix import Mix
from exp.tasks.part import Part, with_stops
from exp.tasks.task import Task


def load_task(job: Job, speed: Speed, fewest_training_prompts: int = 0, hold_out: HoldOut = True) -> Task:
    """The policy's weights are left for the caller to load."""
    task = read_task(job, speed, hold_out)
    checks.check_enough_prompts(task, fewest_training_prompts)
    task = _with_rewards(task)
    checks.check_enough_prompts(task, fewest_training_prompts)  # the rewards may have refused rows
    checks.check_same_sets(task)
    return task


def read_task(job: Job, speed: Speed, hold_out: HoldOut, checks_room: bool = True) -> Task:
    """The task with its data, but no rewards yet. `checks_room` refuses a prompt that leaves no room for a reply."""
    config = job.config
    policy = PolicyLoader(config.model, config.hardware, job.device)
    sampler = Sampler(policy.tokenizer, speed.for_weights(policy.precision.weights), policy.precision.compute)

    def read(settings: PartSettings, hold_out: HoldOut) -> Part:
        pick = _rows_of_source(config, settings)
        with working_on(settings.key):
            return _read_part(job, policy, sampler, settings, hold_out, pick, checks_room)

    sets = [read(set_settings(config, name), "all") for name in config.eval.sets]
    trained = [read(settings, hold_out) for settings in training_settings(config)]
    held_out = {f"in {part.settings.key}": part for part in sets}
    held_out |= {f"held out by the source {part.settings.name}": part for part in trained if part.settings.name}
    parts = {part.settings.key: part for part in (*(part.without_held_out(held_out) for part in trained), *sets)}
    return Task(job, policy, sampler, parts, RoutedRewards([], {}) if sources_of(config) else None)


def _read_part(
    job: Job,
    policy: PolicyLoader,
    sampler: Sampler,
    settings: PartSettings,
    hold_out: HoldOut,
    pick: Callable[[Source], Source] | None,
    checks_room: bool,
) -> Part:
    config, dataset = job.config, settings.dataset
    if job.device.type != "meta":  # a rehearsal may be on a login node, and finds out by trying the rewards
        check_sandbox(settings.reward)
    tokenizer = policy.tokenizer if _shares_tokenizer(config, settings) else copy(policy.tokenizer)
    room = _room_for_prompt(settings, policy.context_length) if checks_room else None
    collector = load_collector(config, dataset, tokenizer, room)
    readers, trained = prompt_readers(settings.reward, dataset.bounds_length), trained_questions(config.model.path)
    splits = load_splits(
        dataset, collector.encoder, room, readers=readers, hold_out=hold_out, pick=pick, trained=trained
    )
    checks.check_evaluation_size(config, settings, len(splits.held_out))
    sampling = Sampling(
        max_new_tokens=settings.eval.max_new_tokens or QUICK_COMPLETION_LENGTH,
        end_ids=declared_end_ids(policy.source) | set(collector.encoder.end_ids),
        stop_strings=splits.stop_strings,
        **settings.eval.model_dump(include=set(SAMPLING_FIELDS)),
        skip_special_tokens=reading_of(dataset).skips_special_tokens,
    )
    # What ends a reply is part of the task, so evaluation shares it with training.
    sampling = with_stops(sampling, config.trainer.get("generation_kwargs") or {})
    return Part(job, policy, sampler, settings, collector, splits, Rewards([]), sampling)


def _shares_tokenizer(config: RunConfig, settings: PartSettings) -> bool:
    """A template goes onto its part's tokenizer, and the policy's own tokenizer is saved with the model."""
    templates = {source.template for source in sources_of(config).values()}
    return config.dataset.rules.shares_tokenizer or (not settings.is_set and len(templates) <= 1)


def _room_for_prompt(settings: PartSettings, context: int | None) -> int | None:
    limit = settings.reply_limit
    if context is not None and limit >= context:
        run_key = "trainer.max_completion_length" if limit == settings.training_limit else "eval.max_new_tokens"
        raise UserError(
            f"{settings.limit_key(run_key)}={limit} leaves no room in the model's context of {context} tokens."
        )
    return None if context is None else context - limit


def _rows_of_source(config: RunConfig, settings: PartSettings) -> Callable[[Source], Source] | None:
    """A function that picks this source's rows from the file that the sources of a mix share, if they do."""
    column, path, name = config.dataset.arguments.get("by"), config.dataset.arguments.get("path"), settings.name
    shared = {n: s.values or [n] for n, s in sources_of(config).items() if s.arguments.get("path") == path}
    if settings.is_set or not (column and name in shared):
        return None
    known = [value for values in shared.values() for value in values]
    if twice := next((value for value in shared[name] if known.count(value) > 1), None):
        raise UserError(f"Two of dataset.sources take the rows whose {column} is {twice}. Correct their `values`.")
    return partial(routed, column=column, own=shared[name], known=known)


def _with_rewards(task: Task) -> Task:
    """The parts share each reward that has the run's own settings, so a reward model is loaded once."""
    config, parts = task.job.config, {}
    loaded: dict[str, Reward] = {}
    for key, part in task.parts.items():
        of_the_run = [name for name, reward in part.settings.reward.items() if reward == config.reward.get(name)]
        with working_on(key):
            rewards = _load_rewards(part, {name: loaded[name] for name in of_the_run if name in loaded})
            parts[key] = _scored_by(part, rewards)
        loaded |= {reward.name: reward for reward in rewards.each if reward.name in of_the_run}
    task = replace(task, parts=parts)
    if isinstance(mix := task.training, Mix):
        routes = {name: list(source.settings.reward) for name, source in mix.sources.items()}
        shares = preference_of(config) or {}
        each = [replace(loaded[name], share=shares.get(name, 1.0)) for name in config.reward]
        task = replace(task, mix_rewards=RoutedRewards(each, routes))
    run_rewards = task.rewards  # whose event loop and metric names all parts use
    return task.with_each_part(lambda part: replace(part, rewards=Rewards(part.rewards.each, beside=run_rewards)))


def _load_rewards(part: Part, loaded: Mapping[str, Reward]) -> Rewards:
    job, settings, columns = part.job, part.settings, part.splits.train.column_names
    has_bf16 = bool(job.config.hardware.bf16)
    rewards = Rewards.load(settings.reward, columns, job.device, job.config.timeout.reward, loaded, has_bf16)
    prefix = f"{settings.name}." if settings.is_set else ""  # tells the files of a set's own rewards from the run's
    for new in (reward for reward in rewards.each if reward.name not in loaded):
        new.function.keep_answers_in(job.folder.verdicts, prefix + new.name, job.rank)
    rewards.each = [replace(reward, is_optional=settings.dataset.rules.skips_missing_scores) for reward in rewards.each]
    return rewards


def _scored_by(part: Part, loaded: Rewards) -> Part:
    """A benchmark may have its own way of scoring, which then holds for this part alone."""
    settings, preference = part.settings, preference_of(part.job.config) or {}
    rewards = loaded.with_preference(preference if settings.follows_preference else {})
    rewards.each = [replace(reward, function=reward.function.for_dataset(settings.dataset)) for reward in rewards.each]
    checks.check_episode_reward(part.collector, rewards)
    splits, warnings = checks.check_rows(settings.dataset, part.splits, rewards)
    checks.check_paths(splits, rewards)
    checks.check_bounds(settings, rewards)
    warnings += (TRAINED_ON_HELD_OUT,) * splits.holds_out_trained
    return replace(part, splits=splits, rewards=rewards, warnings=warnings)
