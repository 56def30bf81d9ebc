"""Jobs on a real SLURM of two nodes."""

import os
import shutil
import sys

import pytest

import cluster
from cluster import ask, state, wait_until
from exp.launch.slurm.queue import call
from exp.launch.status import true_status
from exp.runs.folder import RunFolder
from harness import SUPPORT, assert_same_run, assert_same_weights, execute, files_with, logged_steps, read

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("slurm"),
    pytest.mark.skipif(bool(cluster.why_not()), reason=str(cluster.why_not())),
]
if os.environ.get("EXP_REQUIRE_SLURM"):
    assert not cluster.why_not(), cluster.why_not()

HELD = ["launcher=slurm", "launcher.options.hold=true"]
PAUSING = ["reward.custom.function=user_rewards.pauses", "trainer.max_steps=4"]


@pytest.fixture(scope="module", autouse=True)
def slurm():
    with cluster.slurm():
        yield


@pytest.fixture(autouse=True)
def empty_queue_afterwards():
    yield
    ask("scancel", "--partition=gpu")


def job_of(folder):
    return read(folder / "run.json")["job_id"]


def log_of(folder):
    with open(read(folder / "run.json")["slurm"]["log"]) as log:  # noqa: PTH123
        return log.read()


def wait_for_pause(folder, marker):
    wait_until(lambda: marker.exists() or state(job_of(folder)) in ("FAILED", "COMPLETED"))
    assert marker.exists(), log_of(folder)


def test_eight_gpus_are_asked_for_and_values_stay_values(cli, exp, small, tmp_path, monkeypatch):
    for name, value in {"SBATCH_GRES": "gpu:1", "SBATCH_MEM_PER_NODE": "1G", "SQUEUE_PARTITION": "other"}.items():
        monkeypatch.setenv(name, value)
    comment = 'it\'s "$(touch x)"; #1'
    quoted = comment.replace("'", "\\'")
    settings = [*small[1:], "hardware=8xa100", *HELD, f"launcher.options.comment='{quoted}'", "launcher.time=1-2"]
    assert "would accept" in cli(*settings, "dry_run=true").out
    result = cli(*settings, "run_dir=run")
    job = job_of(tmp_path / "run")
    assert (result.status, f"job {job}" in result.out) == (0, True)
    asked = ask("squeue", "--noheader", "--partition=gpu", f"--jobs={job}", "--format=%b|%c|%m|%D|%l|%k")
    assert asked.split("gpu:")[1] == f"a100:8|48|384G|1|1-02:00:00|{comment}"
    assert exp("ls", "run").out.split()[6:9] == ["run", "queued", "0/3"]
    assert f"belongs to SLURM's job {job}" in cli(*settings, "run_dir=run").err
    ask("scancel", job)
    assert "interrupted" in exp("ls", "run").out


@pytest.mark.parametrize(
    ("mistake", "expected"),
    [
        ("launcher.partition=nowhere", "invalid partition specified: nowhere"),
        ("hardware=8xh100", "set hardware.gpu"),
        ("hardware=auto", "not hardware=auto"),
        ("trainer.lerning_rate=1", "Did you mean trainer.learning_rate"),
        ("trainer.num_generations=3", "doesn't divide"),
        ("reward.custom.function=user_rewards.needs_answer", "'answer', which is not a column"),
        ("reward.custom.function=user_rewards.raises", "reward.custom raised ValueError: the judge is offline"),
        ("launcher.options.nodes=2", "Use hardware.nodes"),
        ("launcher.offline=true model.path=nobody/nothing", "exp fetch"),
        ("launcher.after=.", "not the folder of a run"),
        ("name='100%'", "can't log"),
    ],
)
def test_a_mistake_is_refused_before_a_job_is_queued(cli, small, tmp_path, mistake, expected):
    hardware = [] if mistake.startswith("hardware=") else small[:1]
    result = cli(*hardware, *small[1:], "launcher=slurm", *mistake.split())
    assert (result.status, expected in result.err) == (2, True), result.err
    assert not ask("squeue", "--noheader", "--states=pending,running")
    assert not list(tmp_path.glob("outputs/*"))


