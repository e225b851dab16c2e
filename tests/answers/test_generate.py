"""The oracle is stock `generate`, one prompt at a time, in fp32."""

import random
from contextlib import nullcontext

import psutil
import pytest
import torch
from peft import LoraConfig, get_peft_model

from hf_ext.answers.folding import folded
from hf_ext.answers.generate import generate
from tests.export.finished import disturb
from tests.families import family
from tests.tiny import tiny_model, tiny_tokenizer

LIMIT, STOPS = 10, list(range(2, 384, 9))
GQA = {"num_key_value_heads": 2, "head_dim": 16}
LINEAR = {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
LONG = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "rope_theta": 1e4}
MODELS = {
    "llama": GQA,
    "gpt2": {},
    "bloom": {},
    "rwkv": {},
    "mistral": GQA | {"sliding_window": 6},
    "gemma3_text": GQA | {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]},
    "mixtral": GQA | {"num_local_experts": 4},
    "lfm2": GQA | {"layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": GQA | LINEAR | {"layer_types": ["linear_attention", "full_attention"]},
    "mamba": {},
    "recurrent_gemma": GQA | {"block_types": ["recurrent", "attention"], "lru_width": 64},
    "phi3": {"original_max_position_embeddings": 30, "rope_parameters": LONG},
}


def drawn(shared=12, lengths=(1, 9, 3, 3, 20, 0, 3, 6)):
    rng = random.Random(0)
    prefix = rng.choices(range(3, 384), k=shared)
    return [prefix + rng.choices(range(3, 384), k=length) for length in lengths]


def lively(kind="llama", **settings):
    """With weights large enough that an answer depends on all of its prompt."""
    return disturb(tiny_model(kind, **MODELS[kind] | settings), 0.15)


def stock(model, prompts, limit=LIMIT):
    rows = [
        model.generate(input_ids=torch.tensor([ids]), max_new_tokens=limit, eos_token_id=STOPS)[0, len(ids) :].tolist()
        for ids in prompts
    ]
    return [(row[:-1], False) if row[-1] in STOPS else (row, True) for row in rows]


def ours(model, prompts, **options):
    return [(answer.ids, answer.cut) for answer in generate(model, prompts, LIMIT, stops=STOPS, **options)]


def passes(model):
    """The [rows, tokens] of each forward pass from now on."""
    seen = []
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: seen.append(tuple(inputs[0].shape)))
    return seen


@pytest.mark.parametrize("kind", MODELS)
def test_answers_are_those_of_stock_generate(kind):
    model, prompts = lively(kind), drawn()
    expected = stock(model, prompts)
    assert len({len(ids) for ids, _ in expected}) > 1
    assert ours(model, prompts) == expected


@pytest.mark.parametrize(
    "rule", [{"repetition_penalty": 3.0}, {"no_repeat_ngram_size": 1}, {"min_length": 21}, {"min_new_tokens": 7}]
)
def test_the_generation_config_applies_to_each_row_as_if_it_were_alone(rule):
    model, prompts = lively(), drawn(shared=14)
    plain = stock(model, prompts)
    model.generation_config.update(**rule)
    assert ours(model, prompts) == stock(model, prompts) != plain


def test_a_stop_string_ends_an_answer():
    tokenizer = tiny_tokenizer()
    model, prompts = lively(vocab_size=len(tokenizer)), [tokenizer.encode(text) for text in ("red cat", "the dog runs")]
    whole = generate(model, prompts, LIMIT)[0].ids
    model.generation_config.stop_strings = [next(filter(str.isascii, tokenizer.batch_decode([[t] for t in whole])))]
    expected = model.generate(torch.tensor(prompts[:1]), max_new_tokens=LIMIT, tokenizer=tokenizer)[0].tolist()
    answer = generate(model, prompts, LIMIT, tokenizer=tokenizer)[0]
    assert prompts[0] + answer.ids == expected and len(answer.ids) < len(whole) and not answer.cut


def test_a_shared_prefix_is_read_once_and_a_finished_row_no_more():
    model, prompts = lively(), drawn(shared=100)
    seen, answers = passes(model), ours(model, prompts)
    assert seen[:3] == [(1, 1), (1, 99), (8, 21)]
    assert sum(rows for rows, _ in seen[2:]) == sum(len(ids) + (not cut) for ids, cut in answers)


@pytest.mark.parametrize(
    "keys", [{"model_type": "gpt2"}, {"model_type": "gpt_neo", "attention_types": [[["local"], 2]]}]
)
def test_an_answer_ends_with_the_context_while_shorter_prompts_go_on(keys):
    model = tiny_model(max_position_embeddings=36, **keys).eval()
    assert [len(answer.ids) for answer in generate(model, drawn(lengths=(20, 1)), LIMIT)] == [4, LIMIT]


