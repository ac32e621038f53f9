"""A report counts every tensor that the step reads, and says "fits" only of all that training holds."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ckpt
from tests import budgets, commands, toys
from tests.toys import Net

GIB = 2**30


def distilling(teacher, x):
    def step(model):
        with torch.no_grad():
            wanted = teacher(x)
        return F.mse_loss(model(x), wanted)

    return step


def test_a_teacher_and_the_batch_count_in_a_measure_and_in_an_estimate(device):
    teacher = nn.Sequential(nn.Linear(32, 4096, bias=False), nn.Linear(4096, 32, bias=False)).to(device)
    model, x = ckpt.apply(Net().to(device), "full"), toys.batch(device=device)
    model.layers[0].table = table = torch.zeros(4096, 32, device=device)  # a plain attribute, read inside a layer
    model.layers[0].unread = torch.zeros(2**20, device=device)
    model.layers[0].up.register_forward_pre_hook(lambda _, args: args[0] + table[:1])
    step = distilling(teacher.requires_grad_(False), x)
    measured, predicted = ckpt.measure(model, step), ckpt.estimate(model, step)
    assert measured.others == predicted.others == 2 * 4 * 32 * 4096 + x.nbytes + table.nbytes
    assert predicted.peak == pytest.approx(measured.peak, rel=0.03)
    assert measured.peak > measured.others + measured.parameters + 4 * x.shape[:2].numel() * 4096


@pytest.mark.gpu
def test_so_does_the_teacher_of_a_bfloat16_llama_with_lora_on_a_padded_batch():
    run = budgets.Run(precision="bf16", lora=True)
    model, teacher = ckpt.apply(run.build().cuda(), "full"), budgets.Run(precision="bf16", hidden=256).build().cuda()
    batch = {name: tensor.cuda() for name, tensor in run.batch(padding=3).items() if name != "labels"}

    def step(model):
        with torch.no_grad():
            wanted = teacher(**batch).logits.float().softmax(-1)
        return F.kl_div(model(**batch).logits.float().log_softmax(-1), wanted, reduction="batchmean")

    unread = teacher.model.rotary_emb.original_inv_freq
    read = [tensor for tensor in (*teacher.parameters(), *teacher.buffers(), *batch.values()) if tensor is not unread]
    measured, predicted = ckpt.measure(model, step), ckpt.estimate(model, step)
    assert measured.others == predicted.others == sum(-(-tensor.nbytes // 512) * 512 for tensor in read)
    assert predicted.peak == pytest.approx(measured.peak, rel=0.03)


def test_a_teacher_of_40_gib_does_not_fit_24_gb():
    with torch.device("meta"):
        teacher = nn.Sequential(nn.Linear(32, 5 * 2**25, bias=False), nn.Linear(5 * 2**25, 32, bias=False))
        model, x = Net(), torch.empty(1, 1, 32)
    step = distilling(teacher, x)
    report = ckpt.estimate(model, step, policy="full", target="24GB", optimizer="adamw")
    assert (report.fits, report.at_peak["others"] // GIB) == ("no", 40)
    assert "such as a teacher's weights" in report.findings[0].message
    with pytest.raises(ckpt.BudgetError, match="such as a teacher's weights"):
        ckpt.plan(model, step, "4GiB", target="24GB")


def test_of_a_data_set_on_the_host_only_the_batch_counts():
    data = torch.zeros(1000, 8, 32)
    assert ckpt.estimate(Net(), lambda model: model(data[:2].cuda()).sum(), target="h100").others == data[:2].nbytes


@pytest.mark.parametrize("report_on", [ckpt.estimate, ckpt.measure])
def test_so_does_a_tensor_that_only_the_backward_reads(report_on):
    table = torch.ones(1000, 32)

    def step(model):
        (hidden := model(toys.batch())).register_hook(lambda gradient: gradient * table.mean(0))
        return hidden.sum()

    assert report_on(Net(), step).others == table.nbytes


def wide(gibibytes):
    with torch.device("meta"):
        model, x = nn.Sequential(*(nn.Linear(2**14, 2**14) for _ in range(gibibytes))), torch.empty(1, 2**14)
    return model, lambda model: model(x).sum()


@pytest.mark.parametrize(
    ("gibibytes", "without", "with_adamw"), [(2, "yes", "yes"), (8, "unknown", "no"), (12, "no", "no")]
)
def test_fits_never_rests_on_a_missing_optimizer(gibibytes, without, with_adamw):
    report, adamw, none = (ckpt.estimate(*wide(gibibytes), target="24GB", optimizer=o) for o in (None, "adamw", "none"))
    assert (report.fits, adamw.fits, none.fits) == (without, with_adamw, "no" if without == "no" else "yes")
    assert ("No optimizer is counted" in str(report)) == (without != "no")


def test_a_plan_says_that_it_counts_none_and_warns_if_that_decides():
    with pytest.warns(UserWarning, match="This plan may not fit 24GB in training"):
        ckpt.plan(*wide(8), "20GiB", target="24GB")
    plan, named = (ckpt.plan(*wide(2), "20GiB", target="24GB", optimizer=name) for name in (None, "adamw"))
    assert ("No optimizer is counted" in str(plan), "optimizer" in str(named)) == (True, False)
    assert "a peak of 4." in str(plan) and plan.describe() in str(plan)
    assert f"{plan}" == plan.name == str(plan).split()[0]


def test_figures_in_doubt_give_no_advice(tmp_path):
    (script := tmp_path / "train.sh").write_text(f"python sft.py --model {commands.config_file(tmp_path)} --use_qlora")
    reports = commands.output_of(f"estimate @{script} --target 800MiB --policy full")["reports"]
    assert [(report["fits"], report["findings"]) for report in reports] == [("unknown", [])]


@pytest.mark.parametrize("report_on", [ckpt.estimate, ckpt.measure])
def test_chunk_loss_is_advised_only_for_a_cross_entropy(report_on):
    model, ids = budgets.Run(layers=2, config={"vocab_size": 4096}).build(), torch.full((2, 128), 5)

    def advice(step):
        report = report_on(ckpt.apply(model, "full"), step)
        return next(finding.message for finding in report.findings if finding.code == "logits-dominate")

    assert "with ckpt.chunk_loss" in advice(lambda model: model(ids, labels=ids).loss)
    assert "chunk_loss cannot help" in advice(lambda model: model(ids).logits.log_softmax(-1).exp().square().sum())


def test_trl_sft_holds_no_logits(tmp_path):
    flags = f"--model_name_or_path {commands.config_file(tmp_path, vocab_size=65536)} --max_length 512"
    peaks = []
    for program in ("trl sft", "python train.py"):
        (script := tmp_path / "train.sh").write_text(f"{program} {flags}")
        peaks += [commands.output_of(f"estimate @{script} --policy full")["reports"][0]["at_peak"].get("logits", 0)]
    assert peaks[0] == 0 < 8 * 512 * 65536 * 4 < peaks[1]


@pytest.mark.parametrize(
    ("name", "gigabytes"),
    [("RTX 3090", 24), ("4080", 16), ("NVIDIA GeForce RTX 5090", 32), ("L4", 24), ("a10", 24), ("NVIDIA L40S", 48)],
)
def test_the_cards_that_people_rent_and_own(name, gigabytes):
    assert 0.85 * gigabytes * GIB < ckpt.estimate(*wide(2), target=name).limit < gigabytes * GIB


def test_what_another_model_keeps_for_its_backward_is_not_read():
    waiting, x = ckpt.apply(Net(), "selective")(toys.batch()), toys.batch()
    assert ckpt.estimate(Net(), lambda model: model(x).sum(), optimizer="adamw").others == x.nbytes
    waiting.sum().backward()
