"""Real NeMo, on a .nemo with NanoCodec's architecture and random weights."""

import io
import tarfile
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from helpers import GOLDEN, cli, need, random_codes, refusal, vowel, write_audio
from omegaconf import OmegaConf
from servers import floats, serving

import gepard_train
from gepard_train import fsq
from gepard_train.audio import nano_batches
from gepard_train.audio.nanocodec import NanoCodec
from gepard_train.corpus.store import Corpus

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    torch.manual_seed(0)
    model = need("nemo.collections.tts.models").AudioCodecModel(
        cfg=OmegaConf.load(GOLDEN / "nanocodec-architecture.yaml")
    )
    # As initialised, the encoder gives one constant token, and any comparison would pass.
    with torch.no_grad():
        for name, parameter in model.audio_encoder.named_parameters():
            if name.endswith("bias"):
                parameter.zero_()
        latent, _ = model.eval().encode_audio(audio=torch.from_numpy(vowel(0))[None], audio_len=torch.tensor([13_230]))
        gain = [p for name, p in model.audio_encoder.post_conv.named_parameters() if name.endswith(("_g", "original0"))]
        gain[0].mul_(0.7 / latent.std())
    path = tmp_path_factory.mktemp("nemo") / "random codec.nemo"
    model.save_to(str(path))
    return path


@pytest.fixture(scope="module")
def nemo(archive):
    return need("nemo.collections.tts.models").AudioCodecModel.restore_from(str(archive), map_location="cpu").eval()


def rewritten(archive, name, change):
    with tarfile.open(archive) as source, tarfile.open("changed.nemo", "w") as target:
        for member in filter(tarfile.TarInfo.isfile, source):
            content = source.extractfile(member).read()
            content = change(content) if member.name.endswith(name) else content
            member.size = len(content)
            target.addfile(member, io.BytesIO(content))
    return "changed.nemo"


def recordings():
    for number, seconds in enumerate((0.3, 0.71, 1_024 * 20 / 22_050)):
        write_audio(Path(f"in/{number}.wav"), vowel(number, seconds), subtype="FLOAT")
        Path(f"in/{number}.txt").write_text(f"Clip {number}.")


@pytest.mark.parametrize("workers", [1, 2])
def test_our_codes_equal_nemos_one_by_one(archive, nemo, workers):
    recordings()
    cli("dataset", source="in", out="corpus", codec=archive, workers=workers)
    for number in range(3):
        audio = torch.from_numpy(soundfile.read(f"in/{number}.wav", dtype="float32")[0])
        with torch.no_grad():
            tokens = nemo.encode(audio=audio[None], audio_len=torch.tensor([len(audio)]))[0][0]
        assert np.array_equal(Corpus("corpus").tokens(number), tokens) and len(tokens.unique()) > 30


def test_batches_give_the_codes_of_one_clip_at_a_time(archive, nemo, monkeypatch):
    # They end as loud as they are, so that wrong padding shows. One has a single frame, and one whole frames.
    lengths = (700, 20 * 1_024, 9_001, 30_500, 5_000, 14_321)
    clips = [vowel(number, 2)[2_000 : 2_000 + length] for number, length in enumerate(lengths)]
    with torch.no_grad():
        inputs = [{"audio": torch.from_numpy(clip)[None], "audio_len": torch.tensor([len(clip)])} for clip in clips]
        alone = [nemo.encode(**one)[0][0].numpy() for one in inputs]
        padded = torch.nn.utils.rnn.pad_sequence([one["audio"][0] for one in inputs[1:3]], batch_first=True)
        theirs = nemo.encode(audio=padded, audio_len=torch.tensor(lengths[1:3]))[0][1, :, : alone[2].shape[1]]
    assert not np.array_equal(theirs, alone[2])

    monkeypatch.setattr(nano_batches, "_MOST_FRAMES", 64)
    monkeypatch.setattr(nano_batches, "_FRAME_STEP", 8)
    codec, singly = NanoCodec(archive), []
    monkeypatch.setattr(codec, "encode", lambda clip, own=codec.encode: singly.append(1) or own(clip))
    assert all(map(np.array_equal, map(fsq.pack, codec.encode_together(clips)), alone)) and len(singly) <= 1
    # A latent near the boundary of two codes has its clip encoded alone.
    monkeypatch.setattr(nano_batches, "NEAR", 0.2)
    singly.clear()
    assert all(map(np.array_equal, map(fsq.pack, codec.encode_together(clips[::4])), alone[::4])) and len(singly) == 2


