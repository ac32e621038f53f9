"""`ckpt run`: the command is untouched, except that its stack's switch applies the policy."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers as hf

import ckpt
from tests import commands, toys

ROOT = Path(__file__).parents[2]
UNUSED = "ckpt run: no model switched checkpointing on"
# It knows nothing of ckpt. The profiler tells the bytes that each forward leaves allocated.
TRAIN = """
import json, os, torch, transformers as hf

class Measuring(hf.Trainer):
    def compute_loss(self, *args, **kwargs):
        with torch.profiler.profile(profile_memory=True) as profile:
            loss = super().compute_loss(*args, **kwargs)
        events = profile.profiler.kineto_results.events()
        self.kept = sum(event.nbytes() for event in events if event.name() == "[memory]")
        return loss

torch.manual_seed(0)
sizes = dict(vocab_size=32, hidden_size=32, intermediate_size=96, num_hidden_layers=8, num_attention_heads=4)
model = hf.LlamaForCausalLM(hf.LlamaConfig(**sizes))
data = [{"input_ids": row, "labels": row} for row in torch.randint(32, (16, 128))]
switch = "activation" if hasattr(hf.TrainingArguments, "activation_checkpointing") else "gradient"
arguments = hf.TrainingArguments(
    "out", max_steps=3, per_device_train_batch_size=2, use_cpu=True, save_strategy="no", disable_tqdm=True,
    **{switch + "_checkpointing": True},
)
trainer = Measuring(model, arguments, train_dataset=data)
loss = trainer.train().training_loss
with open(f"rank{os.environ.get('RANK', 0)}.json", "w") as file:
    json.dump({"kept": trainer.kept, "loss": loss}, file)
if torch.distributed.is_initialized():  # gloo's threads may abort a process that exits while they run
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
"""
LAYER_INPUT = 2 * 128 * 32 * 4
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node", "2", "--rdzv-backend", "c10d"]
TORCHRUN += ["--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]


def start(folder, *words, policy="full", path=ROOT, **variables):
    under = [sys.executable, "-m", "ckpt", "run", "--recompute", policy] if policy else []
    environment = os.environ | {"PYTHONPATH": str(path), "GLOO_SOCKET_IFNAME": "lo", "TMPDIR": str(folder)} | variables
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([*under, *words], cwd=folder, env=environment, text=True, start_new_session=True, **pipes)


def finish(process, typed=""):
    out, err = process.communicate(typed, timeout=300)
    return process.returncode, out, err


def trained(folder, *launcher, **options):
    (folder / "train.py").write_text(TRAIN)
    status, _, err = finish(start(folder, sys.executable, *launcher, "train.py", **options))
    assert status == 0, err
    ranks = [json.loads(file.read_text()) for file in sorted(folder.glob("rank*.json"))]
    return ranks, [line for line in err.splitlines() if "ckpt" in line]


def installed_wheel(folder):
    source = folder / "source"
    shutil.copytree(ROOT / "ckpt", source / "ckpt", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    install = ["install", "--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--target", folder / "site"]
    subprocess.run([sys.executable, "-m", "pip", *install, source], check=True)
    return folder / "site"


@pytest.mark.parametrize(
    ("launcher", "is_installed"),
    [([], True), toys.long([], False), toys.long(TORCHRUN, False), toys.long(TORCHRUN, True)],
)
def test_an_unedited_trainer_script_keeps_what_the_policy_says(launcher, is_installed, tmp_path):
    path = installed_wheel(tmp_path) if is_installed else ROOT
    stock, silence = trained(tmp_path, *launcher, policy=None, path=path)
    ours, said = trained(tmp_path, *launcher, policy="uniform:2", path=path)
    assert len(said) == len(ours) == (2 if launcher else 1) and silence == []
    assert all("uniform:2 replaces the checkpointing of LlamaForCausalLM's 8 layers" in line for line in said)
    for before, after in zip(stock, ours, strict=True):
        assert after["loss"] == before["loss"]
        assert before["kept"] - after["kept"] == pytest.approx(4 * LAYER_INPUT, rel=0.35)  # and the generators' states


OTHER_SWITCHES = """
import diffusers, torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from timm.models.toy import Model

wan = diffusers.WanTransformer3DModel(num_layers=2, num_attention_heads=1, attention_head_dim=12, ffn_dim=8, text_dim=8)
wan.disable_gradient_checkpointing()
print("off", "forward" in vars(wan.blocks[0]))
wan.enable_gradient_checkpointing()
wan.enable_gradient_checkpointing()
flagged, wrapped = Model(), Model()
flagged.set_grad_checkpointing()
apply_activation_checkpointing(wrapped, check_fn=lambda module: isinstance(module, nn.TransformerEncoderLayer))
import ckpt
print(*(ckpt.status(model).policy for model in (wan, flagged, wrapped)), flagged.grad_checkpointing)
"""
TIMM = """
from torch import nn
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(*(nn.TransformerEncoderLayer(8, 2, 8) for _ in range(2)))
    def set_grad_checkpointing(self, enable=True):
        self.grad_checkpointing = enable
