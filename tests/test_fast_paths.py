"""Each way of going faster, against the plain way."""

import shutil
from copy import deepcopy
from pathlib import Path
from threading import Event

import numpy as np
import pytest
import torch
from helpers import GOLDEN, MICRO, ROOT, cli, largest_difference, metrics, random_codes
from hypothesis import example, given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch.nn import functional as F
from transformers import WhisperConfig, WhisperModel

import gepard_train
from gepard_train.audio import recogniser
from gepard_train.model import attention
from gepard_train.model.attention import BLOCK
from gepard_train.model.cpu_matrices import ArrangedLinear, arrange_frozen_matrices
from gepard_train.model.loading import load_model
from gepard_train.model.sequence import Row, pack
from gepard_train.model.sources import find_checkpoint
from gepard_train.synthesis.config import Sampling
from gepard_train.synthesis.decoding import DecodeLoop
from gepard_train.synthesis.request import Request
from gepard_train.training import speed

EXACT = MICRO | {"trainer.weight_decay": 0, "trainer.steps": 4, "trainer.save_every": 2}
ADAPTING = {"trainer.steps": 3, "trainer.batch_size": 8, "trainer.previews": 1, "trainer.learning_rate": 1e-3}


@pytest.fixture(scope="module")
def voice():
    return gepard_train.load(GOLDEN / "checkpoint", "cpu")


def with_gradients(output, inputs):
    weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
    return [output, *torch.autograd.grad(output, inputs, weights.to(output.dtype))]


def masked_attention(lengths, query, key, value):
    owners = torch.repeat_interleave(torch.tensor(lengths))
    visible = (owners[:, None] == owners).tril()
    return F.scaled_dot_product_attention(query, key, value, visible, enable_gqa=True).transpose(1, 2)


@settings(max_examples=30)
@given(
    st.lists(st.integers(1, 40), min_size=1, max_size=4),
    st.sampled_from([torch.float32, torch.bfloat16]),
    st.sampled_from([16, 128]),
)
@example([1, BLOCK, 2 * BLOCK + 1, BLOCK + 37], torch.bfloat16, 128)
def test_attention_clip_by_clip_equals_one_masked_square(lengths, dtype, width):
    torch.manual_seed(0)
    inputs = [torch.randn(1, heads, sum(lengths), width).bfloat16().float().requires_grad_() for heads in (4, 2, 2)]
    fast = with_gradients(attention.one_by_one(lengths, *(one.to(dtype) for one in inputs)), inputs)
    for ours, plain in zip(fast, with_gradients(masked_attention(lengths, *inputs), inputs), strict=True):
        assert (ours - plain).norm() <= (1e-5 if dtype == torch.float32 else 0.02) * plain.norm() + 1e-5


@pytest.mark.parametrize("fault", [None, "not causal", "no gradient", "missing"])
def test_flash_attention_is_used_only_where_it_proves_right(fault, monkeypatch):
    def kernel(query, key, value, edges, key_edges, longest, longest_key, *, window_size, enable_gqa):
        lengths = edges.diff().tolist()
        assert edges.dtype == torch.int32 and window_size == (-1, 0) and longest == max(lengths) and enable_gqa
        if fault == "missing":
            raise NotImplementedError
        key = key.detach() + 0 * key if fault == "no gradient" else key.flip(0) if fault else key
        return masked_attention(lengths, *(one.transpose(0, 1)[None] for one in (query, key, value)))[0]

    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", kernel)
    assert attention.flash_agrees.__wrapped__(torch.device("cpu"), torch.bfloat16, 4, 2, 16) == (fault is None)


def test_cross_attention_on_the_queries_side_equals_the_usual(voice):
    module, generator = voice.model.voice.ref_compressor.blocks[0].cross_attn, torch.Generator().manual_seed(0)
    queries, context = (torch.randn(3, length, 64, generator=generator).requires_grad_() for length in (8, 21))
    padding, inputs = torch.arange(21) >= torch.tensor([[21], [1], [9]]), [queries, context, *module.parameters()]
    projected = (module.q_proj(queries), module.k_proj(context), module.v_proj(context))
    heads = (one.unflatten(-1, (module.heads, -1)).transpose(1, 2) for one in projected)
    plain = module.out_proj(F.scaled_dot_product_attention(*heads, ~padding[:, None, None]).transpose(1, 2).flatten(2))
    fast = module(queries, context, padding[:, None])
    torch.testing.assert_close(with_gradients(fast, inputs), with_gradients(plain, inputs), atol=1e-4, rtol=1e-4)


