import json
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from editing import ABSENT, golden_copy, set_key, tensors_of
from helpers import GOLDEN, MICRO, cli, largest_difference, logits_of, refusal
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from test_full_size import SHAPES, SIZES

import gepard_train
from gepard_train import GepardError
from gepard_train.export import agreement, rules, verify
from gepard_train.export.contents import find_contents
from gepard_train.model.config import CompressorConfig
from gepard_train.model.gepard import Gepard
from gepard_train.settings import flattened

BACKBONE, GEPARD, WEIGHTS = "config.json", "gepard_config.json", "model.safetensors"
HEADS = json.loads((GOLDEN / "checkpoint" / GEPARD).read_text())["audio_heads"]
BREAKS = [
    ("rotary-factor", BACKBONE, "partial_rotary_factor", ABSENT),
    ("rotary-factor", BACKBONE, "rope_parameters.partial_rotary_factor", ABSENT),
    ("rotary-factor", BACKBONE, "partial_rotary_factor", 0.25),
    ("same-backbone", BACKBONE, "rope_parameters.rope_theta", 10_000.0),
    ("complete-weights", WEIGHTS, "model.layers.1.self_attn.k_proj.weight", ABSENT),
    ("complete-weights", WEIGHTS, "audio_embed_scale", ABSENT),
    ("complete-weights", WEIGHTS, "ref_compressor.queries", ABSENT),
    ("complete-weights", WEIGHTS, "codebook_heads.31.bias", torch.zeros(7)),
    ("text-repetition", GEPARD, "text_repetition.enabled", ABSENT),
    ("text-repetition", GEPARD, "text_repetition", ABSENT),
    ("text-repetition", GEPARD, "text_repetition.enabled", "false"),
    ("text-repetition", GEPARD, "text_repetition.apply_below", "13"),
    ("no-mrope", BACKBONE, "rope_parameters.mrope_section", [11, 11, 10]),
    ("no-mrope", BACKBONE, "mrope_interleaved", True),
    ("null-prefix", WEIGHTS, "null_prefix", ABSENT),
    ("null-prefix", WEIGHTS, "null_prefix", torch.zeros(0, 64)),
    ("null-prefix", GEPARD, "voice_cloning.enabled", False),
    ("null-prefix", GEPARD, "voice_cloning", {"enabled": False, "compressor": {"num_queries": 0}}),
    ("no-unknown-tensors", WEIGHTS, "speaker_head.weight", torch.zeros(2)),
    ("tokeniser-length", GEPARD, "special_tokens.tokeniser_length", ABSENT),
    ("tokeniser-length", GEPARD, "special_tokens.tokeniser_length", 505),
    ("head-names", GEPARD, "audio_heads", {name.replace("audio_", "audio"): n for name, n in HEADS.items()}),
    ("head-names", GEPARD, "audio_heads.level_audio_0", 7),
    ("head-names", GEPARD, "audio_heads.level_audio_5", 8),
    ("token-ids", GEPARD, "special_tokens.tokeniser_length", 400),
    ("token-ids", GEPARD, "special_tokens.start_of_speech", 486),
    ("backbone", BACKBONE, "layer_types", ["full_attention", "linear_attention"]),
    ("backbone", BACKBONE, "hidden_size", "64"),
    ("finite-weights", WEIGHTS, "stop_head.bias", torch.tensor([torch.nan])),
    ("finite-weights", WEIGHTS, "stop_head.bias", torch.tensor([torch.inf], dtype=torch.bfloat16)),
    ("finite-weights", WEIGHTS, "stop_head.bias", torch.tensor([1], dtype=torch.int8)),
    ("codec", GEPARD, "codec.codec_id", ABSENT),
    ("codec", GEPARD, "codec.sample_rate", 24_000),
]


def broken(file, key, value):
    folder = golden_copy()
    if file != WEIGHTS:
        set_key(folder / file, key, value)
        return folder
    with tensors_of(folder) as tensors:
        tensors[key] = value
        if value is ABSENT:
            del tensors[key]
    return folder


def rules_named(checkpoint):
    return set(re.findall(r"\[([a-z-]+)\]", refusal("verify", checkpoint=checkpoint)))


@pytest.mark.parametrize(("rule", "file", "key", "value"), BREAKS, ids=[f"{case[0]}:{case[2]}" for case in BREAKS])
def test_a_broken_rule_is_named_and_no_other(rule, file, key, value):
    assert rules_named(broken(file, key, value)) == {rule}