def test_two_nodes_save_at_the_warning_requeue_once_and_equal_an_uninterrupted_run(cli, run, small, tmp_path):
    shutil.copy(SUPPORT / "user_rewards.py", tmp_path / "edited_later.py")
    settings = [*PAUSING, "reward.custom.function=edited_later.pauses", "hardware/deepspeed=zero3", "model.lora=null"]
    marker, folder = tmp_path / "paused", tmp_path / "a b;$c"
    extras = [f"launcher.setup=['export PAUSE_MARKER={marker}']", "launcher.wrapper=[env,'PAUSE_AT=1','X=a b']"]
    whole = run(*settings, "hardware.processes=2", name="whole")
    assert cli(*small, *settings, "hardware.nodes=2", *HELD, *extras, f"run_dir='{folder}'").status == 0
    (tmp_path / "edited_later.py").write_text("raise SystemExit('edited')")
    ask("scontrol", "release", job := job_of(folder))
    wait_for_pause(folder, marker)
    ask("scancel", "--signal=USR2", job)
    wait_until(lambda: "Stopping" in log_of(folder))
    marker.write_text("go on")
    wait_until(lambda: state(job) in ("FAILED", "COMPLETED"))
    record = read(folder / "run.json")
    assert (record["status"], record["slurm"]["requeues"]) == ("finished", 1), log_of(folder)
    assert "resume   from step 2" in log_of(folder)
    assert_same_run(folder, whole)


def test_a_node_that_only_samples_outlasts_the_save_and_is_requeued_with_the_job(cli, run, small, tmp_path):
    marker, folder = tmp_path / "paused", tmp_path / "apart"
    whole = run(*PAUSING, "hardware.threads=1", name="whole")
    apart = ["launcher=slurm", "hardware.nodes=2", "hardware.samplers=1", "hardware.threads=1", f"run_dir={folder}"]
    assert cli(*small, *PAUSING, *apart, f"launcher.setup=['export PAUSE_MARKER={marker} PAUSE_AT=1']").status == 0
    wait_for_pause(folder, marker)
    ask("scancel", "--signal=USR2", job := job_of(folder))
    wait_until(lambda: "Stopping" in log_of(folder))
    marker.write_text("go on")
    wait_until(lambda: state(job) in ("FAILED", "COMPLETED"))
    record = read(folder / "run.json")
    assert (record["status"], record["slurm"]["requeues"]) == ("finished", 1), log_of(folder)
    assert "resume   from step 2" in log_of(folder)
    assert_same_weights(folder, whole)


def test_a_sweep_is_one_array_that_is_cancelled_and_resumed_as_one(cli, exp, small, tmp_path, monkeypatch):
    marker, jobs = tmp_path / "paused", [tmp_path / "sweep" / name for name in "01"]
    monkeypatch.setenv("PAUSE_MARKER", str(marker))
    monkeypatch.setenv("PAUSE_AT", "1")
    settings = [*small, *PAUSING, "trainer.max_steps=100000", "launcher=slurm", "launcher.parallelism=1"]
    assert cli("-m", *settings, "seed=1,2", "run_dir=sweep").status == 0
    assert [job_of(job).partition("_")[2] for job in jobs] == ["0", "1"]
    wait_for_pause(jobs[0], marker)
    assert [line.split()[1] for line in exp("ls", "sweep").out.splitlines()[1:]] == ["running", "queued"]
    marker.write_text("go on")
    cancelled = exp("cancel", "sweep").out
    assert "sweep/0: interrupted, saved at step" in cancelled
    assert "sweep/1: interrupted, with no checkpoint" in cancelled
    step = logged_steps(jobs[0])[-1]["step"]
    assert (jobs[0] / "checkpoints" / f"checkpoint-{step}" / "complete.json").exists()

    assert "2 jobs" in exp("resume", "sweep", "launcher.time=30").out
    wait_until(lambda: state(job_of(jobs[0])) == "RUNNING" and read(jobs[0] / "run.json")["status"] == "running")
    wait_until(lambda: f"step {step + 1}/" in log_of(jobs[0]))
    ask("scancel", job_of(jobs[0]).partition("_")[0])
    wait_until(lambda: not ask("squeue", "--noheader"))
    assert state(job_of(jobs[0])) == "CANCELLED"
    assert [line.split()[1] for line in exp("ls", "sweep").out.splitlines()[1:]] == ["interrupted"] * 2