"""


@pytest.mark.parametrize("policy", ["selective", "none"])
@pytest.mark.long
def test_the_switches_of_diffusers_timm_and_fsdp(policy, tmp_path):
    (tmp_path / "timm/models").mkdir(parents=True)
    (tmp_path / "timm/models/toy.py").write_text(TIMM)
    status, out, err = finish(start(tmp_path, sys.executable, "-c", OTHER_SWITCHES, policy=policy))
    assert (status, out) == (0, f"off False\n{policy} {policy} {policy} False\n"), err
    assert err.count("ckpt run:") == err.count(f"ckpt run: {policy} replaces") == 3


def test_arguments_input_and_the_exit_status_pass_untouched(tmp_path):
    words = ["--recompute", "-h", "a  b", "", "--", "@file", "$HOME"]
    code = "import sys; print(sys.argv[1:], input()); sys.exit(7)"
    status, out, err = finish(start(tmp_path, sys.executable, "-c", code, *words), "typed\n")
    assert (status, out) == (7, f"{words} typed\n")
    assert err.startswith(UNUSED) and err.count("\n") == 1
    assert [*tmp_path.iterdir()] == []


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_arrives_once(send, tmp_path):
    """A Python handler would wait for `input` if the signal came just ahead of it. The wakeup byte does not."""
    handle = "signal.signal(2, lambda *_: None); os.set_blocking(1, False); signal.set_wakeup_fd(1)"
    code = f"import os, signal; {handle}; print(flush=True); input()"
    process = start(tmp_path, sys.executable, "-c", code)
    process.stdout.readline()
    send(process.pid, signal.SIGINT)
    assert process.stdout.read(1) == chr(signal.SIGINT)
    assert finish(process, "\n")[:2] == (0, "")


def test_a_killed_command_that_is_not_python_ends_by_its_signal(tmp_path):
    status, _, err = finish(start(tmp_path, "--", "sh", "-c", "kill -PIPE $$"))
    assert status == -signal.SIGPIPE and err.count(UNUSED) == 1


def test_a_scripts_redirections_and_a_second_run_inside_it_leave_one_last_word(tmp_path):
    inner = f"{sys.executable} -m ckpt run --recompute none true"
    _, _, err = finish(start(tmp_path, "bash", "-c", f"exec 3>&1 4>&1 5>&1 6>&1; sleep 0.3; echo first >&2; {inner}"))
    assert err.startswith("first\n") and err.count(UNUSED) == 1


def test_a_module_of_the_same_name_is_named(tmp_path):
    (tmp_path / "timm/models").mkdir(parents=True)
    (tmp_path / "timm/models/toy.py").write_text("def set_grad_checkpointing(): pass")
    (tmp_path / "own").mkdir()
    (tmp_path / "own/ckpt.py").touch()
    code = "import sys; sys.path.insert(0, 'own'); from timm.models import toy; toy.set_grad_checkpointing()"
    assert "own/ckpt.py takes the name of the package ckpt" in finish(start(tmp_path, sys.executable, "-c", code))[2]


def test_a_process_that_does_not_train_loads_nothing_heavy_and_has_its_own_sitecustomize(tmp_path):
    (own := tmp_path / "own").mkdir()
    (own / "sitecustomize.py").write_text("WHOSE = 'mine'")
    code = "import sys, sitecustomize as s; print(s.WHOSE, {'torch', 'ckpt', 'numpy'} & {*sys.modules}, sys.path)"
    child = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {code!r}])"
    options = {"path": f"{ROOT}{os.pathsep}{own}"}
    under, bare = (finish(start(tmp_path, sys.executable, "-c", child, policy=p, **options)) for p in ("full", None))
    assert under[1] == bare[1] and under[1].startswith("mine set()")
    assert under[2].count(UNUSED) == 1


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--recompute fulll true", "Did you mean 'full'?"),
        ("--recompute full+distribute true", "call ckpt.apply"),
        ("--recompute full", "Give the command"),
        ("true", "Give either --recompute POLICY"),
        ("--recompute full train.py", "python train.py"),
        ("--recompute full no-such-program", "PATH"),
    ],
)
def test_bad_input_is_refused_before_anything_starts(words, message, monkeypatch):
    monkeypatch.setattr(os, "execvpe", pytest.fail)
    commands.assert_refused(message, f"run {words}")


def test_importing_ckpt_loads_no_torch_and_its_first_use_may_be_under_a_mode(tmp_path):
    code = """
import sys, ckpt
assert "torch" not in sys.modules
import torch
with torch._subclasses.FakeTensorMode(), torch.inference_mode():
    assert not ckpt.is_recomputing()
assert not any("ckpt" in type(finder).__module__ for finder in sys.meta_path)
from tests import toys
toys.assert_same_training(toys.Net, toys.one_step, "full")
"""
    status, _, err = finish(start(tmp_path, sys.executable, "-c", code, policy=None))
    assert status == 0, err


@pytest.mark.long
def test_a_plan_and_named_layers_are_flags_too(tmp_path):
    sizes = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 96, "num_hidden_layers": 8}
    model, ids = hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, num_attention_heads=4)), torch.randint(32, (2, 128))

    def step(model):
        return model(ids, labels=ids, use_cache=False).loss

    plan = ckpt.plan(model, step, budget=ckpt.measure(model, step).peak // 2)
    plan.save(tmp_path / "plan.json")
    (tmp_path / "train.py").write_text(TRAIN)
    for flags, said in [
        (["--plan", "plan.json"], f"{plan.name} replaces the checkpointing"),
        (
            ["--recompute", "full", "--layers", "model.layers.[0-2]"],
            "full replaces the checkpointing of LlamaForCausalLM's 3",
        ),
    ]:
        words = sys.executable, "-m", "ckpt", "run", *flags, sys.executable, "train.py"
        status, _, err = finish(start(tmp_path, *words, policy=None))
        assert status == 0 and said in err, err
