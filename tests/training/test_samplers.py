"""`hardware.samplers`. In the quick tests, each rank is a thread."""

import os
import signal
import threading
from concurrent.futures import Future
from contextlib import nullcontext
from datetime import timedelta

import psutil
import pytest
import torch
from rich.console import Console

import chaos_jobs
import distilling
import fake_vllm
from exp.config.schema import HardwareConfig
from exp.errors import LinkError, UserError
from exp.job import Job
from exp.launch.hardware import Machine
from exp.launch.slurm.script import parameters
from exp.rollout.link import ORDERS, Link
from exp.rollout.record import Request, Rollout
from exp.rollout.sampler import Sampler
from exp.runs.folder import RunFolder
from exp.runs.stop import Stop
from exp.training.experience.remote import server, weights
from exp.training.experience.remote.client import Samplers
from exp.training.experience.remote.protocol import Setup
from harness import TORCHRUN, assert_same_weights, complete, finish, read, start
from rig import build_trainer, whole_weights

ONE = "hardware.samplers=1"
CPU = torch.device("cpu")
REQUESTS = [Request((5 + group, 6, 7), group, 10 * group + n) for group in range(3) for n in range(2)]


def in_thread(function, *arguments):
    future = Future()

    def work():
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return future


def links(trainers, samplers):
    hardware, store = HardwareConfig(processes=trainers + samplers, samplers=samplers), torch.distributed.HashStore()
    made = [in_thread(Link, store, hardware, rank, CPU, timedelta(minutes=2)) for rank in range(hardware.devices)]
    return [link.result() for link in made]


@pytest.fixture
def serving(small, tmp_path, monkeypatch):
    """Starts samplers, and returns the trainers' links once those have loaded, which two threads can't do at once."""
    started, loaded, load = [], threading.Semaphore(0), server.load_trainable
    monkeypatch.setattr(server, "load_trainable", lambda *arguments: (load(*arguments), loaded.release())[0])

    def begin(*overrides, trainers=1, samplers=1, base=small, **fields):
        config, every = complete(*base, *overrides), links(trainers, samplers)
        for link in every[trainers:]:
            job = Job(config, RunFolder(tmp_path), CPU, link.rank, Console(), **fields)
            (sampler := in_thread(server.serve, job, link)).add_done_callback(lambda _: loaded.release())
            assert loaded.acquire(timeout=120) and not sampler.done(), sampler.exception(0)
            started.append((every[0], sampler))
        return every[:trainers]

    yield begin
    started[0][0].order(None)
    for _, sampler in started:
        sampler.result(120)


def disturb(model):
    with torch.no_grad():
        for weight in (weight for weight in model.parameters() if weight.requires_grad):
            weight.add_(torch.randn_like(weight), alpha=0.2)


def sample_in(context):
    with context as sample:
        return [(rollout, rollout.log_probs) for rollout in sample(REQUESTS)]


@pytest.mark.parametrize(
    "overrides", ["", "model.lora=null trainer.top_p=0.9", "trainer.use_vllm=true trainer.top_k=3"]
)
def test_a_context_samples_as_the_trainer_would_have_when_it_was_made(small, tmp_path, serving, monkeypatch, overrides):
    fake_vllm.install(monkeypatch)
    monkeypatch.setattr(weights, "BUCKET_BYTES", 3000)
    (link,) = serving(*overrides.split())
    remote = build_trainer(tmp_path, *small, ONE, *overrides.split(), link=link)
    if torch.distributed.is_initialized():  # vLLM's, in what stands for another process
        torch.distributed.destroy_process_group()
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
            del os.environ[name]
    local = build_trainer(tmp_path, *small, *overrides.split())
    local.engine.check_fast_path(local.model)
    contexts, expected = [], []
    for step in range(3):
        disturb(local.model)
        remote.model.load_state_dict(local.model.state_dict())
        for trainer in (local, remote):
            trainer.engine.take_weights(trainer.model, step)
        contexts += [remote.engine.sampling(), remote.engine.serving(remote.task.eval_sampling)]
        expected += [sample_in(local.engine.sampling()), sample_in(local.engine.serving(local.task.eval_sampling))]
    disturb(remote.model)
    at_once = [in_thread(sample_in, context) for context in reversed(contexts)]
    assert [each.result(120) for each in reversed(at_once)] == expected
    assert expected[0] != expected[2] != expected[4]


