"""Launch scripts are read as bash would run them, and never run."""

import argparse
import shutil
import subprocess
import time

import pytest

from ckpt.cli import argv, estimate, plan
from tests.commands import assert_refused

TRAIN = "python pretrain_gpt.py --lr 1e-4"
TP = "--tensor-model-parallel-size"


@pytest.fixture
def read(tmp_path, monkeypatch):
    """The arguments that a script comes to, as one string; the flags that are not modelled; and the notes."""
    monkeypatch.chdir(tmp_path)

    def read(text, *typed, command=estimate):
        (tmp_path / "run.sh").write_bytes(text if isinstance(text, bytes) else text.encode())
        command.define(parser := argparse.ArgumentParser())
        arguments, spec = argv.classify(parser, ["@run.sh", *" ".join(typed).split()])
        return " ".join(arguments).replace("=", " "), spec.unmodelled, " ".join(spec.notes)

    return read


# Each sets N, which the training command then gets for its sequence length.
LIKE_BASH = [
    "N=1\nA=1 N=8",
    "A=1 B=2\nfor i in 1 2; do N=$((A + B + i)); done",
    "N=1; N+=6; export M=$N$N; declare -i N=M/2; N+=1",
    "A=3 B=4; NAME=$A-$B-x/$A/$B; N=${#NAME}",
    "E=; V=5; N=${E:-1}${V:-2}${E-3}${V:+4}${UNSET_IN_TESTS:-${V}}; : ${W:=7}; N=$N$W",
    "A=2; N=${UNSET_IN_TESTS:-$((A * (A + 1)))}",
    "F=llama-70b.tar.gz S=b; M=${F%%.*}; M=${M#*-}; M=${M%$S}; N=${M/0/1}${F:6:1}",
    "a=(1 2); a+=(3 '4 5'); a[0]=6; i=1; N=${#a[@]}${a[i + 1]}$a",
    "declare -A layers=([7b]=32 ['13b']=40); size=13B; N=${layers[${size,,}]}",
    "N=$((-7 / 2 + 2 ** 3 ** 2 - -2 ** 2 + 10#08 + 0x10 + (1 ? 2 : 0 ? 3 : 4) + (1 << 3 | 1) % 7))",
    "N=1; ((N += 2)); ((N++)); let N=N*2 'N -= 1'; N=$[N + 1]; N=$(expr $N \\* 3)",
    "M=7B; if [ $M = 0.5B ]; then N=1; elif [ \"$M\" != '' -a \\( $M == 7B \\) ]; then N=2; else N=3; fi",
    "E=; N=1; [ $E = x ] && N=2; [ -z $E ] && N=${N}3 || N=4; test 010 -eq 10 && N=${N}5; test $N == 135 && N=6",
    "M=abc; N=1; [[ $M == a* && ! ( 2 -gt 3 || -n '' ) ]] && N=2; [[ $M == 'a*' ]] && N=3",
    "M=gpt-13b; [[ $M =~ ^gpt-([0-9]+)b$ ]] && N=${BASH_REMATCH[1]}",
    "N=1; case 7B in 1B|2B) N=2;; 7*) N=3;& x) N=${N}4;;& *B) N=${N}5;; *) N=6;; esac",
    "f() { local N=$1; shift; G=$N$#; return 1; }; N=1; f 2 3 4 || N=$N$G; g() { echo $(($1 * 2)); }; N=$(g $N)",
    "N=0; for i in 1 {2..4} $(seq 5 9); do [ $i = 2 ] && continue; ((i > 6)) && break; N=$((N + i)); done",
    "N=1; for ((i = 0; i < 3; i++)); do N=$((N * 2)); done; while [ $N -lt 20 ]; do N=$((N * 3)); done",
    "set -- --n=3 --m 4; while [ $# -gt 0 ]; do case $1 in --n=*) N=${1#*=};; --m) N=$N$2; shift;; esac; shift; done",
    "N=1; (N=2); echo | N=3; N=4 true; bash -c 'N=5'; name=N; eval \"$name=${!name}6\"",
    "true | cat | cat\nN=7 > /dev/null\nN=${N}8",
    "A=4; read -r -d '' N <<EOF\n  $A\nEOF\nN=$(cat <<EOF\n${N}2\nEOF\n)\n: <<'EOF'\nN=1\nEOF",
]


