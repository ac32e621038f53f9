"""Small language models, and training them on changing batches while the allocator is read."""

import contextlib
import dataclasses

import peft
import torch
import transformers as hf

from ckpt.memory.meter import Meter
from ckpt.memory.optimizers import optimizer_maker

VOCABULARY = 64
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "autocast": torch.float32}


@dataclasses.dataclass
class Run:
    family: str = "llama"
    layers: int = 4
    hidden: int = 32
    rows: int = 2
    tokens: int = 128
    precision: str = "fp32"
    lora: bool = False
    optimizer: str | None = None
    accumulate: bool = False
    config: dict = dataclasses.field(default_factory=dict)

    def build(self):
        sizes = {"hidden_size": self.hidden, "num_hidden_layers": self.layers, "num_attention_heads": 4}
        sizes |= {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "use_cache": False}
        if self.family != "gpt2":
            sizes |= {"intermediate_size": 3 * self.hidden}
        if self.family not in ("gpt2", "bert"):
            sizes |= {"num_key_value_heads": 2, "head_dim": self.hidden // 4}
        config = hf.AutoConfig.for_model(self.family, **sizes | self.config)
        head = hf.AutoModelForMaskedLM if self.family == "bert" else hf.AutoModelForCausalLM
        model = head.from_config(config).to(DTYPES[self.precision]).train()
        if self.lora:
            targets = ["q_proj", "v_proj"] if self.family == "mixtral" else "all-linear"
            adapters = peft.LoraConfig(r=4, target_modules=targets, fan_in_fan_out=self.family == "gpt2")
            model = peft.get_peft_model(model, adapters)
        return model

    def batch(self, rows=None, tokens=None, padding=0, left=False):
        """`padding` is how many tokens of the last row are padding."""
        ids = torch.randint(3, VOCABULARY, (rows or self.rows, tokens or self.tokens))
        if padding:
            ids[-1, slice(padding) if left else slice(-padding, None)] = 0
        return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": ids.masked_fill(ids == 0, -100)}

    def step(self, batch):
        def step(model):
            with torch.autocast("cpu", torch.bfloat16, enabled=self.precision == "autocast"):
                return model(**batch).loss

        return step

    @property
    def options(self):
        return {"optimizer": self.optimizer, "accumulate": self.accumulate}


def peaks_of(model, steps, optimizer=None, accumulate=False):
    """The allocator's peak in each step of one training run, with the weights and all that steps leave."""
    weights = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    model.zero_grad()
    with (meter := Meter(torch.device("cpu"))) as mark:
        stepper = optimizer_maker(optimizer)(trained) if optimizer else None
        for number, step in enumerate(steps):
            step(model).backward()
            if stepper is not None:
                stepper.step()
            model.zero_grad(set_to_none=not accumulate)
            mark(str(number))
    model.zero_grad()
    return [weights + reading.peak for reading in meter.readings.values()]


def after(change, step):
    """A step that first changes the model."""
    return lambda model: (change(model), step(model))[1]


def layers_of(model):
    return max((module for module in model.modules() if isinstance(module, torch.nn.ModuleList)), key=len)


def change_scalars(model):
    for module in model.modules():
        for name in ("scaling", "eps", "variance_epsilon"):
            if type(getattr(module, name, None)) is float:
                setattr(module, name, 1.25 * getattr(module, name))


def add_logging(model, kinds=torch.nn.Module):
    """Hooks that note the size of what each module inside a layer returns."""
    notes = []

    def note(module, args, output):
        with contextlib.suppress(AttributeError):
            notes.append((output[0] if isinstance(output, tuple) else output).detach().norm().item())

    for module in layers_of(model).modules():
        if isinstance(module, kinds):
            module.register_forward_hook(note)
    return notes


def skew_routing(model, busy, strength=1e3):
    """The routers come to favour these experts, as a bias would make them."""

    def favour(router, args, output):
        logits, weights, _ = output
        bias = torch.zeros(logits.shape[-1]).index_fill(0, torch.tensor(busy), strength)
        with torch.no_grad():
            chosen = (logits / logits.std() + bias).topk(weights.shape[-1]).indices
        return logits, weights, chosen

    for name, module in model.named_modules():
        if name.endswith(".gate"):
            module.register_forward_hook(favour)
