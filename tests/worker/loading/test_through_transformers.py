import json
import sys

import pytest
import torch
import transformers

from tests.support.checkpoints import make_checkpoint
from tests.worker.engine.driver import (
    Recorder,
    ids_of,
    make_engine,
    make_job,
    run_all,
    run_one,
    tokens_of,
)
from tokenmill.catalog import open_model
from tokenmill.errors import StartupError
from tokenmill.jobs import Status
from tokenmill_worker.loading.loader import load_model
from tokenmill_worker.loading.through_transformers import load_delegated

SIZES = {
    "vocab_size": 301,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "bos_token_id": None,
    "pad_token_id": None,
    "eos_token_id": 256,
    "initializer_range": 0.2,
}
MLP = {"intermediate_size": 48}
REMOTE_CODE = """
from transformers import GPT2Config, GPT2LMHeadModel

class HomeConfig(GPT2Config):
    model_type = "home"

class HomeModel(GPT2LMHeadModel):
    config_class = HomeConfig
"""


def tiny_card(folder, family, auto=transformers.AutoModelForCausalLM, **options):
    make_checkpoint(folder)  # for its tokenizer
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | options)
    auto.from_config(config).save_pretrained(folder)
    return open_model(str(folder))


def load(card, trust_remote_code=False):
    return load_delegated(
        card, device="cpu", kv_cache_tokens=512, trust_remote_code=trust_remote_code, reason="odd"
    )


def check_against_plain(card, model, prompts):
    params = {"temperature": 0, "logprobs": 0, "prompt_logprobs": 0, "ignore_eos": True}
    jobs = [make_job(card, prompt, id=prompt, max_tokens=6, n=2, **params) for prompt in prompts]
    recorder = Recorder(model)
    logs = run_all(make_engine(card, recorder, max_step_tokens=24, speculate=True), jobs)
    assert max(len(batch.block_tables) for batch in recorder.batches) > 2
    plain = transformers.AutoModelForCausalLM.from_pretrained(card.folder, dtype=torch.float32)
    for job in jobs:
        log = logs[job.id]
        ids = torch.tensor(job.prompts[0] + ids_of(log, 1))
        with torch.no_grad():
            expected = plain(ids[None, :-1]).logits[0].log_softmax(1)
        assert ids_of(log, 0) == ids_of(log, 1) == expected[-6:].argmax(1).tolist()
        entries = log[0].logprobs + [token.logprobs for token in tokens_of(log, 1)]
        wanted = expected.gather(1, ids[1:, None]).flatten().tolist()
        assert [entry.logprob for entry in entries] == pytest.approx(wanted, abs=1e-3)


def test_distilgpt2_matches_its_plain_forward_pass():
    card = open_model("distilbert/distilgpt2", weights=True)
    prompts = ["Hello", "The mill by the river ground wheat. " * 3, "Two and two make"]
    check_against_plain(card, load_model(card), prompts)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gemma2", MLP | {"num_key_value_heads": 2, "head_dim": 8, "sliding_window": 30}),
        ("gpt_neox", MLP),
        ("bloom", {}),  # ALiBi, and attention code of its own
        ("mixtral", MLP | {"num_key_value_heads": 1, "num_local_experts": 3}),
    ],
)
def test_other_families_match_their_plain_forward_pass(tmp_path, family, options):
    card = tiny_card(tmp_path, family, **options)
    check_against_plain(card, load(card), ["Hi", "A prompt past the window. " * 2, "abcabcab"])


@pytest.mark.parametrize(
    ("family", "auto", "options", "cause"),
    [
        ("bert", transformers.AutoModelForNextSentencePrediction, MLP, "is an encoder"),
        ("bert-generation", transformers.AutoModelForCausalLM, MLP, "logits change"),
        ("mamba", transformers.AutoModelForCausalLM, {}, "state-space"),
        ("t5", transformers.AutoModelForSeq2SeqLM, {"d_ff": 8}, "encoder-decoder"),
        ("gpt_neox", transformers.AutoModel, MLP, "lacks weights"),
        (
            "lfm2",
            transformers.AutoModelForCausalLM,
            MLP | {"num_key_value_heads": 2, "full_attn_idxs": [1]},
            "recurrent",
        ),
    ],
)
def test_a_model_that_cannot_run_is_refused_with_the_reason(tmp_path, family, auto, options, cause):
    with pytest.raises(StartupError, match=f"{cause}.*--engine"):
        load(tiny_card(tmp_path, family, auto, **options))


def test_longrope_is_right_on_both_sides_of_its_short_context_and_across_it(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    options = {"rope_parameters": rope | {"original_max_position_embeddings": 32}}
    card = tiny_card(tmp_path, "olmo2", **MLP | options)
    params = {"temperature": 0, "logprobs": 0, "ignore_eos": True, "max_tokens": 6}
    prompts = ["short", "It crosses while it's writing", "A long one, read in several chunks. " * 2]
    jobs = [make_job(card, prompt, id=prompt, **params) for prompt in prompts]
    logs = run_all(make_engine(card, load(card), max_step_tokens=24), jobs)
    plain = transformers.AutoModelForCausalLM.from_pretrained(card.folder)
    for job in jobs:
        ids, tokens = list(job.prompts[0]), tokens_of(logs[job.id], 0)
        assert len(tokens) == 6
        for token, token_id in zip(tokens, ids_of(logs[job.id], 0), strict=True):
            with torch.no_grad():
                wanted = plain(torch.tensor([ids])).logits[0, -1].log_softmax(0)[token_id]
            assert token.logprobs.logprob == pytest.approx(float(wanted), abs=1e-3)
            ids.append(token_id)


def test_remote_code_runs_only_if_allowed(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "c"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    folder, witness = tmp_path / "home", tmp_path / "ran"
    config = tiny_card(folder, "gpt2").config
    names = {"AutoConfig": "home.HomeConfig", "AutoModelForCausalLM": "home.HomeModel"}
    (folder / "config.json").write_text(
        json.dumps(config | {"model_type": "home", "auto_map": names})
    )
    (folder / "home.py").write_text(f"{REMOTE_CODE}\nopen({str(witness)!r}, 'w').close()\n")
    card = open_model(str(folder))
    with pytest.raises(StartupError, match="--trust-remote-code"):
        load(card)
    assert not witness.exists()
    engine = make_engine(card, load(card, trust_remote_code=True))
    assert run_one(engine, make_job(card, "Hi"))[-1].status is Status.COMPLETED
    assert witness.exists()