@pytest.mark.parametrize(
    "overrides",
    [
        "algo=ppo algo.critic=policy model.lora=null trainer.num_generations=1 model.dtype=bfloat16",
        "algo=distill algo.teacher={teacher} model.gradient_checkpointing=true trainer.cast_lm_head_to_fp32=true",
        "algo=rloo model.quantization=4bit model.dtype=bfloat16",
        "env=custom env._target_=user_environments.OwnOpening reward=env env.max_turns=3 model.lora.tokens=['<end>']",
    ],
)
def test_training_is_the_same_with_a_sampler(small, tmp_path, serving, overrides):
    overrides = overrides.format(teacher=distilling.save_teacher(tmp_path / "teacher")).split()
    dropped = ("reward",) if "reward=env" in overrides else ()
    settings = [*(each for each in small if not each.startswith(dropped)), "trainer.save_strategy=no", *overrides]
    (link,) = serving(*settings, base=())
    trained = []
    for more, options in (([ONE], {"link": link}), ([], {})):
        trainer = build_trainer(tmp_path, *settings, *more, **options)
        start = whole_weights(trainer)
        trainer.train()
        trained.append(whole_weights(trainer))
    torch.testing.assert_close(*trained, rtol=0, atol=0)
    assert any(not torch.equal(start[name], weight) for name, weight in trained[0].items())


def test_only_the_adapter_is_sent_and_what_is_unused_is_dropped(small, tmp_path, monkeypatch):
    trainer, (first, sampler) = build_trainer(tmp_path, *small), links(1, 1)
    samplers, orders = Samplers(first, Stop()), []

    def listen():
        for _ in range(3):
            orders.append(server._ORDER.validate_python(sampler.receive(0, ORDERS)))
            received = weights.receive_weights(sampler, orders[-1].buckets)
        return received

    heard = in_thread(listen)
    context = samplers.session(samplers.take_weights(trainer.model), trainer.sampling, True, False)
    for _ in range(2):
        samplers.take_weights(trainer.model)
    torch.testing.assert_close(heard.result(120), whole_weights(trainer), rtol=0, atol=0)
    assert all("lora_" in name for name in heard.result())
    assert context and [order.still_used for order in orders] == [[], [0], [0]]


def test_groups_are_dealt_in_turn_and_sampled_with_those_of_other_trainers(small, tmp_path, serving, monkeypatch):
    trainer, batches, answer = build_trainer(tmp_path, *small), {2: [], 3: []}, server._answer

    def noting(job, link, channel, sample):
        def noted(requests, _):
            batches[link.rank].append([request.group for request in requests])
            return sample(requests)

        answer(job, link, channel, noted)

    monkeypatch.setattr(server, "_answer", noting)
    monkeypatch.setattr(Sampler, "check_fast_path", lambda *_: None)  # it swaps globals, which these threads share
    monkeypatch.setattr(Sampler, "serving", lambda *_: nullcontext(lambda requests: list(map(echo, requests))))

    def play(link, turns):
        samplers = Samplers(link, Stop())
        samplers.start(Setup(trainer.task.sampler.speed, 64, False, None))
        with samplers.session(samplers.take_weights(trainer.model), trainer.sampling, True, False) as sample:
            asked = [[Request((group, n), group, n) for n, group in enumerate(turn)] for turn in turns]
            return asked, [sample(requests) for requests in asked]

    first, second = serving(trainers=2, samplers=2)
    played = [in_thread(play, first, [[0, 0, 2, 4], [2], [4, 2]]), in_thread(play, second, [[6, 8, 8]])]
    for asked, answered in (each.result(120) for each in played):
        assert answered == [list(map(echo, requests)) for requests in asked]
    assert batches == {2: [[0, 0, 4, 8, 8], [4]], 3: [[2, 6], [2], [2]]}


def test_a_trainer_hears_of_each_reply_as_it_ends(small, tmp_path, serving, monkeypatch):
    trainer, heard, was_heard = build_trainer(tmp_path, *small), [], threading.Event()

    def sample(requests, on_finish):
        if requests[0].group == 1:  # on the second sampler, for which the first waits
            on_finish(1, echo(requests[1]))
        assert was_heard.wait(60)
        return list(map(echo, requests))

    monkeypatch.setattr(Sampler, "check_fast_path", lambda *_: None)
    monkeypatch.setattr(Sampler, "serving", lambda *_: nullcontext(sample))
    samplers = Samplers(*serving(samplers=2), Stop())
    samplers.start(Setup(trainer.task.sampler.speed, 64, False, None))
    with samplers.session(samplers.take_weights(trainer.model), trainer.sampling, True, False) as remote:
        rollouts = remote(REQUESTS, lambda *ending: (heard.append(ending), was_heard.set()))
    assert rollouts == list(map(echo, REQUESTS))
    assert heard[0][0] == 3 and sorted(heard) == list(enumerate(rollouts))


def echo(request):
    return Rollout(request.prompt_ids, (request.seed,), (True,), request.group, "length", "é\ud800")