def test_a_chained_job_gets_a_model_that_did_not_exist_and_wait_returns_its_status(cli, small, tmp_path):
    assert cli(*small, "launcher=slurm", "run_dir=first").status == 0
    chained = ["launcher=slurm", "launcher.after=first", "launcher.wait=true", "model.path=first", "algo=eval"]
    result = cli(*small, *chained, "run_dir=second")
    assert (result.status, "held-out prompts" in result.out) == (0, True), result.out
    first, second = (read(tmp_path / name / "eval.json")["after"]["reward"]["mean"] for name in ("first", "second"))
    assert second == pytest.approx(first)


@pytest.mark.parametrize(
    ("setting", "status", "expected"),
    [
        ("launcher.setup=['false']", 1, "launcher.setup failed at: false"),
        ("hardware=8xa100", 2, "sees 0 of the 8 GPUs"),
        ("launcher.wrapper=[no_such_container]", 2, "can't start no_such_container"),
        ("launcher.wrapper=[sh,-c,':']", 1, "ended with status 0, before the run's work was done"),
        ("launcher.wrapper=[sh,-c,'kill -USR2 $PPID; exec sleep 60']", 75, "max_requeues=1 is used up"),
    ],
)
def test_a_job_that_cannot_finish_ends_with_a_true_status(cli, small, tmp_path, setting, status, expected):
    settings = [*small[setting.startswith("hardware=") :], "launcher.options.export=NONE"]
    settings += ["launcher.setup=['export CUDA_VISIBLE_DEVICES=', 'export SLURM_CONF=${oc.env:SLURM_CONF}']"]
    result = cli(*settings, "launcher=slurm", "launcher.wait=true", "launcher.max_requeues=1", "run_dir=run", setting)
    assert (result.status, expected in result.out + result.err) == (status, True), result.out + result.err
    assert result.out.count("Requeueing") == (status == 75)
    folder, forgetful_queue = RunFolder(tmp_path / "run"), {}
    assert true_status(folder, folder.read_record(), forgetful_queue) == ("interrupted" if status == 75 else "failed")


@pytest.mark.parametrize("setting", ["setup=['false --api-key={}']", "wrapper=[sh,-c,'echo api_key={}; sleep 1']"])
def test_a_key_that_a_job_prints_does_not_stay_in_its_log(cli, small, tmp_path, setting):
    key = "k3y-0f-the-cluster-71"
    result = cli(*small, "launcher=slurm", "launcher.wait=true", "run_dir=run", f"launcher.{setting.format(key)}")
    assert (result.status, key in result.out + result.err, files_with(key, tmp_path)) == (1, False, [])
    assert "key=***" in log_of(tmp_path / "run")


def test_a_save_that_fails_at_the_warning_is_a_failure_and_no_requeue(cli, small, tmp_path):
    settings = [*small, "reward.custom.function=user_rewards.WarnedWithoutRoom", "launcher=slurm", "launcher.wait=true"]
    result = cli(*settings)
    assert (result.status, "could not be written" in result.out, "Requeueing" in result.out) == (1, True, False)