@pytest.mark.parametrize(
    ("file", "key", "value", "named"),
    [
        (BACKBONE, "rope_parameters.rope_theta", 10_000.0, "rope_theta is 10000.0 and 10000000.0"),
        (BACKBONE, "rope_parameters", ABSENT, "rope_theta is 10000.0 and 10000000.0"),
        (BACKBONE, "rope_parameters.partial_rotary_factor", 0.25, "partial_rotary_factor is 0.25 and 1.0"),
        (GEPARD, "backbone_config.rope_parameters.partial_rotary_factor", 0.25, "factor is 1.0 and 0.25"),
        (GEPARD, "backbone_config.rms_norm_eps", 1e-5, "rms_norm_eps is 1e-06 and 1e-05"),
        (GEPARD, "backbone_config.hidden_act", "gelu", "hidden_act is silu and gelu"),
    ],
)
def test_two_configs_that_describe_different_models_are_refused(file, key, value, named):
    with pytest.raises(GepardError, match=named):
        gepard_train.load(broken(file, key, value), "cpu")


def test_the_published_configs_differences_change_nothing():
    folder = broken(GEPARD, "backbone_config.rope_parameters.mrope_section", [11, 11, 10])
    set_key(folder / GEPARD, "backbone_config.rope_parameters.mrope_interleaved", True)
    set_key(folder / BACKBONE, "rope_parameters.rope_theta", 10_000_000)
    set_key(folder / BACKBONE, "rms_norm_eps", ABSENT)
    cli("verify", checkpoint=folder)
    ours, plain = (gepard_train.load(one, "cpu").model for one in (folder, GOLDEN / "checkpoint"))
    # Upstream builds the backbone from the copy.
    copied = json.loads((folder / GEPARD).read_text())["backbone_config"]
    theirs = Gepard(replace(ours.config, backbone=copied), ours.tokenizer)
    theirs.load_state_dict(ours.state_dict(), strict=False)
    assert torch.equal(logits_of(ours), logits_of(plain)) and torch.equal(logits_of(ours), logits_of(theirs))


def test_what_is_not_a_whole_checkpoint_is_named(pretrained):
    assert rules_named(pretrained / "checkpoint-80") == {"merged"}
    folder = golden_copy()
    shutil.copy(folder / WEIGHTS, folder / "backup.safetensors")
    assert rules_named(folder) == {"no-unknown-tensors"}
    (folder / f"{WEIGHTS}.index.json").write_text('{"weight_map": {"null_prefix": "model-00001.safetensors"}}')
    assert "sends vLLM to other files" in refusal("verify", checkpoint=folder)
    (folder / GEPARD).write_text((folder / GEPARD).read_text(), encoding="utf-8-sig")
    assert "byte order mark" in refusal("verify", checkpoint=folder)
    (folder / "tokenizer.json").unlink()
    assert rules_named(folder) == {"files"}
    (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:-1])
    assert "cut off" in refusal("verify", checkpoint=folder)


def test_the_quirks_of_published_checkpoints_pass_without_torch():
    folder = golden_copy()
    with tensors_of(folder) as tensors:
        tensors |= {name: tensors[name].reshape(()) for name in ("audio_embed_scale", "ref_compressor.output_scale")}
        tensors |= {"aligner.weight": torch.zeros(2), "mtp.steps": torch.tensor([3])}
    set_key(folder / GEPARD, "audio_heads", dict(sorted(HEADS.items())))
    set_key(folder / GEPARD, "an_extra_key", 1)
    (folder / "optimizer.pt").write_text("stray")
    script = "import sys; from gepard_train.commands.cli import main; main(); assert 'torch' not in sys.modules"
    said = subprocess.check_output([sys.executable, "-c", script, "verify", f"checkpoint={folder}"], text=True)
    assert "passes all 15 rules" in said


def test_the_expected_tensors_are_the_published_ones():
    backbone = json.loads((GOLDEN / "checkpoint" / BACKBONE).read_text()) | SIZES
    expected = rules.backbone_shapes(backbone) | rules.audio_shapes(1_024, 32)
    expected |= rules.compressor_shapes(1_024, CompressorConfig()) | {"null_prefix": (8, 1_024)}
    assert expected == {name: tuple(shape) for name, shape in SHAPES.items() if not name.startswith("supcon_head.")}


