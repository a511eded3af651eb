"""Published forms of language and speech models generate on ranks what they do unsplit."""

import functools
import itertools
import json
import subprocess
import sys

import deployed
import numpy as np
import onnxruntime
import onnxshard
import pretrained
import pytest
from generation import greedy, step_feeds, steps
from harness import Case, Plan

TOKENS = 32
STORY = "In a quiet village at the foot of the mountains, there lived"
CHAT = "<|im_start|>user\nExplain why the sky is blue.<|im_end|>\n<|im_start|>assistant\n"
GPT2, SMOLLM2 = (pretrained.GPT2, STORY), (pretrained.SMOLLM2, CHAT)
DECODERS = {
    "gpt2_optimum": GPT2,
    "gpt2_4bit": GPT2,
    "smollm2": SMOLLM2,
    "smollm2_4bit": SMOLLM2,
    "smollm2_genai": SMOLLM2,
    "smollm2_genai_4bit_weights_only": SMOLLM2,
}
on_ranks = pytest.mark.parametrize("ranks", [2, 3, 4])


def unsplit(path, optimised=True):
    settings = onnxruntime.SessionOptions()
    if not optimised:
        settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    settings.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, settings)


@functools.cache
def reference(name, prompt, context=dict):
    """The unsplit decoder's tokens, and its inputs for the prompt and for the step after it."""
    session = unsplit(getattr(deployed, name)())
    feeds = [feeds for feeds, _ in itertools.islice(steps(session, [prompt], **context()), 2)]
    return greedy(session, [prompt], TOKENS, **context()), feeds


def check_decoder(folder, name, ranks, prompt, context=dict):
    expected, feeds = reference(name, tuple(prompt), context)
    case = Case(folder, getattr(deployed, name)(), feeds=feeds)
    plan = case.check("-n", ranks)
    assert plan.largest_share("weights") < 1.15 / ranks  # SmolLM2's three KV heads do not go evenly into four ranks
    assert bool(plan.split_ops["MatMulNBits"]) == ("4bit" in name)
    with onnxshard.Session(case.ranks, threads=1) as session:
        assert greedy(session, [prompt], TOKENS, **context()) == expected
    return expected[0]


@on_ranks
@pytest.mark.parametrize("name", DECODERS)
def test_same_greedy_tokens(tmp_path, name, ranks):
    repository, text = DECODERS[name]
    tokens = check_decoder(tmp_path, name, ranks, pretrained.tokenizer(repository).encode(text).ids)
    assert len(set(tokens)) > 10


@pytest.mark.parametrize("name", ["smollm2_genai", "smollm2_genai_4bit_weights_only"])
def test_in_place_cache_generates_same_tokens_after_rewind(tmp_path, name):
    prompt = pretrained.tokenizer(pretrained.SMOLLM2).encode(CHAT).ids
    (expected,), _ = reference(name, tuple(prompt))
    plan = Plan(onnxshard.partition(getattr(deployed, name)(), tmp_path / "ranks", 2))
    assert plan.largest_share("state") < 0.7  # two of the three KV heads
    state_pairs = json.loads((tmp_path / "ranks" / "manifest.json").read_bytes())["state"]
    assert len(state_pairs) == 60 and all(pair["in_place"] for pair in state_pairs)
    with onnxshard.Session(tmp_path / "ranks", threads=1) as session:
        assert greedy(session, [prompt], TOKENS) == [expected]
        session.rewind(len(prompt))
        tokens = expected[:1]
        for past_length in range(len(prompt), len(prompt) + TOKENS - 1):
            (logits,) = session.run(["logits"], step_feeds(session, np.array([tokens[-1:]]), past_length, {}))
            tokens.append(logits[0, -1].argmax())
        assert tokens == expected


def test_a_tied_table_is_in_memory_once(tmp_path):
    """It is 31% of GPT-2's weights."""
    plan = onnxshard.partition(deployed.gpt2_optimum(), tmp_path / "ranks", ranks=2)
    script = f"""
import generation, onnxshard
from generation import resident
before = resident("VmRSS")
session = onnxshard.Session({str(tmp_path / "ranks")!r})
generation.greedy(session, [range(1000, 1008)], 8)
print(resident("VmRSS") - before)
"""
    grown = int(subprocess.check_output([sys.executable, "-c", script])) * 1024
    assert grown < 1.2 * plan["unsplit"]["weights"]


@on_ranks
def test_rounded_activations_verify(tmp_path, ranks):
    """Unsplit, this model already chooses other tokens when its weights move by one unit in the last place."""
    _, feeds = reference("smollm2_genai_4bit", tuple(pretrained.tokenizer(pretrained.SMOLLM2).encode(CHAT).ids))
    plan = Case(tmp_path, deployed.smollm2_genai_4bit(), feeds=feeds).check("-n", ranks)
    assert plan.largest_share("weights") < 1.1 / ranks