@pytest.mark.skipif(not shutil.which("bash"), reason="bash is the reference")
@pytest.mark.parametrize("text", LIKE_BASH)
def test_a_value_is_the_one_that_bash_computes(read, text):
    expected = subprocess.run(["bash", "-c", f"{text}\necho $N"], capture_output=True, text=True).stdout.strip()
    assert expected.isdecimal()
    assert read(f"{text}\n{TRAIN} --seq-length $N")[:2] == (f"--seq-length {expected}", [])


@pytest.mark.parametrize(
    "text",
    [
        "srun --output=train.log --mem 64G python -u pretrain_gpt.py {} > log 2>&1 | tee --append log",
        "docker run --rm --gpus all --model x image python pretrain_gpt.py {}",
        "nsys profile --output trace --trace cuda python -m package.train {} --data-path data.py",
        "srun --exclusive --output log ./trainer {}",
        "torchrun --standalone $SCRIPT {}",
        "tuner sft {}",
        "python tools/preprocess_data.py --vocab-size 9\npython main.py {}\npython eval.py --micro-batch-size 64",
        "pip install --upgrade x; cp train.py a --backup; echo python train.py --num-layers 9; python main.py {}",
        "SIZE=$(python size.py --num-layers 9)\npython pretrain_gpt.py {}",
        'CMD="python train.py {} &> log"; echo $CMD; eval $CMD',
        'CMD="train.py {}"; srun --wait=60 bash -c "torchrun --node_rank \\$SLURM_PROCID $CMD"',
        'sbatch --output=x --wrap="python train.py {}"',
        'ssh "$HOST" "cd /a && python train.py {}"',
        "cat > job.sh <<EOF\n#SBATCH --output=x\npython train.py {}\nEOF\nsbatch job.sh",
        "srun bash <<'EOF'\npython train.py {}\nEOF",
        'run() {{ echo "$@"; "$@"; }}; unused() {{ python train.py --fp16; }}; run python train.py {}',
        "while true; do python train.py {} && break; sleep 9; done",
        'if [ -f a ]; then RUN="nsys --output x python a/train.py"; else RUN="python train.py"; fi; $RUN {}',
        'if [ -z "$DATA" ]; then echo "Usage: $0 --seq-length N"; exit 1; fi; exec python train.py {}',
        "python train.py {}; exit; python train.py --fp16",
        'for i in {{0..9999}}; do D="$D 1 part$i"; done; python train.py {} --data-path $D',
        "DATA=<Specify path>\npython train.py --save <PATH TO CHECKPOINTS> {} --data-path $DATA",
        "python train.py `# a comment` \\\n {} --wandb-notes '--seq-length 9 was too long'",
        "UNUSED='--fp16'; if false; then MORE=--fp16; fi; python train.py {} $MORE",
        'C="python train.py {}"; [ -t 1 ] && C="$C | tee --append $LOG" || C="$C > $LOG"; eval $C',
        "X=$((1.5 * 2))\npython train.py {}",
    ],
)
def test_only_the_training_commands_flags_count(read, text):
    assert read(text.format("--seq-length 64 --bf16")) == ("--seq-length 64 --bf16", [], "")


@pytest.mark.parametrize(
    ("launcher", "expected"),
    [
        ("torchrun --nproc_per_node=8 --nnodes 2 --master_port 1", "--nproc-per-node 8 --nnodes 2"),
        ("python -m torch.distributed.run --nproc-per-node 4", "--nproc-per-node 4 --nnodes 1"),
        ("deepspeed --num_gpus 8 --num_nodes 3", "--nproc-per-node 8 --nnodes 3"),
        ("#SBATCH --nodes=6\nsrun torchrun --nnodes ${SLURM_NNODES:-1}", "--nnodes 6"),
    ],
)
def test_the_launcher_gives_the_number_of_ranks(read, launcher, expected):
    assert read(f"{launcher} train.py --bf16") == (f"{expected} --bf16", [], "")


@pytest.mark.parametrize("command", [estimate, plan])
def test_a_file_sets_none_of_the_commands_own_options(read, command):
    own = "--output x --plot x.png --json --target t4 --trust-remote-code --budget 1GB --policy none --kept"
    for text in (f"{own} --bf16", f"{TRAIN} {own} --bf16"):
        arguments, unmodelled, notes = read(text, command=command)
        assert (arguments, unmodelled) == ("--bf16", [])
        assert "Only the command line sets --output, --plot" in notes
    others = ["--offload", "--tile", "--largest-batch", "--help", "--set"]
    assert read(" ".join([*others, "--bf16"]), command=command)[:2] == ("--bf16", others)
    assert read("--recompute-modules mlp -h")[0].split(" ")[-2:] == ["", "-h"]