def test_batches_shrink_to_the_memory_budget():
    model, prompts = lively(), drawn()
    expected, seen = ours(model, prompts), passes(model)
    assert ours(model, prompts, max_memory_MB=psutil.Process().memory_info().rss // 2**20 - 50) == expected
    assert {rows for rows, _ in seen} == {1}


def test_the_probability_is_that_of_the_answer_and_its_stop():
    model, prompts = lively(), drawn()
    for ids, answer in zip(prompts, generate(model, prompts, LIMIT, stops=STOPS), strict=True):
        odds = model(torch.tensor([ids + answer.ids])).logits[0, len(ids) - 1 :].log_softmax(-1).max(-1).values
        assert answer.log_probability == pytest.approx(odds[:LIMIT].sum().item(), abs=1e-3)


@pytest.mark.parametrize("kind", MODELS)
def test_each_sample_of_a_repeated_prompt_has_the_probability_that_it_has_alone(kind):
    model, prompts = lively(kind), [ids for ids in drawn(lengths=(1, 6, 3)) for _ in range(3)]
    torch.manual_seed(0)
    answers = generate(model, prompts, LIMIT, stops=STOPS, temperature=1.0)
    assert len({len(answer.ids) for answer in answers}) > 2
    for ids, answer in zip(prompts, answers, strict=True):
        written = answer.ids + answer.ending
        odds = model(torch.tensor([ids + written]), use_cache=False).logits[0, len(ids) - 1 : -1].log_softmax(-1)
        assert answer.log_probability == pytest.approx(odds[range(len(written)), written].sum().item(), abs=2e-3)


@pytest.mark.parametrize(("limit", "second"), [(LIMIT, (2, 4)), (100, (8, 1))])
def test_a_repeated_prompt_is_read_once_and_while_it_is_long_its_keys_are_held_once(limit, second):
    model, prompts = lively(), [ids for ids in drawn(shared=0, lengths=(30, 25)) for _ in range(4)]
    expected, seen = stock(model, prompts, limit), passes(model)
    assert [(answer.ids, answer.cut) for answer in generate(model, prompts, limit, stops=STOPS)] == expected
    assert seen[1:3] == [(2, 30), second]


def test_samples_follow_the_tempered_distribution_of_the_likeliest_tokens():
    model, prompt = lively(), drawn()[0]
    top = (model(torch.tensor([prompt])).logits[0, -1] / 0.5).topk(3)
    torch.manual_seed(0)
    answers = generate(model, [prompt] * 1280, 1, temperature=0.5, sampling={"top_k": 3})
    counts = [sum(answer.ids + answer.ending == [token] for answer in answers) for token in top.indices.tolist()]
    assert sum(counts) == 1280
    assert counts == pytest.approx((1280 * top.values.softmax(0)).tolist(), abs=60)


def test_padding_does_not_change_the_attention_temperature_of_llama_4():
    model, prompts = disturb(family("Llama 4"), 0.1).eval(), drawn(lengths=(1, 6))
    together, alone = generate(model, prompts, 6)[0], generate(model, prompts[:1], 6)[0]
    assert together.log_probability == pytest.approx(alone.log_probability, abs=1e-4)


def test_a_repeated_prompt_gets_several_samples():
    answers = generate(lively(), drawn(lengths=[3]) * 4, LIMIT, temperature=1.0)
    assert len({tuple(answer.ids) for answer in answers}) == 4


@pytest.mark.parametrize(("settings", "off"), [({}, False), ({}, True), ({"use_dora": True}, False)])
def test_a_live_adapter_answers_as_in_peft_and_is_left_as_it_was(settings, off):
    model = disturb(
        get_peft_model(lively(), LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", **settings))
    )
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    with model.disable_adapter() if off else nullcontext():
        assert ours(model, drawn()) == stock(model, drawn())
    assert all(torch.equal(tensor, before[name]) for name, tensor in model.state_dict().items())
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize("size", [0.05, 0.003])
def test_an_update_is_not_rounded_away_in_16_bits(size, native, monkeypatch):
    if not native:
        monkeypatch.setattr("hf_ext.outputs.trained.native_dtypes", lambda device: [])
    model = get_peft_model(lively().bfloat16(), LoraConfig(target_modules=["q_proj"]))
    layer, x = disturb(model, size).model.model.layers[0].self_attn.q_proj, torch.randn(4000, 64).bfloat16()
    update = x.float() @ layer.get_delta_weight("default").T
    with folded(model), torch.no_grad():
        effect = layer(x).float() - x.float() @ layer.weight.float().T
    assert ((effect * update).sum() / update.square().sum()).item() == pytest.approx(1, abs=0.1)
