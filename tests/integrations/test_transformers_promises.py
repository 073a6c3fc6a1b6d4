"""The transformers back end under torch.compile, autocast and CUDA graphs, and how often it waits for the device."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from transformers import CompileConfig, StaticCache

from tests.helpers.promises import assert_replays_in_graph
from tests.integrations.models import (
    assert_matches_eager,
    build,
    cache_argument,
    packed_positions,
    padding_mask,
    random_tokens,
    with_eager_attention,
)

LENGTH = 40
ENDS = [[(0, 7)], [(31, LENGTH)]]
PACKED = [[15, 25], [LENGTH]]


class HostReads(TorchFunctionMode):
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function.__name__ in ("item", "tolist", "nonzero", "cpu", "__bool__", "__int__", "__index__")
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("given", ["padding", "holes", "position_ids", "cu_seq_lens", "static cache"])
def test_more_layers_read_no_more_values_on_the_host(device, given):
    def reads(layers):
        model, bounds = build("llama", device, num_hidden_layers=layers), torch.tensor([0, 15, 80], device=device)
        mask = padding_mask(LENGTH, [[(3, 7)], []] if given == "holes" else ENDS, device)
        inputs = {
            "position_ids": {"position_ids": packed_positions(PACKED, device)},
            "cu_seq_lens": {"cu_seq_lens_q": bounds, "max_length_q": bounds.diff().max()},
            "static cache": {"attention_mask": mask, **cache_argument(model, StaticCache(model.config, 64))},
        }.get(given, {"attention_mask": mask})
        tokens = random_tokens(2, LENGTH, device)
        with torch.no_grad(), HostReads() as mode:
            model(input_ids=tokens, **inputs)
        return mode.count

    assert reads(1) == reads(3)


def compiled(model):
    torch.compiler.reset()
    return torch.compile(model, fullgraph=True, backend="eager")


@pytest.mark.parametrize("given", ["nothing", "padding", "cu_seq_lens"])
def test_compiles_to_one_graph(given):
    model, tokens = build("gemma2"), random_tokens(2, LENGTH)
    inputs = {
        "nothing": {},
        "padding": {"attention_mask": padding_mask(LENGTH, ENDS)},
        "cu_seq_lens": {"position_ids": packed_positions(PACKED), "cu_seq_lens_q": torch.tensor([0, 15, 40, 80])},
    }[given]
    real = inputs.get("attention_mask", tokens).bool()

    def run(model):
        return {"logits": model(input_ids=tokens, use_cache=False, **inputs).logits[real]}

    assert_matches_eager(model, lambda model: run(compiled(model)), run)


@pytest.mark.filterwarnings("error:tilewright has no kernel")
def test_a_compiled_checkpoint_hands_the_mask_on_as_it_is():
    """GPT-2 passes it to its layers by position."""
    model, tokens = build("gpt2", attn_pdrop=0.0, resid_pdrop=0.0, embd_pdrop=0.0).train(), random_tokens(2, LENGTH)
    (getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable)()
    inputs = {"position_ids": packed_positions(PACKED), "use_cache": False}
    torch.testing.assert_close(compiled(model)(tokens, **inputs).logits, model(tokens, **inputs).logits)


def test_a_compiled_model_refuses_padding_holes():
    model, holes = compiled(build("llama", num_hidden_layers=1)), padding_mask(LENGTH, [[(3, 7)], []])
    with pytest.raises(RuntimeError, match=r"^tilewright attention does not support padding holes.* in a compiled"):
        model(input_ids=random_tokens(2, LENGTH), attention_mask=holes, use_cache=False)


def test_other_padding_does_not_recompile_the_steps_of_generate():
    model, tokens, graphs = build("mistral", num_hidden_layers=1), random_tokens(2, 20), []
    eager = with_eager_attention(model)
    config = CompileConfig(fullgraph=True, mode=None, backend=lambda graph, _: graphs.append(graph) or graph)
    config._compile_all_devices = True
    torch.compiler.reset()

    def graphs_after(padding):
        inputs = {"attention_mask": padding_mask(20, [[], [(0, padding)]]), "max_new_tokens": 12}
        generated = model.generate(tokens, **inputs, cache_implementation="static", compile_config=config)
        assert torch.equal(generated, eager.generate(tokens, **inputs))
        return len(graphs)

    assert 0 < graphs_after(15) == graphs_after(2)


def test_autocast(device):
    model, tokens = build("llama", device).float(), random_tokens(2, LENGTH, device)
    eager = with_eager_attention(model)
    exact = eager(tokens).logits
    with torch.autocast(device.type, torch.bfloat16):
        assert (model(tokens).logits - exact).norm() <= 2 * (eager(tokens).logits - exact).norm()


@torch.no_grad()
def test_replays_in_a_cuda_graph_with_other_padding(gpu):
    model, tokens, mask = build("mistral", gpu), random_tokens(2, LENGTH, gpu), padding_mask(LENGTH, ENDS, gpu)

    def pad_more():
        mask[0, int(mask[0].argmax())] = 0

    assert_replays_in_graph(lambda: [model(input_ids=tokens, attention_mask=mask, use_cache=False).logits], pad_more)
