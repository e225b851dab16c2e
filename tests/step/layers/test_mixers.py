"""The way to a package's kernels, which only a GPU has. Stand-ins run transformers' plain code on each example."""

from itertools import pairwise

import pytest
import torch
from transformers.models.granitemoehybrid import modeling_granitemoehybrid as granite
from transformers.models.qwen3_next import modeling_qwen3_next as qwen
from transformers.utils import import_utils

from hf_ext.step.layers import mixers
from tests.families import family
from tests.step.test_families_flat import assert_as_apart, lively


def by_example(plain, dim, used):
    def kernel(*args, seq_idx=None, cu_seqlens=None, **kwargs):
        if seq_idx is None and cu_seqlens is None:
            return plain(*args, **kwargs)
        used.add(plain)
        bounds = cu_seqlens.tolist() if seq_idx is None else [0, *seq_idx[0].bincount().cumsum(0).tolist()]

        def part(x, start, end):
            return x.narrow(dim, start, end - start) if torch.is_tensor(x) and x.ndim > 2 else x

        outs = [
            plain(*(part(x, *ends) for x in args), **{name: part(x, *ends) for name, x in kwargs.items()})
            for ends in pairwise(bounds)
        ]
        return (torch.cat([out[0] for out in outs], dim), None) if isinstance(outs[0], tuple) else torch.cat(outs, dim)

    return kernel


@pytest.mark.parametrize(
    "name, home, scan",
    [("Qwen3-Next", qwen, "torch_chunk_gated_delta_rule"), ("Granite 4", granite, "mamba2_chunk_scan")],
)
def test_a_packages_kernels_get_whole_examples_and_their_bounds(name, home, scan, monkeypatch):
    model, used, swaps = lively(family(name)), set(), mixers._swaps
    monkeypatch.setattr(home, scan, by_example(getattr(home, scan), 1, used))
    monkeypatch.setattr(home, "causal_conv1d_fn", by_example(home.causal_conv1d_fn, 2, used))
    for package in ("causal_conv1d", "flash_linear_attention", "mamba_2_ssm"):
        monkeypatch.setattr(import_utils, f"is_{package}_available", lambda: True)
    monkeypatch.setattr(mixers, "_swaps", lambda home, gpu: swaps(home, True))
    assert_as_apart(model)
    assert len(used) == 2
