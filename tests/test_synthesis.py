import numpy as np
import pytest
import soundfile
import torch
from helpers import GOLDEN, cli, random_codes, refusal, vowel, write_audio

import gepard_train
from gepard_train import GepardError, fsq
from gepard_train.model.gepard import by_channel
from gepard_train.model.sequence import Row, pack
from gepard_train.synthesis.config import Sampling
from gepard_train.synthesis.request import Request
from gepard_train.synthesis.sampling import sample_frame

TEXTS = ["Yes.", "Café número 7, please.", "Got it.", "Your order is on its way.", "No", "One two three four"]


@pytest.fixture(scope="module")
def voice():
    voice = gepard_train.load(GOLDEN / "checkpoint", "cpu")
    voice.model.decoder.stop_head.bias.data -= 0.8  # Long enough for the cache to grow.
    return voice


def requests(voice):
    return [
        Request(
            voice.prompt(text),
            voice.prefix(random_codes(np.random.default_rng(n), 9) if n % 3 else None),
            Sampling(temperature=0.4, cfg_scale=1 + 2 * (n % 2), cfg_frames=3 * n),
            15 + 18 * n,
            np.random.default_rng(n),
        )
        for n, text in enumerate(TEXTS)
    ]


@torch.no_grad()
def without_a_cache(model, request):
    def last(prompt):
        codes = np.array(request.frames, np.uint8).reshape(-1, 32)
        logits = model.decoder(pack([Row(prompt, codes)], 8, model.device), request.prefix[None])
        return logits.codes[-1], logits.stop[-1]

    while len(request.frames) < request.max_frames:
        logits, stop = last(request.prompt)
        if request.frames and stop.sigmoid() > 0.5:
            return request.codes, True
        if len(request.frames) < request.sampling.cfg_frames:
            plain = last([482, 483, 480])[0]
            logits = plain + request.sampling.cfg_scale * (logits - plain)
        request.frames.append(sample_frame(by_channel(logits).numpy(), request.sampling, [], request.rng))
    return request.codes, False


def test_the_loop_equals_a_plain_one_whatever_shares_the_batch(voice):
    expected = [without_a_cache(voice.model, request) for request in requests(voice)]
    assert {stopped for _, stopped in expected} == {True, False} and max(len(codes) for codes, _ in expected) > 70
    for batch_size in (1, 2, 64):
        batch = requests(voice)
        assert len(list(voice.decode_loop(batch_size).run(batch))) == len(batch)
        for request, (codes, stopped) in zip(batch, expected, strict=True):
            assert np.array_equal(request.codes, codes) and request.stopped == stopped


def test_sampling_follows_the_softmax_top_k_and_the_penalty():
    row = np.array([2, 1, 0, -1, -2, -3, -np.inf, -np.inf], np.float32)
    logits, rng = np.tile(row, (32, 1)), np.random.default_rng(0)
    drawn = np.concatenate([sample_frame(logits, Sampling(temperature=2), [], rng) for _ in range(600)])
    assert np.bincount(drawn, minlength=8) / len(drawn) == pytest.approx(
        np.exp(row / 2) / np.exp(row / 2).sum(), abs=0.012
    )
    assert set(sample_frame(logits, Sampling(temperature=50, top_k=2), [], rng)) == {0, 1}
    used, other, greedy = (
        np.zeros(32, np.uint8),
        np.full(32, 5, np.uint8),
        Sampling(temperature=0, repetition_penalty=3),
    )
    assert set(sample_frame(logits, greedy, [used] + [other] * 31, rng)) == {1}
    assert set(sample_frame(logits, greedy, [used] + [other] * 32, rng)) == {0}


def test_seeds_and_lists(voice):
    together = voice.generate(TEXTS[:3], seed=5, max_frames=10)
    assert [speech.text for speech in together] == TEXTS[:3] and voice.generate([]) == []
    assert torch.equal(together[2].codes, voice.generate(TEXTS[2], seed=7, max_frames=10).codes)
    assert not torch.equal(together[0].codes, voice.generate(TEXTS[0], seed=6, max_frames=10).codes)
    assert fsq.are_codes(together[0].codes.numpy()) and "codec" not in vars(voice)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"text": " "}, "nothing to say"),
        ({"text": "a" * 1_001}, "at most 1,000"),
        ({"temperature": -1}, "temperature=-1"),
        ({"max_frames": 0}, "max_frames=0"),
        ({"reference": np.zeros((8, 20), int)}, r"codes \[T, 32\]"),
        ({"reference": np.full((5, 32), 7)}, "within the levels"),
        ({"reference": "nowhere.wav"}, "nowhere.wav does not exist"),
    ],
)
def test_bad_arguments(voice, keys, message):
    with pytest.raises(GepardError, match=message):
        voice.generate(**{"text": "Yes."} | keys)


def test_speak_clones_and_never_overwrites(pretrained, tmp_path):
    reference, out = write_audio(tmp_path / "my voice, é.flac", vowel(0, 2, 44_100), 44_100), tmp_path / "a b, ü.wav"
    keys = {"checkpoint": pretrained, "text": "Well, it's 5 € (or ${x})", "reference": reference, "seed": 1, "out": out}
    cli("speak", keys)
    speech = gepard_train.load(pretrained).generate(keys["text"], reference, seed=1)
    audio, rate = soundfile.read(out)
    assert rate == 22_050 and len(audio) == 1_024 * len(speech.codes) and np.abs(audio - speech.audio).max() < 1e-4
    assert "overwrite=true" in refusal("speak", keys)
    assert "silent" in refusal(
        "speak", keys, overwrite=True, reference=write_audio(tmp_path / "s.wav", np.zeros(30_000))
    )