UNKNOWN = [
    (f"{TRAIN} {TP} $TP", r"on \$TP", "TP=4"),
    (f"SPLIT=$2; {TRAIN} {TP}=$((SPLIT * 2))", r"on \$2", "2=2"),
    (f'case "$1" in small) SPLIT=1;; big) SPLIT=4;; esac; {TRAIN} {TP} $SPLIT', r"\$1 \(through \$SPLIT", "1=big"),
    (f"GPUS=$(nvidia-smi -L | wc -l); {TRAIN} {TP} $GPUS", r"\$\(nvidia-smi -L \| wc -l\) on line 1", "GPUS=4"),
    (f'A=; [ "$BIG" = yes ] && A="$A {TP} 4"; {TRAIN} $A', r"on \$BIG", "BIG=yes"),
    (f"A=({TP} 2)\nif [ -f big ]; then A+=({TP} 4); fi; {TRAIN} ${{A[@]}} {TP} ${{A[-1]}}", "test on line 2", None),
    (f'if [ -n "$BIG" ]; then {TRAIN} {TP} 4; else {TRAIN}; fi', r"on \$BIG", "BIG=1"),
    (f"for n in 2 4; do {TRAIN} {TP} $n; done", "which of the 2 training commands", None),
    (f"f() {{ N=1; grep -q a b && return; N=4; }}; f; {TRAIN} {TP} $N", "whether grep -q a b succeeds", "N=4"),
    (f"N=0; for i in $(seq 1000); do N=$((N + 1)); done; {TRAIN} {TP} $N", "seq 1000", None),
    (f"N=0; for ((i = 0; i < 10**9; i++)); do N=$i; done; {TRAIN} {TP} $N", "the loop on line 1", "N=4"),
    (f"G=(${{DEVICES//,/ }}); {TRAIN} {TP} ${{#G[@]}}", r"on \$DEVICES", "DEVICES=0,1,2,3"),
    (f"N=$((1 / 0)); {TRAIN} {TP} $N", "the arithmetic on line 1", "N=4"),
]


@pytest.mark.parametrize(("text", "cause", "setting"), UNKNOWN)
def test_what_is_unknown_and_matters_is_asked_for_and_both_remedies_work(read, text, cause, setting):
    with pytest.raises(ValueError, match=f"{TP} depends.*{cause}") as refusal:
        read(text)
    assert read(text, TP, "4")[:2] == (f"{TP} 4", [])
    if setting:
        assert f"--set {setting.partition('=')[0]}=" in str(refusal.value)
        assert read(text, "--set", setting)[:2] == (f"{TP} 4", [])


def test_what_is_unknown_and_does_not_matter_is_not_asked_for(read):
    text = f"""
        A="--lr $LR"
        if [ -n "$WANDB_KEY" ]; then A="$A --wandb-project $PROJECT"; fi
        if [ -d $1 ]; then B=(--load $1 --vocab-size 9 --finetune); else B=(--vocab-size 9 --mock-data); fi
        case $(hostname) in a*) A+=" --num-workers 2";; *) exit 1;; esac
        {TRAIN} $A "${{B[@]}}" --data-path 1 $ONE 2 $OTHER --save $HOME/$(date +%s) --bf16
    """
    assert read(text) == ("--vocab-size 9 --bf16", [], "")


def test_a_scripts_defaults_hold_and_those_that_matter_are_named(read):
    text = f'PORT=${{PORT:-1}}; if [ -z "$MBS" ]; then MBS=2; fi; {TRAIN} --micro-batch-size $MBS {TP} ${{1:-8}}'
    arguments, _, notes = read(text)
    assert arguments == f"--micro-batch-size 2 {TP} 8"
    assert "no value for $MBS and $1." in notes
    assert read(text, "--set MBS=3 --set 1=4") == (f"--micro-batch-size 3 {TP} 4", [], "")
    for text in (f'{TRAIN} --bf16 "$@"', f'srun sh -c "{TRAIN} $@ --bf16"'):
        arguments, _, notes = read(text)
        assert (arguments, "no value for $@" in notes) == ("--bf16", True)
    assert read(f'if [ $# -lt 1 ]; then echo usage; else {TRAIN} --bf16 --save "$1"; fi')[0] == "--bf16"


