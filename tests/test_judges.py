"""What the judges take in memory, and that a clip's score is its own."""

from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import need, vowel
from toy_speech import ToyRecogniser

from gepard_train.audio import recogniser
from gepard_train.audio.codecs import BUILTIN_ID, load_codec
from gepard_train.audio.quality import Dnsmos
from gepard_train.audio.recogniser import Recogniser, is_looping
from gepard_train.audio.similarity import Resemblyzer
from gepard_train.devices import CPU
from gepard_train.scoring.config import Duration, Judges
from gepard_train.scoring.panel import Panel, score
from gepard_train.synthesis.samples import Prompt, Sample
from gepard_train.synthesis.voices import ReferenceVoice


def random_wavlm(folder, is_narrow=True):
    """With the files of the published one, which has no safetensors."""
    from transformers import Wav2Vec2FeatureExtractor, WavLMConfig, WavLMForXVector

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    sizes |= {"conv_dim": [8] * 7, "tdnn_dim": [8] * 5, "num_conv_pos_embedding_groups": 2}
    model = WavLMForXVector(WavLMConfig(**sizes if is_narrow else {}, use_weighted_layer_sum=True))
    model.config.save_pretrained(folder)
    torch.save(model.state_dict(), Path(folder, "pytorch_model.bin"))
    Wav2Vec2FeatureExtractor().save_pretrained(folder)
    return Path(folder)


def test_a_clips_similarity_does_not_depend_on_its_batch_and_references_are_heard_one_by_one(monkeypatch):
    monkeypatch.setattr("gepard_train.scoring.panel.Recogniser", ToyRecogniser)
    codec, passes = load_codec(BUILTIN_ID), []
    panel = Panel(Judges(speaker=str(random_wavlm("wavlm"))), "en", codec, CPU)
    panel._speakers._model.register_forward_pre_hook(lambda _, inputs: passes.append(inputs[0].numel() / 16_000))
    clips = [codec.encode(vowel(seed, seconds)) for seed, seconds in enumerate((0.6, 1.5, 0.9))]
    voice = ReferenceVoice("someone", clips[0], recordings=tuple(clips))
    samples = [Sample(Prompt("Yes.", voice), codes) for codes in clips]
    together = [one.score.similarity for one in score(samples, panel, Duration())]
    assert together == [score([sample], panel, Duration())[0].score.similarity for sample in samples]
    assert len(set(together)) == 3 and max(passes) < 1.6


def test_a_long_clip_is_heard_whole_in_windows_that_end_in_its_pauses():
    clip = np.sin(np.arange(70 * 22_050, dtype=np.float32) / 20)
    for second in (21, 47):
        clip[second * 22_050 :][:11_025] = 0
    ends = np.cumsum([len(window) for window in recogniser.windows(clip)]) / 16_000
    assert ends == pytest.approx([21.25, 47.25, 70], abs=0.25)
    assert [len(recogniser.windows(clip[:samples])) for samples in (0, 2_000, 30 * 22_050)] == [0, 0, 1]


@pytest.mark.full
def test_resemblyzer_and_dnsmos_hear_a_bounded_stretch():
    need("speechmos")
    long, sizes = np.tile(vowel(0, 1), 70), []
    speakers, quality = Resemblyzer(), Dnsmos()
    speakers._model.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    assert speakers.embed(long) @ speakers.embed(long[: 30 * 22_050]) == pytest.approx(1, abs=0.02)
    assert max(sizes) == sizes[-1]
    quality._run = lambda audio, rate: {"ovrl_mos": len(audio) / rate}
    assert quality.rate(long) < 10


@pytest.mark.full
def test_whisper_is_never_held_in_fp32_on_its_way_to_a_half_precision(monkeypatch):
    load, types = recogniser.AutoModelForSpeechSeq2Seq.from_pretrained, []

    def watched(*arguments, **keys):
        model = load(*arguments, **keys)
        types.extend({parameter.dtype for parameter in model.parameters()})
        return model

    monkeypatch.setattr(recogniser.AutoModelForSpeechSeq2Seq, "from_pretrained", watched)
    Recogniser("openai/whisper-tiny", precision="fp16")
    assert types == [torch.float16]


@pytest.mark.full
def test_whisper_hears_a_bounded_batch_however_many_clips_it_is_given(monkeypatch):
    monkeypatch.setattr(recogniser, "_BATCH", 2)
    whisper, batches = Recogniser("openai/whisper-tiny", None, precision="fp32"), []
    whisper._model.model.encoder.conv1.register_forward_pre_hook(lambda _, inputs: batches.append(len(inputs[0])))
    assert whisper.detect_language([vowel(seed) for seed in range(3)]) and batches == [2, 1]
    whisper._whisper = lambda windows: [str(len(windows))] * len(windows)
    assert whisper.transcribe([vowel(seed) for seed in range(3)], 2) == ["2", "2", "1"]


def test_only_a_transcript_that_repeats_for_long_is_a_loop():
    words = list(range(100))
    rows = [words, words[:30] + [1, 2, 3, 4, 5] * 14, words[:60] + [7] * 40, [7] * 99 + [8]]
    assert is_looping(torch.tensor(rows)).tolist() == [False, True, False, False]
    assert not is_looping(torch.tensor([[7] * 3])).any()