def test_the_published_layout_speaks_through_nemo(archive, nemo, monkeypatch):
    monkeypatch.setenv("GEPARD_CODEC_FILE", str(archive))
    speech = gepard_train.load(GOLDEN / "checkpoint", "cpu").generate(
        "Yes.", write_audio(Path("r.wav"), vowel(1)), max_frames=6
    )
    tokens, length = (
        torch.from_numpy(fsq.pack(speech.codes.numpy()).astype(np.int32))[None],
        torch.tensor([len(speech.codes)]),
    )
    with torch.no_grad():
        assert np.abs(speech.audio - nemo.decode(tokens=tokens, tokens_len=length)[0][0].numpy()).max() < 1e-5
        assert np.allclose(nemo.dequantize(tokens=tokens, tokens_len=length)[0].T, fsq.values(speech.codes.numpy()))


def test_training_parts_are_not_built_and_faults_are_named(archive):
    recordings()
    downloads = rewritten(
        archive, "model_config.yaml", lambda text: text + b"\nuse_scl_loss: true\ndiscriminator: {_target_: no.Such}\n"
    )
    cli("dataset", source="in", out="corpus", codec=Path(downloads).rename("downloads.nemo"), limit=1)

    def without_a_weight(content):
        state = torch.load(io.BytesIO(content), weights_only=True)
        del state[next(name for name in state if name.startswith("audio_decoder."))]
        torch.save(state, buffer := io.BytesIO())
        return buffer.getvalue()

    assert "lacks the weights audio_decoder." in refusal(
        "dataset", source="in", out="x", codec=rewritten(archive, ".ckpt", without_a_weight)
    )
    other = rewritten(archive, "model_config.yaml", lambda text: text.replace(b"num_groups: 8", b"num_groups: 4"))
    assert "is another codec" in refusal("dataset", source="in", out="x", codec=other)


def test_streamed_audio_equals_nemos_whole_clips(archive, nemo, monkeypatch):
    monkeypatch.setenv("GEPARD_CODEC_FILE", str(archive))
    with serving(GOLDEN / "checkpoint", trim_silence=False) as server:
        codec, codes = server.service.synthesiser.codec, random_codes(np.random.default_rng(0), 36)
        tokens, streams = torch.from_numpy(fsq.pack(codes).astype(np.int32))[None], [codec.stream(), codec.stream()]
        with torch.no_grad():
            whole = nemo.decode(tokens=tokens, tokens_len=torch.tensor([len(codes)]))[0][0].numpy()
        parts = []
        for part in np.split(codes, [1, 2, 4, 11, 30]):
            parts.append(streams[0].push(part))
            streams[1].push(part[:1] // 2)  # Another stream in between must leave no trace.
        error = np.abs(np.concatenate(parts) - whole).max()
        without_past = np.abs(codec.decode(codes[30:]) - whole[30 * 1_024 :]).max()
        print(f"Streamed NanoCodec differs by {error:.1e}; a chunk decoded alone by {without_past:.1e}")
        assert error < 1e-5 and without_past > 1e-3
        speech = server.service.synthesiser.generate("Your order is on its way.", seed=0, max_frames=9)
        heard = floats(server.speak(speech.text, seed=0, max_frames=9).content)
        assert len(heard) == len(speech.audio) and np.abs(heard - speech.audio).max() < 1e-5
