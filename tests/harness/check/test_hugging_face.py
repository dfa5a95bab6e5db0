"""`hf:` makes inputs and a mesh for each kind of model. The configurations are small, and the weights random."""

import json

import pytest

from commands import with_json
from rankwise import UsageError
from rankwise.models.hugging_face import hugging_face_case
from rankwise.parity.defaults import with_default_mesh
from rankwise.records.recipe import Recipe

TEXT = {"vocab_size": 64, "hidden_size": 36, "intermediate_size": 48, "num_hidden_layers": 3}
CONFIGS = {
    "LlamaForCausalLM": {"model_type": "llama", **TEXT, "num_attention_heads": 9, "num_key_value_heads": 3},
    "Qwen3MoeForCausalLM": {"model_type": "qwen3_moe", **TEXT, "num_attention_heads": 2, "num_key_value_heads": 2}
    | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "T5ForConditionalGeneration": {"model_type": "t5", "vocab_size": 64, "d_model": 16, "d_kv": 8, "d_ff": 24}
    | {"num_layers": 3, "num_heads": 2},
    "WhisperForConditionalGeneration": {"model_type": "whisper", "d_model": 12, "num_mel_bins": 8}
    | {"encoder_ffn_dim": 16, "decoder_ffn_dim": 16, "max_source_positions": 20},
    "ResNetForImageClassification": {
        "model_type": "resnet",
        "embedding_size": 8,
        "hidden_sizes": [8, 16],
        "depths": [2, 3],
    },
}


VISION = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
LANGUAGE = TEXT | {"hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
WITH_IMAGES = {
    "LlavaForConditionalGeneration": {"model_type": "llava", "image_token_index": 63, "text_config": LANGUAGE}
    | {"vision_config": VISION | {"image_size": 16, "patch_size": 8}},
    "Gemma3ForConditionalGeneration": {"model_type": "gemma3", "image_token_index": 63, "text_config": LANGUAGE}
    | {"vision_config": VISION | {"image_size": 16, "patch_size": 4}, "mm_tokens_per_image": 4},
    "Qwen2VLForConditionalGeneration": {"model_type": "qwen2_vl", "image_token_id": 63, "video_token_id": 62}
    | {"text_config": LANGUAGE | {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3]}}}
    | {"vision_config": {"depth": 2, "embed_dim": 16, "hidden_size": 32, "num_heads": 2, "patch_size": 4}},
}


@pytest.mark.parametrize("architecture", WITH_IMAGES)
def test_a_vision_tower_gets_images_and_no_part_has_a_cache(tmp_path, architecture):
    (tmp_path / "config.json").write_text(json.dumps(WITH_IMAGES[architecture] | {"architectures": [architecture]}))
    case = hugging_face_case(str(tmp_path), None)
    model, (call, *_) = case.new_model(), case.new_calls(0)
    output = model(**call)
    assert (output.past_key_values, model.config.text_config.use_cache) == (None, False)
    output.logits.sum().backward()
    assert any(each.grad is not None for name, each in model.named_parameters() if "vis" in name)


def folder_of(tmp_path, architecture):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS[architecture] | {"architectures": [architecture]}))
    return str(tmp_path)


@pytest.mark.parametrize("architecture", CONFIGS)
def test_inputs_fit_and_layers_cut_every_stack(tmp_path, architecture):
    whole, case = (hugging_face_case(folder_of(tmp_path, architecture), layers) for layers in (None, 1))
    model = case.new_model()
    assert all(model(**call).logits.isfinite().all() for call in case.new_calls(0))
    later_layers = [name for name, _ in model.named_modules() if name.endswith(("layers.1", "block.1"))]
    assert later_layers == []
    assert len(list(model.parameters())) < len(list(whole.new_model().parameters()))
    assert str(with_default_mesh(case, Recipe()).mesh) == ("dp=2,tp=2" if "Qwen3" in architecture else "dp=2")


def test_a_tp_degree_that_the_heads_do_not_allow_is_refused_at_once(tmp_path):
    case = hugging_face_case(folder_of(tmp_path, "LlamaForCausalLM"), 1)
    with pytest.raises(UsageError, match="tp=2 does not divide the model's 9 heads"):
        with_default_mesh(case, Recipe.of(mesh="tp=2"))
    assert with_default_mesh(case, Recipe.of(mesh="tp=3")).shape.world_size == 3


@pytest.mark.periodic
@pytest.mark.parametrize("architecture", CONFIGS)
def test_each_kind_of_model_passes(tmp_path, architecture):
    flags = ["--layers=1", "--ac=none", "--dynamic=off", "--backend=aot_eager", "--calls=1"]
    done, verdict = with_json(tmp_path, "check", f"hf:{folder_of(tmp_path, architecture)}", *flags)
    assert verdict["verdict"] == "pass", done.stdout


DENSE = {"vocab_size": 128, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "pad_token_id": 0}
DENSE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
ROUTED = DENSE | {"num_experts_per_tok": 2}
# The table in docs/check.md.
CURRENT = {
    "LlamaForCausalLM": {"model_type": "llama", **DENSE, "tie_word_embeddings": True},
    "Qwen3ForCausalLM": {"model_type": "qwen3", **DENSE},
    "Gemma3ForCausalLM": {"model_type": "gemma3_text", **DENSE},
    "Phi3ForCausalLM": {"model_type": "phi3", **DENSE},
    "Qwen3MoeForCausalLM": {"model_type": "qwen3_moe", **ROUTED, "num_experts": 4, "moe_intermediate_size": 16},
    "MixtralForCausalLM": {"model_type": "mixtral", **ROUTED, "num_local_experts": 4},
    "GptOssForCausalLM": {"model_type": "gpt_oss", **ROUTED, "num_local_experts": 4},
    "DeepseekV3ForCausalLM": {"model_type": "deepseek_v3", **ROUTED, "num_key_value_heads": 4, "n_routed_experts": 4}
    | {"moe_intermediate_size": 16, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
    | {"kv_lora_rank": 8, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8},
    **{name: WITH_IMAGES[name] for name in ("LlavaForConditionalGeneration", "Qwen2VLForConditionalGeneration")},
}


def own_plan(architecture, mesh="dp=2,tp=2"):
    return pytest.param(architecture, mesh, marks=() if architecture == "Qwen3ForCausalLM" else pytest.mark.periodic)


@pytest.mark.parametrize(
    ("architecture", "mesh"), [*map(own_plan, CURRENT), own_plan("Qwen3MoeForCausalLM", "ep=2,tp=2")]
)
def test_a_models_own_plan(command, tmp_path, architecture, mesh):
    (tmp_path / "config.json").write_text(json.dumps(CURRENT[architecture] | {"architectures": [architecture]}))
    flags = ["--compile-scope=inner", "--dynamic=off", "--backend=aot_eager", "--calls=1"]
    status, text = command("", "check", f"hf:{tmp_path}", f"--mesh={mesh}", *flags)
    assert (status, "parameters are DTensors on" in text) == (0, True), text