@pytest.mark.parametrize("option", ["mem-per-gpu=8G", "mem-per-cpu=1G", "cpus-per-gpu=4"])
def test_sbatch_takes_another_way_to_ask_for_a_resource(cli, small, monkeypatch, option):
    monkeypatch.setenv("SBATCH_MEM_PER_NODE", "1G")
    result = cli(*small[1:], "hardware=8xa100", *HELD, f"launcher.options.{option}")
    assert result.status == 0, result.err


def test_a_job_that_stalls_again_and_again_is_requeued_a_bounded_number_of_times(cli, small, tmp_path):
    """The wrapper stands for ranks whose watchdog has stopped them; `make chaos` has real ones."""
    (tmp_path / "stall.py").write_text(
        "import pathlib\n"
        "from exp.runs.outcome import Exit, Outcome, RunFolder, claim_failure\n"
        "claim_failure(RunFolder(pathlib.Path('run')), Outcome(Exit.FAILED, 'No progress.', stalled=True))\n"
    )
    settings = ["launcher=slurm", "launcher.wait=true", f"launcher.wrapper=['{sys.executable}',stall.py]"]
    result = cli(*small, *settings, "timeout.stall_requeues=1", "run_dir=run")
    assert (result.status, result.out.count("Requeueing")) == (1, 1), result.out
    assert "timeout.stall_requeues=1 is used up" in result.out
    assert read(tmp_path / "run" / "run.json")["error"] == "No progress."


def test_a_preemption_with_no_grace_time_requeues_a_job_that_cannot_save(cli, small, tmp_path):
    waits = "launcher.wrapper=[sh,-c,'trap : TERM; touch started$SLURM_RESTART_COUNT; while :; do sleep 1; done']"
    assert cli(*small, "launcher=slurm", "launcher.partition=no-grace", waits, "run_dir=run").status == 0
    job = job_of(tmp_path / "run")
    wait_for_pause(tmp_path / "run", tmp_path / "started")
    cluster.preempt()
    wait_until(lambda: state(job) == "PREEMPTED" or "Restarts=1" in ask("scontrol", "show", "job", job))
    assert "Restarts=1" in ask("scontrol", "show", "job", job), log_of(tmp_path / "run")
    ask("scancel", job)


def test_a_dropped_request_is_sent_again(tmp_path):
    second_time_lucky = ["sh", "-c", 'test -e "$0" && echo answer || { touch "$0"; exit 1; }', str(tmp_path / "asked")]
    assert call(*second_time_lucky, tries=2) == "answer\n"


def test_hydras_own_launcher_runs_a_job(small, cli, tmp_path):
    settings = [*small, "hydra/launcher=submitit_slurm", "run_dir=sweep"]
    assert "Add -m" in cli(*settings).err
    result = execute("-m", *settings, cwd=tmp_path)
    assert (result.returncode, "finished" in result.stdout) == (0, True), result.stderr
    assert read(tmp_path / "sweep" / "0" / "run.json")["job_id"]


def test_a_search_over_branches_runs_its_rounds_as_arrays(run, exp, tmp_path):
    settings = ["reward.custom.function=user_rewards.good_words", "trainer.max_steps=8", "trainer.learning_rate=0.03"]
    trunk = run(*settings, "trainer.save_steps=2", "trainer.save_total_limit=9", name="trunk")
    sweep = ["-m", "trainer.learning_rate=0.03,0,0.04", "search=halving", "launcher=slurm", "run_dir=sweep"]
    result = exp("branch", "trunk/checkpoints/checkpoint-2", *sweep)
    assert result.status == 0, result.out + result.err
    jobs = [tmp_path / "sweep" / name for name in "012"]
    assert sorted(logged_steps(job)[-1]["step"] for job in jobs) == [4, 8, 8]
    assert len({job_of(job).partition("_")[0] for job in jobs}) == 2
    assert_same_weights(jobs[0], trunk)
