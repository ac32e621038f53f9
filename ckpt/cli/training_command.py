"""Finding the training command among a script's commands, and splitting it into launcher, program and arguments."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from ckpt.cli.shell.commands import Command
from ckpt.cli.shell.unknowns import FLAG, Unknowns

_LAUNCHER = re.compile(
    r"python[\d.]*|torchrun|deepspeed|accelerate|srun|sbatch|mpirun|mpiexec|docker|apptainer|singularity|nsys|bash|sh"
)
_LAUNCHER_WORDS = re.compile(r"launch|run|exec|profile|torch\.distributed\.\w+|accelerate\.commands\.launch")
_LAUNCHER_SWITCHES = ("-m", "-u", "--module", "--standalone", "--no-python", "--use-env")
_ONE_NODE = re.compile(r"torchrun |torch\.distributed\.|deepspeed (?!.*(hostfile|-H ))")
_LAUNCHES_ITSELF = re.compile(r"(^|/)(swift|llamafactory-cli) ")
_TRAINS = re.compile(r"train|fine.?tun|sft|dpo")
_DOES_OTHER_WORK = re.compile(
    r"eval|convert|process|prepare|tokeniz|generat|infer|serve|export|merge|download|predict|^test|tensorboard"
)
_TRAINING_FLAGS = (
    "--lr", "--learning-rate", "--train-iters", "--train-samples", "--num-train-epochs", "--max-steps", "--do-train",
    "--per-device-train-batch-size",
)  # fmt: skip


class TrainingCommand(NamedTuple):
    command: Command
    launcher: Sequence[str]  # the words before the program
    arguments: Sequence[str]  # and after it

    @property
    def program(self) -> str:
        """The program's path with its subcommand, as in `trl sft`."""
        path = self.command.words[len(self.launcher)]
        first = "".join(self.arguments[:1])
        return (path if path.endswith(".py") or first.startswith("-") else f"{path} {first}").strip().lower()

    def implied_processes(self, has_slurm_tasks: bool) -> str | None:
        """The processes on each node where no flag counts them, or "gpu" if there is one for every visible GPU."""
        launcher, environment = " ".join(self.launcher), self.command.environment
        if listed := re.search(r"deepspeed .*--include[= ][\w.-]+:([\d,]+)( |$)", launcher[:2000]):
            return str(listed[1].count(",") + 1)
        if _LAUNCHES_ITSELF.search(self.program) and "NPROC_PER_NODE" in environment:
            return environment["NPROC_PER_NODE"]
        is_direct = not re.search(r"torchrun|torch\.distributed|deepspeed|accelerate", launcher)
        if is_direct and (re.search(r"\bmpi(run|exec)\b", launcher) or (has_slurm_tasks and "srun" in launcher)):
            return "gpu"
        if not re.search(r"(^|[ /])(deepspeed|accelerate|llamafactory-cli) ", f"{launcher} {self.program} "):
            return None
        visible = environment.get("CUDA_VISIBLE_DEVICES", "")
        return str(visible.count(",") + 1) if re.fullmatch(r"[\d,]+", visible) else "gpu"

    @property
    def implied_nodes(self) -> str | None:
        if _LAUNCHES_ITSELF.search(self.program):
            return self.command.environment.get("NNODES", "1")
        return "1" if _ONE_NODE.search(" ".join(self.launcher) + " ") else None


def flag_name(word: str) -> str:
    """`--foo-bar` for a word such as `--Foo_Bar=1`, or "" if the word is not a flag."""
    if not (dashes := FLAG.match(word)):
        return ""
    return "--" + word[dashes.end() :].partition("=")[0].rstrip(":,").lower().replace("_", "-")


def training_commands(
    commands: Sequence[Command], unknowns: Unknowns, run_flags: Collection[str]
) -> list[TrainingCommand]:
    """The commands that look most like training. There are several in a sweep, or under an unknown condition."""
    ranked: dict[tuple[bool, ...], list[tuple[str, bool, TrainingCommand]]] = {}
    for command in commands:
        words = command.words
        if FLAG.match(words[0]):
            continue
        at = _program_at(words, run_flags)
        arguments = words[at + 1 :]
        names = {flag_name(word) for word in unknowns.possible_words(arguments)}
        call = TrainingCommand(command, words[:at], arguments)
        title = _file_name(words[at]).lower() + call.program[len(words[at]) :]
        learns, describes = not names.isdisjoint(_TRAINING_FLAGS), not names.isdisjoint(run_flags)
        is_named = bool(_TRAINS.search(title)) and (describes or at > 0 or title.endswith(".py"))
        other_work = bool(_DOES_OTHER_WORK.search(title)) and not re.match(r"(pre)?train(?!.*tokeniz)", title)
        if (learns or not other_work) and (learns or describes or is_named) and "--help" not in names:
            trains = not other_work and names.isdisjoint(("--skip-train", "--eval-only"))
            rank = (trains, learns or is_named, not command.after_exit)
            ranked.setdefault(rank, []).append((title, describes, call))
    best = ranked[max(ranked)] if ranked else []
    programs = {title for title, describes, _ in best if describes}
    return [call for title, _, call in best if title in programs or not programs]


def _file_name(word: str) -> str:
    return word.rpartition("/")[2]


def _program_at(words: Sequence[str], run_flags: Collection[str]) -> int:
    first = next((at for at, word in enumerate(words) if flag_name(word) in run_flags), len(words))
    launchers = [at for at, word in enumerate(words) if _LAUNCHER.fullmatch(_file_name(word))]
    script = next((at for at, word in enumerate(words) if word.endswith(".py") and not FLAG.match(word)), None)
    module = next((at + 1 for at, word in enumerate(words[:first]) if word in ("-m", "--module")), len(words))
    is_launched = bool(launchers) and launchers[0] < first
    # After `python -m package` and a flag of the run's, a .py file is only some flag's value.
    if script is not None and (script < first or (is_launched and _is_launcher_module(words[module : module + 1]))):
        return script
    if not is_launched:
        return 0
    start = max(at for at in launchers if at < first)
    for at in range(start + 1, len(words)):
        before = words[at - 1]
        is_value = before[:1] == "-" and "=" not in before and (flag_name(before) or before) not in _LAUNCHER_SWITCHES
        if at == first:
            return at - 1
        if not (is_value or words[at].startswith("-") or _LAUNCHER_WORDS.fullmatch(words[at])):
            return at
    return start


def _is_launcher_module(module: Sequence[str]) -> bool:
    return all(map(_LAUNCHER_WORDS.fullmatch, module))
