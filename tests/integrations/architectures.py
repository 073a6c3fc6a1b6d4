"""A tiny random model of each architecture that transformers builds for text, images or sound."""

import inspect
import re

import torch
from transformers import CONFIG_MAPPING, AutoModel, PreTrainedConfig
from transformers.models.auto import modeling_auto

from tests.integrations.models import VOCABULARY

# An architecture is built for the first of these that it has.
_TEXT_TASKS = ["MASKED_LM", "CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "SEQUENCE_CLASSIFICATION"]
_TASK_OF = {
    name: task for task in reversed(_TEXT_TASKS) for name in getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES")
}
# Text stacks that are only parts of other models.
_PARTS = [name for name in modeling_auto.MODEL_MAPPING_NAMES if name.endswith(("_text", "_text_model"))]
ARCHITECTURES = sorted({*_TASK_OF, *_PARTS})
_OTHER_TASKS = ["IMAGE_CLASSIFICATION", "AUDIO_CLASSIFICATION", "SPEECH_SEQ_2_SEQ"]
_OTHERS = {name for task in _OTHER_TASKS for name in getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES")}
# timm's models come from another package.
IMAGES_AND_SOUND = sorted(_OTHERS - {*ARCHITECTURES, "timm_wrapper"})

LAYERS, MOST_PARAMETERS = 3, 60_000_000
# By the names that configurations give them.
_SIZES = {
    64: "hidden_size d_model n_embd dim emb_dim embed_dim embedding_size embedding_dim word_embed_proj_dim "
    "intermediate_size ffn_dim d_ff n_inner hidden_dim ffn_hidden_size encoder_ffn_dim decoder_ffn_dim dff "
    "intermediate_size_mlp dense_intermediate_size lru_width d_inner d_embed pooler_hidden_size mamba_d_ssm",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "moe_shared_expert_intermediate_size kv_lora_rank q_lora_rank o_lora_rank",
    16: "head_dim d_kv d_head kv_channels v_head_dim global_head_dim swa_head_dim attention_head_dim mamba_d_state "
    "linear_key_head_dim linear_value_head_dim hidden_size_per_layer_input ssm_state_size chunk_size mamba_chunk_size",
    8: "qk_nope_head_dim qk_rope_head_dim rotary_dim mamba_n_heads sliding_window local_attention",
    4: "num_attention_heads num_key_value_heads n_head n_heads num_heads encoder_attention_heads "
    "decoder_attention_heads attention_heads num_experts num_local_experts n_routed_experts moe_num_experts "
    "linear_num_key_heads linear_num_value_heads",
    2: "num_experts_per_tok moe_topk moe_k top_k_experts",
    1: "n_group topk_group first_k_dense_replace",
    0: "num_kv_shared_layers",
    LAYERS: "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers depth",
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
}
_SIZE_OF = {name: size for size, names in _SIZES.items() for name in names.split()}
_MULTIMODAL_ROPE = re.compile("_vl|glm4v|glm_ocr|glm_image|omni|qwen3_5|qwen4|cosmos")
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_INDEXER = {"n_heads": 2, "kv_heads": 1, "head_dim": 16, "budget": 8, "compress_ratio": 2}
_SETTINGS = {
    "bamba": {"attn_layer_indices": [1], "mamba_d_head": 16},
    "blt": {"encoder_hash_byte_group_vocab": 101},
    "canine": {"downsampling_rate": 1, "num_hash_buckets": 64},
    "chameleon": {"vocabulary_map": {"<image>": 95}},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE | {"mrope_section": [3, 3, 2]}}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}, "ffn_config": {"ffn_hidden_size": 64}},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense"] * LAYERS},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 1, "n_output_layers": 1},
    "dots1": {"n_shared_experts": 1},
    "ernie4_5_vl_moe_text": {"rope_parameters": _ROPE | {"mrope_section": [3, 3, 2]}},
    "funnel": {"block_sizes": [2]},
    "gemma4_text": {"global_head_dim": 16},
    "gemma4_unified_text": {"global_head_dim": 16},
    "glm5_next_text": {"qk_rope_head_dim": 0},
    "gpt_neo": {"attention_types": [[["global", "local", "global"], 1]]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention", "mamba"]},
    "hy_v4_vl_text": {"rope_parameters": _ROPE | {"mrope_section": [2, 1, 1]}},
    "jamba": {"attn_layer_offset": 1, "attn_layer_period": 2},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention", "conv"]},
    "lilt": {"hidden_size": 96},
    "longcat_flash": {"head_dim": 8},
    "luke": {"entity_vocab_size": 8},
    "m2m_100": {"encoder_layerdrop": 0.0, "decoder_layerdrop": 0.0},
    "mamba2": {"num_heads": 8, "n_groups": 1},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "mobilebert": {"trigram_input": False, "normalization_type": "layer_norm"},  # no convolution, and sane scores
    "perceiver": {"d_latents": 64, "num_self_attends_per_block": 1, "max_position_embeddings": 64},
    "qwen4_exp_text": {f"indexer_{name}": size for name, size in _INDEXER.items()},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"]},
    "step3p5": {"sliding_window": 8},
    "xlstm": {"qk_dim_factor": 1.0},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers_block_type": ["hybrid", "mamba", "hybrid"]},
    "zaya": {"num_experts_per_tok": 1},
}