def test_rounding_the_rows_up_changes_no_logit_or_gradient(voice, monkeypatch):
    model, rng = voice.model, np.random.default_rng(0)
    packed, found = pack([Row([5, 6], random_codes(rng, frames)) for frames in (7, 30)], 8, model.device), []
    for is_autocast in (False, True):  # Only the rounding, in fp32.
        monkeypatch.setattr("gepard_train.model.gepard.torch.is_autocast_enabled", lambda *_, on=is_autocast: on)
        logits = model.decoder(packed, model.voice([None, None]).prefixes)
        found.append(
            with_gradients(torch.cat([logits.codes, logits.stop[:, None]], 1), list(model.decoder.parameters()))
        )
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)


def test_whisper_hears_the_same_with_attention_in_blocks():
    torch.manual_seed(0)
    sizes = {
        f"{side}_{name}": size
        for side in ("encoder", "decoder")
        for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 16))
    }
    model = WhisperModel(WhisperConfig(**sizes, d_model=16, init_std=0.3)).eval()
    inputs = {"input_features": torch.randn(2, 80, 3_000), "decoder_input_ids": torch.tensor([[1, 2, 3], [4, 5, 6]])}
    plain = model(**inputs).last_hidden_state
    model.set_attn_implementation(recogniser.IMPLEMENTATION)
    fast = model(**inputs).last_hidden_state
    assert 0 < (fast - plain).abs().max() < 1e-4


@pytest.mark.parametrize("rows", [1, 7, 200])
def test_arranged_matrices_give_the_plain_products_and_gradients(rows):
    torch.manual_seed(0)
    plain = torch.nn.Sequential(*(torch.nn.Linear(a, b, bias=False) for a, b in ((48, 80), (80, 80), (80, 80))))
    fast = deepcopy(plain.bfloat16().requires_grad_(False))
    # As in a mapped file, where all tensors lie in one storage.
    fast[1].weight.data, fast[2].weight.data = torch.stack([plain[1].weight, plain[2].weight])
    arrange_frozen_matrices(fast)
    assert isinstance(fast[0], ArrangedLinear) == torch.ops.mkldnn._is_mkldnn_bf16_supported()
    inputs = torch.randn(1, rows, 48, requires_grad=True)
    with torch.autocast("cpu"):
        ours, theirs = (with_gradients(layers(inputs), [inputs]) for layers in (fast, plain))
        with torch.no_grad():
            assert torch.equal(fast(inputs), ours[0]) and torch.equal(deepcopy(fast)(inputs), ours[0])
    assert all((a - b).norm() <= 0.01 * b.norm() for a, b in zip(ours, theirs, strict=True))
    assert torch.equal(fast.float()(inputs), plain.float()(inputs))


def test_quick_dropout_drops_its_share_at_random_and_keeps_the_mean():
    torch.manual_seed(0)
    dropout, ones = speed.QuickDropout(0.05), torch.ones(801, 501, requires_grad=True)
    output = dropout(ones)
    dropped = (output == 0).flatten()[:-1].view(-1, 4).float()
    assert dropped.mean(0).tolist() == pytest.approx([0.05] * 4, abs=0.003) and output.mean().item() == pytest.approx(
        1, abs=0.002
    )
    assert (torch.corrcoef(dropped.T) - torch.eye(4)).abs().max() < 0.02
    assert torch.equal(torch.autograd.grad(output.sum(), ones)[0], output) and dropout.eval()(ones) is ones


