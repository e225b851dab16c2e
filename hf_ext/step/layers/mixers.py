"""Keep a flat row's examples apart in what mixes tokens besides plain attention.

transformers' recurrent layers call functions of their module that have the same names in every family. Those are
swapped for the length of a layer's call.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.activations import ACT2FN
from transformers.utils import import_utils

from hf_ext.step.layers.recurrence import along_examples
from hf_ext.step.layers.running import compute_dtype, current_row
from hf_ext.step.parts import Parts
from hf_ext.step.rows.microbatch import Layout, MicroBatch, upload

Change = tuple[Any, str, Any]


def _convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None, dilation: int = 1, **_: Any
) -> Tensor:
    """`x` is [1, channels, tokens]."""
    dtype = compute_dtype(x)
    taps = functional.pad(weight[..., None], (dilation - 1, 0)).flatten(1)[:, dilation - 1 :]
    out = along_examples("convolution", [x.squeeze(0).t().to(dtype).contiguous(), taps.to(dtype)])
    out = out if bias is None else out + bias
    return (out if activation is None else ACT2FN[activation](out)).to(x.dtype).t().unsqueeze(0)


def _delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, use_qk_l2norm_in_kernel: bool = False, **_: Any
) -> tuple[Tensor, None]:
    def scaled(x: Tensor, factor: float) -> Tensor:
        if not use_qk_l2norm_in_kernel:
            return x * factor
        return x * (
            factor * (torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32) ** 2 + 1e-6).rsqrt()
        )

    wide = (t.to(compute_dtype(v)) for t in (v, scaled(q, q.shape[-1] ** -0.5), scaled(k, 1.0)))
    out = along_examples("scan", [t.squeeze(0) for t in (*wide, g.float(), beta.float())])
    return out.to(q.dtype).unsqueeze(0), None


def _mamba2(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, *, D: Tensor, dt_bias: Tensor, **rest: Any
) -> Tensor:
    dt = functional.softplus(dt.float() + dt_bias).clamp(*rest["dt_limit"])
    wide = (t.to(compute_dtype(x)) for t in (x * dt[..., None], C, B))
    return along_examples("scan", [t.squeeze(0) for t in (*wide, A * dt)]) + x * D.float()[:, None]


def _nothing(*_: Any, **__: Any) -> None:
    return None


def _apart(layout: Layout, device: torch.device) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    """The row with each prefix repeated: its tokens, where ours lie among them, and how kernels are told its bounds."""
    tokens, lengths = np.concatenate(layout.paths), [len(path) for path in layout.paths]
    bounds = {"cu_seqlens": np.cumsum([0, *lengths]), "seq_idx": np.repeat(range(len(lengths)), lengths)[None]}
    tables = {name: upload(table.astype(np.int32), device) for name, table in bounds.items()}
    return upload(tokens, device), upload(np.unique(tokens, return_index=True)[1], device), tables


def _packed(function: Callable[..., Any], kind: str, dim: int, bounds: str, *args: Any, **kwargs: Any) -> Any:
    """Call what takes packed examples but no shared prefixes. A batch of one has its tokens along `dim`."""
    row = current_row()
    tokens, places, tables = row.table(_apart)

    def repeated(x: Any) -> Any:
        if not (torch.is_tensor(x) and x.ndim > dim and (len(x), x.shape[dim]) == (1, len(places))):
            return x
        return x.movedim(dim, 1).index_select(1, tokens).movedim(1, dim)

    row.calls.append(kind)
    kwargs = {name: repeated(value) for name, value in kwargs.items()} | {bounds: tables[bounds]}
    out = function(*map(repeated, args), **kwargs)
    return (out[0].index_select(dim, places), None) if isinstance(out, tuple) else out.index_select(dim, places)


def _convolution_by_package(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    if kwargs.get("dilation", 1) > 1 or args[1].shape[-1] > 4:  # which causal_conv1d has no kernel for
        return _convolution(*args, **kwargs)
    return _packed(function, "convolution", 2, "seq_idx", *args, **kwargs)


def _swaps(home: Any, gpu: bool) -> list[Change]:
    """For the Python module of a model. Where a package has a GPU kernel, transformers' own function calls that."""
    ours: dict[str, Any] = {
        "causal_conv1d_fn": _convolution,
        "torch_chunk_gated_delta_rule": _delta_rule,
        "mamba2_chunk_scan": _mamba2,
        "mamba2_split_conv1d_scan_combined": _nothing,  # This fused kernel would bypass an adapter on out_proj.
    }
    theirs: dict[str, Any] = {name: getattr(home, name, None) for name in ours}
    if gpu and import_utils.is_causal_conv1d_available():
        ours["causal_conv1d_fn"] = partial(_convolution_by_package, theirs["causal_conv1d_fn"])
    for name, bounds, installed in [
        ("torch_chunk_gated_delta_rule", "cu_seqlens", import_utils.is_flash_linear_attention_available),
        ("mamba2_chunk_scan", "seq_idx", import_utils.is_mamba_2_ssm_available),
    ]:
        if gpu and installed():
            ours[name] = partial(_packed, theirs[name], "scan", 1, bounds)
    return [(home, name, function) for name, function in ours.items() if theirs[name]]