@pytest.mark.parametrize(
    ("flags", "typed"),
    [
        ("--hidden-size big", "--hidden-size 8"),
        ("--hidden-size ''", "--hidden-size 8"),
        ("--fp16", "--bf16"),
        ("--$(if [ -f a ]; then echo fp16; else echo bf16; fi)", "--fp32"),
        ("--encoder-seq-length $S", "--seq-length 8"),
        ("--padded-vocab-size 9", "--vocab-size 8"),
        ("--recompute-granularity full --recompute-method block --recompute-num-layers $N", "--recompute none"),
        ("--recompute-num-layers 2", "--policy full"),
    ],
)
def test_the_command_line_wins(read, flags, typed):
    assert read(f"{TRAIN} {flags}", typed)[:2] == (typed, [])


def test_flags_that_could_affect_memory_are_listed_and_others_are_not(read):
    matter = (
        "--load-in-low-bit --init-model-with-meta-device --model-size --optimizer-cpu-offload --ema-decay "
        "--train-batch-size --use-checkpoint --adapter-rank --finetune-layers "
        "--split-attention --ds-config-file --vision-tower-path --save-activations --extra-vocab-size"
    )
    harmless = (
        "--min-lr 1 --adam_beta2 1 --learning_rate 1 --warmup_ratio 1 --max_grad_norm 1 --num_train_epochs 1 --seed 1 "
        "--output_dir a --logging_steps 1 --report_to a b --do_train --no-load-optim --log-throughput --ckpt-format a "
        "--exit-duration-in-mins 1 --norm-epsilon 1 --num-workers 1 --initial-loss-scale 1 --moe-expert-parallel-size 1"
    )
    assert read(f"{TRAIN} {matter} {harmless}") == ("", matter.split(), "")
    assert read(f"[ -f a ] && A=--cpu-offloading; {TRAIN} $A --use-mcore-models $MOE --bf16 $(cat more)")[1] == [
        "--cpu-offloading",
        "$MOE",
        "$(cat more) on line 1",
    ]
    assert read(f"{TRAIN} --data-path a $B $EXTRA_ARGS --$PRECISION")[1] == ["$PRECISION", "$EXTRA_ARGS"]
    assert read("accelerate launch --config_file fsdp.yaml --num_machines 1 train.py --bf16")[1] == ["--config-file"]


def test_other_trainers_spellings(read):
    assert read(f"{TRAIN} --bf16 True --fp16 False")[0] == "--bf16"
    assert read(f"{TRAIN} --checkpoint-activations")[0] == "--recompute-granularity full"
    assert read(f"{TRAIN} --bf16 --recompute-activations", command=plan)[:2] == ("--bf16", [])


@pytest.mark.parametrize(
    "text",
    [
        "--seq-length 64 --bf16",
        "# it's small\n--seq_length\n64\n\n--BF16\n",
        "Flags of the small run\n--seq-length=64 \\\n--bf16 \\\n",
        'args = [\n  "--seq-length", "64",\n  "--bf16",\n]',
        "\u2013\u2013seq-length\xa0\u201c64\u201d \u2014bf16",
        "```bash\npython train.py --seq-length 64 --bf16\n```\n",
        "N=64\n--seq-length $N\n--bf16",
        'ONE=(--seq-length 64)\nALL="${ONE[@]} --bf16"',
        "MODEL_ARGS:\n  --seq-length: 64\n  --bf16: true\n  --save: ${PATH}",
        "\ufeffpython train.py \\ \r\n  --seq-length 64 \\\t\r\n  --bf16\r\n",
    ],
)
def test_a_file_may_hold_bare_flags_however_they_were_typed(read, text):
    assert read(text) == ("--seq-length 64 --bf16", [], "")


def test_bare_values_keep_their_brackets(read):
    for text in ('--moe-layer-freq "([0]*1+[1]*3)" --bf16', "['--moe-layer-freq','([0]*1+[1]*3)','--bf16']"):
        assert read(text)[0] == "--moe-layer-freq ([0]*1+[1]*3) --bf16"