def test_training_the_used_text_rows_equals_training_them_all_and_resumes(corpus, monkeypatch):
    cli("pretrain", EXACT, corpus=corpus, out="used")
    with monkeypatch.context() as patch:
        patch.setattr(speed, "keep_used_text_rows", lambda *_: None)
        cli("pretrain", EXACT, corpus=corpus, out="all")
    moments = (load_file(f"{run}/checkpoint-4/shard-00000.safetensors") for run in ("used", "all"))
    rows = [len(stored["exp_avg/decoder.backbone.embed_tokens.weight"]) for stored in moments]
    assert rows[0] < 40 and rows[1] == 384 and largest_difference("used", "all") < 1e-6
    for run in ("used", "all"):
        shutil.copytree(run, f"{run}-again", ignore=shutil.ignore_patterns("final", "checkpoint-4"))
        cli("pretrain", EXACT, corpus=corpus, out=f"{run}-again")
        assert largest_difference(run, f"{run}-again") == 0


def test_holding_frozen_weights_in_bf16_changes_nothing(pretrained, corpus, monkeypatch):
    keys = ADAPTING | {"checkpoint": pretrained, "corpus": corpus, "trainer.precision": "bf16"}
    monkeypatch.setattr(speed, "arrange_frozen_matrices", lambda *_: None)  # Its kernel may sum in another order.
    cli("finetune", keys, out="held")
    monkeypatch.setattr(speed, "halve_frozen_matrices", lambda *_: None)
    cli("finetune", keys, out="cast")
    assert largest_difference("held", "cast") == 0 and "preview_seconds" in metrics(Path("held"))[-1]