@functools.cache
def t5_feeds():
    ids = np.array([pretrained.tokenizer(pretrained.T5).encode("translate English to German: The house is small.").ids])
    return {"input_ids": ids, "attention_mask": np.ones_like(ids)}


@functools.cache
def t5_context():
    (encoded,) = unsplit(deployed.t5_encoder()).run(None, t5_feeds())
    return {"encoder_hidden_states": encoded, "encoder_attention_mask": t5_feeds()["attention_mask"]}


@on_ranks
def test_t5_translates(tmp_path, ranks):
    plan = Case(tmp_path / "encoder", deployed.t5_encoder(), feeds=[t5_feeds()]).check("-n", ranks)
    assert plan.largest_share("work") < 1.1 / ranks
    tokens = check_decoder(tmp_path, "t5_decoder", ranks, [0], t5_context)
    assert pretrained.tokenizer(pretrained.T5).decode(tokens).startswith("Das Haus ist klein.")


@on_ranks
def test_quantised_merged_decoder_verifies(tmp_path, ranks):
    _, feeds = reference("t5_decoder_int8", (0,), t5_context)
    plan = Case(tmp_path, deployed.t5_decoder_int8(), feeds=feeds).check("-n", ranks)
    assert plan.largest_share("weights") < 1.1 / ranks


def check_sensitive(folder, path, feeds, ranks, strategy="auto"):
    """For a model that magnifies rounding to about the tolerance of `verify`, even unsplit.

    The ranks must be about as close to ONNX Runtime as it is to itself without its optimisations. If they are, and
    `verify` still objects, that is recorded as an expected failure.
    """
    case = Case(folder, path, feeds=feeds)
    plan = Plan(onnxshard.partition(path, case.ranks, ranks=ranks, strategy=strategy))
    assert plan.largest_share("work") < 1.2 / ranks
    sessions = unsplit(path), unsplit(path, optimised=False), onnxshard.Session(case.ranks, threads=1)
    errors = []
    for feed in feeds:
        expected, plain, split = (session.run(None, feed)[0] for session in sessions)
        spread, error = (np.abs(each - expected).max() / np.abs(expected).max() for each in (plain, split))
        print(f"error {error:.2g}; ONNX Runtime against itself {spread:.2g}")
        assert error <= max(1e-4, 4 * spread)
        errors.append(error)
    if max(errors) > 1e-4:
        pytest.xfail(f"an error of {max(errors):.2g} is above the tolerance of verify")
    case.check("-n", ranks, "--strategy", strategy)


SPEECH = "ðə hˈaʊs ɪz smˈɔːl, ænd ðə ɡˈɑːɹdən ɪz ɡɹˈiːn."


def piper_feeds(phonemes):
    """With the noise off."""
    table = deployed.piper_settings()["phoneme_id_map"]
    ids = [each for phoneme in f"^{phonemes}" for each in table[phoneme] + table["_"]] + table["$"]
    return {"input": np.array([ids]), "input_lengths": np.array([len(ids)]), "scales": np.float32([0, 1, 0])}


@pytest.mark.parametrize("strategy", ["auto", "tensor"])
@on_ranks
def test_piper_speaks(tmp_path, ranks, strategy):
    check_sensitive(tmp_path, deployed.piper(), [piper_feeds(SPEECH), piper_feeds("hˈaɪ")], ranks, strategy)


@functools.cache
def whisper_feeds():
    """What Piper says."""
    from transformers import WhisperFeatureExtractor

    sound = unsplit(deployed.piper()).run(None, piper_feeds(SPEECH))[0].ravel()
    extract = WhisperFeatureExtractor.from_pretrained(deployed.whisper_decoder().parent)
    stride = deployed.piper_settings()["audio"]["sample_rate"] / extract.sampling_rate
    sound = np.interp(np.arange(0, len(sound), stride), np.arange(len(sound)), sound)
    return dict(extract(sound, sampling_rate=extract.sampling_rate, return_tensors="np"))


@functools.cache
def whisper_context():
    return {"encoder_hidden_states": unsplit(deployed.whisper_encoder()).run(None, whisper_feeds())[0]}


@on_ranks
def test_whisper_encodes(tmp_path, ranks):
    check_sensitive(tmp_path, deployed.whisper_encoder(), [whisper_feeds()], ranks)


@on_ranks
def test_whisper_transcribes(tmp_path, ranks):
    tokenizer = pretrained.tokenizer(pretrained.WHISPER)
    prompt = [
        tokenizer.token_to_id(f"<|{each}|>") for each in ("startoftranscript", "en", "transcribe", "notimestamps")
    ]
    tokens = check_decoder(tmp_path, "whisper_decoder", ranks, prompt, whisper_context)
    assert "the garden is green" in tokenizer.decode(tokens)
