"""A model's weights by shape and bytes, alike whether it is on the meta device, quantized or sharded."""

import math
from dataclasses import dataclass
from typing import Any

from torch import nn

from hf_ext.model.anatomy import is_expert_stack, left_alone
from hf_ext.model.quantized_experts import quantized_stacks
from hf_ext.step.parts import causal_lm

_QUANTIZED = {"Linear4bit": 4, "Linear8bitLt": 8}
_BLOCK = 64  # 4-bit weights that share a scale
_CODES = 4 * (16 + 256 + 2)  # a 4-bit matrix's tables of levels, for its weights and for its scales


@dataclass(frozen=True)
class Weight:
    shape: tuple[int, ...]
    size: float  # bytes an element
    trained: bool
    embedding: bool = False
    scales: int = 0  # bytes beside a quantized weight

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def is_stack(self) -> bool:
        """Whether it has a matrix for each expert. A convolution's weight has three sides too, of which one is 1."""
        return len(self.shape) == 3 and min(self.shape) > 1

    @property
    def stored(self) -> int:
        """The elements that an engine sees: two 4-bit weights make one."""
        return min(self.count, self.nbytes)

    @property
    def nbytes(self) -> int:
        return math.ceil(self.count * self.size)


def weights_of(model: nn.Module, bits: int | None = None, double_quant: bool = True) -> dict[nn.Parameter, Weight]:
    """`bits` and `double_quant` describe a quantization that is still to come."""
    head = causal_lm(model).get_output_embeddings()
    spared = set(head.modules()) if head is not None else set()
    if bits:
        spared |= {m for name in left_alone(causal_lm(model)) for m in causal_lm(model).get_submodule(name).modules()}
    found: dict[nn.Parameter, Weight] = {}
    for name, module in model.named_modules():
        for key, parameter in module.named_parameters(recurse=False):
            trained, kind = parameter.requires_grad, _QUANTIZED.get(type(module).__name__)
            if (
                key == "weight"
                and is_matrix(name, module)
                and (kind or (bits and not trained and module not in spared))
            ):
                nested = getattr(getattr(parameter, "quant_state", None), "nested", double_quant)
                weight = _quantized(sides(module), kind or bits, nested)
            elif stack := quantized_stacks(module).get(key):
                weight = _quantized(tuple(stack.state.shape), 4, stack.state.nested)
            elif bits == 4 and not trained and is_expert_stack(module, parameter):
                weight = _quantized(shape(parameter), 4, double_quant)
            else:
                weight = Weight(shape(parameter), parameter.element_size(), trained, isinstance(module, nn.Embedding))
            found.setdefault(parameter, weight)
    return found


def _quantized(matrix: tuple[int, ...], bits: Any, double_quant: bool) -> Weight:
    if bits == 8:
        return Weight(matrix, 1, trained=False, scales=4 * matrix[0])
    blocks = math.ceil(math.prod(matrix) / _BLOCK)
    scales = blocks + 4 * math.ceil(blocks / 256) if double_quant else 4 * blocks
    return Weight(matrix, bits / 8, trained=False, scales=scales + _CODES)


def shape(parameter: Any) -> tuple[int, ...]:
    """The whole shape, although ZeRO-3 leaves an empty tensor in a parameter's place."""
    return tuple(getattr(parameter, "ds_shape", parameter.shape))


def is_matrix(name: str, module: nn.Module) -> bool:
    return "lora_" not in name and (isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D")


def sides(module: Any) -> tuple[int, ...]:
    """A matrix's outputs and inputs."""
    return (module.out_features, module.in_features) if isinstance(module, nn.Linear) else shape(module.weight)[::-1]