def test_shared_prefills_and_company_change_no_frame(voice, monkeypatch):
    references = [None, random_codes(np.random.default_rng(0), 20)]
    prefixes, plan = list(map(voice.prefix, references)), [(n % 3, n // 3 % 2, n % 5 % 2) for n in range(18)]

    def requests(prefix_of):
        return [
            Request(
                voice.prompt("Yes. " * (text + 1)),
                prefix_of(who),
                Sampling(cfg_scale=1 + 2 * guided, cfg_frames=3),
                4 + n,
                np.random.default_rng(n),
            )
            for n, (text, who, guided) in enumerate(plan)
        ]

    alone = [next(DecodeLoop(voice.model, 1).run([one])).codes for one in requests(lambda who: prefixes[who].clone())]
    prefilled = []
    for kept, most_prefills in ((4_096, 8), (30, 36)):
        monkeypatch.setattr("gepard_train.synthesis.cache._KEPT_POSITIONS", kept)
        together = requests(prefixes.__getitem__)
        prefilled.clear()
        with voice.model.decoder.register_forward_pre_hook(
            lambda _, given: prefilled.extend([] if given[1] is None else given[1])
        ):
            list(DecodeLoop(voice.model, 5).run(together))
        assert all(map(np.array_equal, alone, (one.codes for one in together))) and 8 <= len(prefilled) <= most_prefills


@pytest.fixture(scope="module")
def small_workload(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "scripts")
        from bench.workload import Workload

        sizes = {"width": 32, "heads": 2, "kv_heads": 1, "head_dim": 16, "mlp_width": 64, "compressor.dropout": 0}
        model_keys = {f"model.{key}": value for key, value in (sizes | {"dtype": "float32"}).items()}
        work = Workload(
            tmp_path_factory.mktemp("bench"), "cpu", 2, 20, 2, 60, 500, model_keys, {"trainer.precision": "fp32"}
        )
        work.create()
        yield work


@pytest.mark.parametrize("task", ["lora", "pretrain"])
def test_the_benchmarks_baseline_has_our_loss_and_gradients(small_workload, task):
    from bench import baseline, ours

    theirs, training = baseline.contestant(task, small_workload, 0), ours.contestant(task, small_workload, 0).training
    theirs.model.model.load_state_dict(
        {n: t for n, t in training.job.model.decoder.backbone.state_dict().items() if "lora_" in n}, strict=False
    )
    for module in (*theirs.model.modules(), *training.job.model.modules()):
        if isinstance(module, torch.nn.Dropout):
            module.p = 0
    plain = theirs.backward()
    record = training.step(Event())
    norm = torch.nn.utils.get_total_norm([p.grad for p in theirs.model.parameters() if p.grad is not None])
    assert (record["frames"], record["positions"]) == (plain.frames, plain.real_positions)
    assert (
        record["loss"] == pytest.approx(plain.loss, rel=1e-5) and plain.computed_positions > 1.5 * plain.real_positions
    )
    assert record["gradient_norm"] == pytest.approx(norm.item(), rel=1e-4)


def test_the_benchmarks_rollouts_are_ours(small_workload):
    from bench import baseline, ours

    theirs, (texts, references, lengths) = baseline.Rollouts(small_workload), small_workload.rollout_plan()
    assert ours.Rollouts(small_workload)().frames == theirs().frames == lengths.sum()
    with torch.no_grad():
        plain, _ = theirs.group(texts[0], references[0], 24, lambda logits: logits.argmax(-1, keepdim=True))
    voice = gepard_train.load(small_workload.checkpoint)
    voice.model.decoder.stop_head.bias.data.fill_(-99)
    assert torch.equal(plain[0], voice.generate(texts[0], references[0], 0, 3.0, max_frames=24).codes)


@pytest.mark.full
def test_the_benchmark_takes_turns_in_processes(small_workload):
    from bench.contest import contest

    found = contest("lora", small_workload, 1)
    (ours,), (theirs,) = found["repeats"], found["baseline"]["repeats"]
    assert found["ratio"] == theirs["seconds"] / ours["seconds"] and ours["frames"] == theirs["frames"] > 0
    assert found["first_loss"] == pytest.approx(found["baseline"]["first_loss"], rel=0.02)
    assert found["padding"] == 0 < found["baseline"]["padding"] and 0.1 < found["peak_memory_gb"] < 4


@pytest.mark.full
def test_compiled_layers_train_as_the_plain_ones_do(corpus):
    for compiled in ("true", "false"):
        cli("pretrain", EXACT | {"trainer.compile": compiled, "trainer.previews": 1}, corpus=corpus, out=compiled)
    assert 0 < largest_difference("true", "false") < 1e-4


@pytest.mark.full
def test_a_compiled_adapter_draws_the_plain_ones_masks_and_has_its_gradients():
    torch.manual_seed(0)
    frozen = torch.nn.Sequential(torch.nn.Linear(64, 96, bias=False)).bfloat16().requires_grad_(False)
    arrange_frozen_matrices(frozen)
    dropout, inputs = speed.QuickDropout(0.5), torch.randn(1, 33, 64, requires_grad=True)

    def layer(rows):
        # Two adapters read the same input, and a compiler must not give them one mask.
        return torch.cat([frozen(dropout(rows)), frozen(dropout(rows))], 1).float()

    found = []
    for way in (layer, torch.compile(layer, dynamic=True, fullgraph=True)):
        torch.manual_seed(1)
        with torch.autocast("cpu"):
            output = way(inputs)
        found.append(with_gradients(output, [inputs]))
    assert not torch.equal(*found[1][0].chunk(2, 1))
    assert all((a - b).norm() <= 0.01 * b.norm() for a, b in zip(*found, strict=True))


def test_dropping_the_text_in_the_last_layer_changes_no_logit_or_gradient(pretrained):
    model = load_model(find_checkpoint(pretrained))
    rng = np.random.default_rng(0)
    rows = [Row([5, 6, 7, 8], random_codes(rng, 9)), Row([9, 5], random_codes(rng, 4))]
    packed, seen = pack(rows, model.config.slots, model.device), []
    model.decoder.backbone.layers[-1].mlp.register_forward_hook(lambda _, inputs, __: seen.append(inputs[0].shape[1]))
    found = []
    for attend in (None, attention.within_sequences(packed.lengths)):
        logits = model.decoder(packed, model.voice([None, None]).prefixes, attend)
        loss = logits.codes.square().mean() + logits.stop.sum()
        found.append([logits.codes, *torch.autograd.grad(loss, list(model.decoder.parameters()))])
    assert seen == [15, len(packed.order)]
    assert all(torch.allclose(fast, plain, atol=1e-5) for fast, plain in zip(*found, strict=True))