class Mixers:
    def __init__(self, parts: Parts, device: torch.device) -> None:
        self.parts, modules = parts, [module for layer in parts.layers for module in layer.modules()]
        homes = {type(module).__module__ for module in modules if type(module).__module__.startswith("transformers.")}
        self.homes = [sys.modules[name] for name in sorted(homes)]
        self.swaps = [swap for home in self.homes for swap in _swaps(home, device.type == "cuda")]
        self.indexers = [module.indexer for module in modules if hasattr(getattr(module, "indexer", 0), "token_budget")]
        by_package = any(isinstance(function, partial) for *_, function in self.swaps)
        ngrams = [module for module in modules if hasattr(module, "ngram_embedding")]
        self.swaps += [
            (module, "forward", partial(_packed, module.forward, "n-grams", 1, "seq_idx")) for module in ngrams
        ]
        packed = {*ngrams, *(module for module in modules if by_package and isinstance(module, nn.Conv1d))}
        #: The layers that read the row's layout outside an operator, and so cannot be compiled.
        self.eager = {layer for layer in parts.layers if not packed.isdisjoint(layer.modules())}
        # Llama 4 sharpens some layers' queries by their place in the row, where their place in the example is meant.
        self.tempered = {m for m in modules if getattr(m, "attn_temperature_tuning", False) and not m.use_rope}
        self.swaps += [(module, "attn_temperature_tuning", False) for module in self.tempered]

    def selects(self, longest: int) -> bool:
        """Whether an indexer leaves out any key of an example that long. It cannot do so behind a shared prefix."""
        return any(longest > indexer.token_budget for indexer in self.indexers)

    def changes(self, selecting: bool) -> list[Change]:
        """To hold during each layer's call."""
        if selecting or not self.indexers:
            return self.swaps
        masks = [(home, "build_attention_mask_from_topk", _nothing) for home in self.homes]
        return [*self.swaps, *masks, *((indexer, "forward", _nothing) for indexer in self.indexers)]

    def model_inputs(self, batch: MicroBatch, selecting: bool) -> dict[str, Any]:
        if not self.indexers:
            return {}
        if selecting:
            return {"cu_seq_lens_q": _apart(batch.layout, batch.input_ids.device)[2]["cu_seqlens"]}
        return {"attention_mask": dict.fromkeys(self.parts.kinds)}

    def layer_inputs(self, layer: nn.Module, kind: str, batch: MicroBatch) -> dict[str, Any]:
        """Which the layer passes on to its attention function."""
        config, inputs = self.parts.config, {}
        if kind == "chunked_attention":
            inputs["attention_chunk"] = config.attention_chunk_size
        if not self.tempered.isdisjoint(layer.children()):
            inputs["query_scales"] = ((batch.position_ids + 1) // config.floor_scale).log1p() * config.attn_scale + 1
        return inputs