def test_a_comment_that_cuts_a_command_short_is_pointed_out(read):
    arguments, _, notes = read(f"{TRAIN} --seq-length 64 \\\n  # --fp16 \\\n  --bf16")
    assert arguments == "--seq-length 64 --bf16"
    assert "line 3 starts with a flag" in notes


def test_a_sourced_file_is_read_and_a_missing_one_is_named(read, tmp_path):
    (tmp_path / "shape.sh").write_text("N=64; [ -f a ] || return; M=1")
    text = 'N=1; source venv/bin/activate; . "$(cd "$(dirname "$0")" && pwd)/{}"; python train.py --seq-length $N'
    assert read(text.format("shape.sh")) == ("--seq-length 64", [], "")
    assert "absent.sh, which is not read" in read(text.format("absent.sh"))[2]


def test_nothing_is_run_or_written(read, tmp_path):
    read(f"touch a; echo > b; X=$(touch c)`touch d`; eval 'touch e'; bash -c 'touch f'; {TRAIN} --bf16 > g")
    assert [path.name for path in tmp_path.iterdir()] == ["run.sh"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f'A=1\nB="unclosed\n{TRAIN} --bf16', "near line 2"),
        (f"A=1\nif true; then\n{TRAIN} --bf16", "near line 2"),
        (f"{TRAIN} --seq-length", "leaves --seq-length with no value"),
        ("python tools/preprocess_data.py --seq-length 64", "no training command"),
        ('{"hidden_size": 64}', "--model"),
        (b"PK\3\4\0\0--bf16", "not a text file"),
        ("--bf16 " * 2**18, "limit of 1 MiB"),
    ],
    ids=lambda value: value[:20],
)
def test_a_file_that_cannot_be_followed_is_refused(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("train.py", 'import torch\nprint("it\'s", f(x))\ndef main():\n    pass\n', "is a Python program"),
        ("train.PY", "import torch\n", "is a Python program"),
        ("sft.yaml", "model_name_or_path: gpt2\nmax_length: 512\n", "Give its settings as flags"),
        ("config.json", '{"hidden_size": 64}', "is JSON"),
    ],
)
def test_a_file_that_is_no_launch_script_is_named_for_what_it_is(name, text, message, tmp_path):
    (file := tmp_path / name).write_text(text)
    assert_refused(message, f"estimate @{file}")


@pytest.mark.parametrize(
    "text",
    [
        "N=" + "$((" * 16_000,
        "N=" + "$((" * 8000 + "1" + "))" * 8000,
        "N=x\n" + "N=$N$N\n" * 100,
        "N=(x)\n" + 'N+=("${N[@]}")\n' * 100,
        "N=x\n" + "N=${N//x/$N$N}\n" * 100,
        "f() { f; f; }; f",
        "source run.sh",
        "a | " * 12_000,
        pytest.param("if [ -f a ]; then " * 5000 + "N=1" + "; fi" * 5000, marks=pytest.mark.long),
        pytest.param(")" * 48_000, marks=pytest.mark.long),
        pytest.param("N[10**12]=1", marks=pytest.mark.long),
        pytest.param("while true; do " * 30 + "N=$((N + 1))" + "; done" * 30, marks=pytest.mark.long),
        pytest.param("[[ " + "a" * 99 + "b =~ ^(a+)+$ ]] && N=1", marks=pytest.mark.long),
    ],
    ids=lambda text: text[:20],
)
def test_a_script_that_would_take_for_ever_is_refused(read, text):
    """Unchecked, each takes minutes or all the memory. The bound is far from both that and the time that it needs."""
    start = time.process_time()
    with pytest.raises(ValueError, match=r"run\.sh"):
        read(f"{text}\n{TRAIN} --seq-length $N")
    assert time.process_time() - start < 10


def test_a_long_list_of_data_sets_is_followed(read):
    text = "".join(f'DATA="$DATA 1.0 /a/long/way/to/the/data/part_{n}_text_document"\n' for n in range(1000))
    assert read(f"DATA=\n{text}{TRAIN} --data-path $DATA --bf16") == ("--bf16", [], "")


def test_unknown_conditions_do_not_multiply(read):
    text = "".join(f'[ -f {n} ] && A="$A --log-{n}"\n' for n in range(100))
    assert read(f"{text}{TRAIN} $A --bf16") == ("--bf16", [], "")