def _fitting(config, name, value):
    if isinstance(value, PreTrainedConfig):
        return _shrunk(value)
    if name in _SIZE_OF and (type(value) is int or (value is None and not name.endswith(("window", "rank")))):
        return _SIZE_OF[name]
    if name.endswith("_token_id") and type(value) is int and value >= VOCABULARY:
        return 0 if name == "pad_token_id" else VOCABULARY - 1
    if isinstance(value, list | tuple) and 1 < len(value) == getattr(config, "num_hidden_layers", None):
        kinds = [kind for index, kind in enumerate(value) if kind not in value[:index]]
        return (kinds * LAYERS)[:LAYERS]
    if name == "rope_parameters" and value and "rope_theta" in value and _MULTIMODAL_ROPE.search(config.model_type):
        pairs = int(8 * value.get("partial_rotary_factor", 1))
        return value | {"mrope_section": [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3]}
    return value


def _shrunk(default):
    """Built anew from the settings that change, so that the sizes which follow from them are worked out again."""
    accepted = inspect.signature(type(default).__init__).parameters
    fitting = {name: _fitting(default, name, value) for name, value in vars(default).items() if name in accepted}
    settings = {name: value for name, value in fitting.items() if value is not vars(default)[name]}
    if "qk_rope_head_dim" in settings:
        settings.pop("head_dim", None)
    settings = {name: each.to_dict() if isinstance(each, PreTrainedConfig) else each for name, each in settings.items()}
    return type(default)(**settings | _SETTINGS.get(default.model_type, {}))


def tiny_model(name):
    """With eager attention, and weights large enough for a wrong mask to show."""
    config = _shrunk(CONFIG_MAPPING[name]())
    task = _TASK_OF.get(name)
    mapping = AutoModel._model_mapping if task is None else getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING")
    model_type = mapping[type(config)]
    if model_type.config_class is type(config.get_text_config()):  # the text model of a multimodal architecture
        config = config.get_text_config()

    def build():
        return model_type._from_config(config, attn_implementation="eager", experts_implementation="eager")

    with torch.device("meta"):
        if (count := sum(parameter.numel() for parameter in build().parameters())) > MOST_PARAMETERS:
            raise ValueError(f"it still has {count} parameters")
    model = build().float().eval()
    for parameter in model.parameters():
        if parameter.dim() >= 2 and parameter.is_floating_point():
            torch.nn.init.normal_(parameter, std=0.15)
    return model


def with_our_attention(eager):
    """As from_pretrained gives it: set_attn_implementation passes over models that have an attention of their own."""
    model = type(eager)._from_config(
        eager.config.from_dict(eager.config.to_dict()), attn_implementation="tilewright", experts_implementation="eager"
    )
    model.load_state_dict(eager.state_dict())
    return model.float().eval()


def is_multimodal(name):
    """Such a model may need images or sound. Its text model is an architecture of its own."""
    return bool(CONFIG_MAPPING[name].sub_configs) or name.startswith(("layoutlmv", "speech_to", "udop", "voxtral"))


def mixes_outside_attention(model):
    """Recurrent and convolutional layers. transformers does not tell them where a packed sequence ends."""
    return any(isinstance(layer, torch.nn.Conv1d) or "Lightning" in type(layer).__name__ for layer in model.modules())
