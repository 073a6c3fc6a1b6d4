"""PEFT's LoRA on a ternary model, against the dense model with the same weights."""

import pytest
import torch

from tests.generation.files import hybrid
from tests.gguf_files.models import VOCABULARY, small_model
from tests.gguf_files.writer import write
from tilewright.integrations.gguf import from_gguf
from tilewright.nn import TernaryLinear

peft = pytest.importorskip("peft")


def adapted(model, targets="all-linear", **options):
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig("CAUSAL_LM", r=4, target_modules=targets, **options))


def train(model, ids, steps=6):
    optimizer, losses = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], 0.02), []
    for _ in range(steps):
        optimizer.zero_grad()
        (loss := model.train()(input_ids=ids, labels=ids).loss).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize("targets", ["all-linear", ["q_proj", "down_proj"]], ids=str)
def test_it_trains_as_on_the_dense_model(tmp_path, device, targets):
    dense, keys, tensors = small_model("qwen3")
    ternary = from_gguf(write(tmp_path / "model.gguf", keys, tensors), device, torch.float32)
    ids = torch.randint(VOCABULARY, (2, 19))
    losses = train(adapted(ternary, targets), ids.to(device))
    assert losses == pytest.approx(train(adapted(dense, targets), ids), rel=1e-3) and losses[-1] < losses[0]


@pytest.mark.parametrize("architecture", ["llama", "qwen35"])
def test_it_saves_and_loads(tmp_path, device, architecture):
    path = tmp_path / "model.gguf"
    if architecture == "llama":
        write(path, *small_model(architecture, tied=True, rotated=lambda name: True)[1:])
    else:
        hybrid(rotated=True).write(path)
    model = adapted(from_gguf(path, device))
    ids = torch.randint(model.config.vocab_size, (2, 19), device=device)
    model.gradient_checkpointing_enable()
    losses = train(model, ids)
    model.eval().save_pretrained(tmp_path / "adapter")
    loaded = peft.PeftModel.from_pretrained(from_gguf(path, device), tmp_path / "adapter")
    assert losses[-1] < losses[0] and torch.equal(loaded(ids).logits, model(ids).logits)
    assert torch.equal(*(each.generate(input_ids=ids, max_new_tokens=3, do_sample=False) for each in (loaded, model)))
    with loaded.disable_adapter():
        assert torch.equal(loaded(ids).logits, from_gguf(path, device)(ids).logits)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: adapted(model, ["0"]).merge_and_unload(),
        lambda model: adapted(model, ["0"]).merge_and_unload(safe_merge=True),
        lambda model: adapted(model, ["0"], use_dora=True),
        lambda model: torch.nn.init.normal_(model[0].weight),
    ],
    ids=["merge", "safe merge", "DoRA", "init"],
)
def test_what_needs_the_weights_values_is_refused(change):
    model = torch.nn.Sequential(TernaryLinear.from_dense(torch.nn.Linear(128, 8)))
    model.prepare_inputs_for_generation = None
    with pytest.raises(RuntimeError, match="a TernaryLinear's weight is packed"):
        change(model)