def test_the_serving_command_takes_any_path_and_the_cautions_are_told(capsys):
    folder = golden_copy("it's $HOME; é")
    set_key(folder / GEPARD, "gepard_train", {"format_version": 1, "language": "ar"})
    set_key(folder / BACKBONE, "max_position_embeddings", 512)
    cli("verify", checkpoint=folder)
    said = capsys.readouterr().out
    words = shlex.split(said.splitlines()[-1].partition(" --deploy-config ")[0])
    assert words[:4] == ["vllm", "serve", str(folder.absolute()), "--omni"] and words[-2:] == ["--max-model-len", "512"]
    assert said.endswith('/deploy/gepard.yaml"\n') and "Begin every text with 'ar: '" in said


def test_a_codec_that_omni_cannot_load_is_told(pretrained, capsys):
    cli("verify", checkpoint=pretrained)
    said = capsys.readouterr().out
    assert "built-in codec, which vLLM-Omni cannot decode" in said and "vllm serve" not in said
    cli("verify", checkpoint=broken(GEPARD, "codec.codec_id", "/models/nano.nemo"))
    assert "codec=" in capsys.readouterr().out
    cli("merge", checkpoint="checkpoint", codec="nanocodec", out="named")
    assert "vllm serve" in capsys.readouterr().out


def test_every_export_is_verified(corpus, capsys):
    folder = broken(BACKBONE, "rope_parameters.mrope_section", [11, 11, 10])
    set_key(folder / BACKBONE, "partial_rotary_factor", ABSENT)
    cli("merge", checkpoint=folder, out="repaired")
    cli("verify", checkpoint="repaired")
    assert largest_difference("repaired", folder) == 0
    set_key(folder / GEPARD, "special_tokens.tokeniser_length", 505)
    assert "[tokeniser-length]" in refusal("merge", checkpoint=folder, out="unservable")
    assert not Path("unservable").exists()
    set_key(folder / GEPARD, "codec.codec_id", "gepard-train/builtin-v1")
    cli("finetune", {"trainer.steps": 1, "trainer.previews": 0}, checkpoint=folder, corpus=corpus, out="run")
    assert "[tokeniser-length]" in capsys.readouterr().err and Path("run/final", WEIGHTS).is_file()


def test_a_model_without_cloning_passes_only_with_its_empty_prefix(corpus):
    cli("pretrain", MICRO | {"trainer.steps": 1, "model.compressor.num_queries": 0}, corpus=corpus, out="run")
    cli("verify", checkpoint="run")
    with tensors_of(Path("run/final")) as tensors:
        assert tensors.pop("null_prefix").shape == (0, 32)
    assert rules_named("run") == {"null-prefix"}


CONFIG_KEYS = [
    (file, ".".join(key.split(".")[:depth]))
    for file in (BACKBONE, GEPARD)
    for key in flattened(json.loads((GOLDEN / "checkpoint" / file).read_text()))
    if not key.startswith(("backbone_config.", "audio_heads.level_audio_1", "audio_heads.level_audio_2"))
    for depth in (1, 3)
]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from(CONFIG_KEYS), st.sampled_from([ABSENT, None, True, -1, 0, 10**12, 0.5, "", "8", [], [1], {}]))
def test_any_edit_of_a_config_is_judged_without_a_crash(place, value):
    shutil.rmtree("checkpoint", ignore_errors=True)
    found = find_contents(str(broken(*place, value)), with_weights=False)
    assert verify.failures(found) or "serve" in verify.serving_command(found) + "".join(verify.cautions(found))


def test_an_engine_that_differs_by_one_code_or_one_frame_is_caught(pretrained):
    voice, text = gepard_train.load(pretrained, "cpu"), "one two three."
    speech = voice.generate(text, temperature=0, max_frames=40)
    codes = speech.codes.tolist()
    assert speech.stopped and len(codes) > 2
    assert agreement.count_equal(voice.model, [text], [{"codes": codes, "stopped": True}], 40) == 1
    altered = [codes[0], [(codes[1][0] + 4) % 8, *codes[1][1:]], *codes[2:]]
    for wrong, frame in ((altered, 1), (codes[:-1], len(codes) - 1), (codes + codes[-1:], len(codes)), ([], 0)):
        with pytest.raises(GepardError, match=f"from frame {frame} on"):
            agreement.count_equal(voice.model, [text], [{"codes": wrong, "stopped": True}], 40)


def test_a_missing_engine_is_refused_at_once():
    assert "build_vllm_env.sh" in refusal("verify", checkpoint="nowhere", engine="vllm", python="no-such-python")