def test_a_signal_to_a_sampler_alone_stops_the_trainers(small, tmp_path, serving):
    (link,) = serving(stop=(told := Stop()))
    trainer = build_trainer(tmp_path, *small, ONE, link=link)
    trainer.engine.take_weights(trainer.model, 0)
    (stop := trainer.task.job.stop).defer()
    with stop.listening():
        sample_in(trainer.engine.sampling())
        assert not stop.received
        told.received = signal.SIGHUP
        sample_in(trainer.engine.sampling())
    assert stop.received == signal.SIGTERM


def test_a_lost_sampler_is_named():
    first, sampler = links(1, 1)
    del sampler
    with pytest.raises(LinkError, match="The sampler on rank 1 has ended"):
        first.receive(1, ORDERS)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("hardware.processes=1", "hardware.samplers=1 leaves nothing to train on"),
        ("algo=eval", "algo=eval is not one"),
        ("trainer.use_vllm=true trainer.vllm_mode=server", "trainer.vllm_mode=server can't be used with hardware.samp"),
        ("trainer.use_vllm=true trainer.vllm_tensor_parallel_size=2", "each has the whole model"),
        ("trainer.use_transformers_continuous_batching=true", "batching=True can't be used with hardware.samplers"),
    ],
)
def test_what_cannot_work_is_refused(small, monkeypatch, overrides, expected):
    fake_vllm.install(monkeypatch)
    with pytest.raises(UserError, match=expected):
        complete(*small, ONE, *overrides.split())


def test_the_batch_counts_the_trainers_and_slurm_is_asked_for_all(small, tmp_path, cli):
    config = complete(*small[1:], "hardware=8xa100", "hardware.samplers=2", "launcher=slurm", machine=Machine(8, True))
    assert config.hardware.world_size == 6
    assert parameters(config, "run", tmp_path, [])["additional_parameters"]["gres"] == "gpu:a100:8"
    plan = " ".join(cli(*small, "hardware.samplers=2", "dry_run=true").out.split())
    assert "3 x cpu, 2 for sampling and 1 for training" in plan
    assert "on 2 devices set aside, with the adapter sent" in plan and "The dry run passed" in plan
    assert "on a sampler: runtime" in plan


def assert_same_samples(run, other):
    assert read(run / "samples.jsonl") == read(other / "samples.jsonl")
    assert read(run / "eval.json") == read(other / "eval.json")


@pytest.mark.slow
def test_a_lagged_run_survives_its_sampler_and_equals_one_without(policy, prompts, tmp_path):
    home, run, plain = tmp_path, tmp_path / "run", tmp_path / "plain"
    settings = [*chaos_jobs.settings(home), f"model.path={policy}", f"dataset.path={prompts}", "hardware.threads=1"]
    settings.append("algo.lag=1")  # so a batch's reward is held in the step after the one that is named
    chaos_jobs.succeed(*settings, f"run_dir={plain}")

    def ending(step, harm, *command, **options):
        with chaos_jobs.holding(home, "step", step) as held:
            process = start(*command, **options)
            trainer = held(0)
            family = [trainer.parent(), *trainer.parent().children(recursive=True)]
            ports = [port for each in family for port in each.net_connections() if port.status == "LISTEN"]
            assert {port.laddr.ip for port in ports} == {"127.0.0.1"}
            next(each for each in trainer.parent().children() if each != trainer).send_signal(harm)
        result = finish(process)
        assert not psutil.wait_procs(family, 60)[1]
        return result

    killed = ending(2, signal.SIGKILL, *settings, ONE, f"run_dir={run}")
    assert killed.returncode == 1 and "Rank 1, a sampler, was killed by SIGKILL" in killed.stderr, killed.stderr
    assert "To go on from step 2" in killed.stderr
    frozen = ending(4, signal.SIGSTOP, "resume", run, "timeout.stall=30", module="exp")
    assert frozen.returncode == 1 and "No rank made progress" in frozen.stderr, frozen.stderr
    assert "is stopped by a signal" in frozen.stdout and "To go on from step 4" in frozen.stderr
    chaos_jobs.succeed("resume", run, module="exp")
    assert_same_weights(run, plain)
    assert_same_samples(run, plain)
    assert read(run / "compute.json")["devices"] == 2


@pytest.mark.slow
def test_two_trainers_under_zero3_and_the_users_torchrun(small, tmp_path):
    settings = [*small, "hardware/deepspeed=zero3", "model.lora=null", "trainer.learning_rate=0.01"]
    three = (*TORCHRUN[:-1], "--nproc_per_node=3")
    chaos_jobs.succeed(*settings, ONE, f"run_dir={tmp_path / 'run'}", launcher=three)
    chaos_jobs.succeed(*settings, f"run_dir={tmp_path / 'plain'}", launcher=TORCHRUN)
    assert_same_weights(tmp_path / "run", tmp_path / "plain")
    assert_same_samples(tmp_path / "run", tmp_path / "plain")
