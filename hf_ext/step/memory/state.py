"""What a rank holds through a whole step under each engine: weights, gradients and the optimizer's state."""

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from itertools import accumulate

from hf_ext.model.sharded import FSDP_SPLITS_INTEGERS
from hf_ext.step.memory.weight_sizes import Weight

# Values that an optimizer keeps for each weight, by the first word found in its name. Adam's kind keeps two.
_MOMENTS = {"schedule_free_sgd": 1, "sgd": 0, "ademamix": 3, "grokadamw": 3, "lion": 1, "rmsprop": 1, "adagrad": 1}
_SMALLEST_IN_8_BITS = 4096  # elements; bitsandbytes keeps a smaller tensor's state in fp32
_ODDS = 64  # bytes for each tensor: a count of steps, a scale, padding
_LOOSE = 2**15  # bytes of a step's ids and of random states
_ALL_REDUCED_AT_ONCE = 500_000_000  # elements, by DeepSpeed without ZeRO


@dataclass(frozen=True)
class Engine:
    """How a run is spread over its ranks. With one rank, "ddp" is a plain process."""

    name: str = "ddp"  # or "fsdp", or "deepspeed"
    ranks: int = 1
    stage: int = 0  # ZeRO's. FSDP splits what stage 3 does.
    offloads_optimizer: bool = False
    offloads_weights: bool = False
    reshards: bool = True  # FSDP frees a layer's weights between its forward and its backward pass
    # DeepSpeed's settings, with sizes in elements:
    accumulates_in_fp32: bool = False
    overlaps: bool = False
    bucket: int = 0
    persistent: int = 0  # a weight up to this size stays gathered
    prefetch: int = 0
    reuse_distance: int = 0
    sub_group: int = 0


@dataclass(frozen=True)
class Optimizer:
    name: str = "adamw_torch"  # as in TrainingArguments
    extras: int = 0  # moments that `optim_args` switches on

    def state(self, weight: Weight) -> int:
        if "adafactor" in self.name:  # a mean for each row and column, unless the tensor is flat
            shape = weight.shape
            return _ODDS + 4 * (weight.count // shape[-1] + weight.count // shape[-2] if shape[1:] else weight.count)
        moments = self.extras + next((count for word, count in _MOMENTS.items() if word in self.name), 2)
        size = 4 if any(word in self.name for word in ("bit", "bnb", "ademamix")) else weight.size
        # Trainer exempts embeddings from bitsandbytes' 8 bits.
        if self.name.endswith(("8bit", "4bit")) and weight.count >= _SMALLEST_IN_8_BITS and not weight.embedding:
            size = 1 + 4 / 256 if "8bit" in self.name else 0.5 + 4 / 128
        return _ODDS + math.ceil(moments * size * weight.count)

    def workspace(self, tensors: Sequence[Weight], gpu: bool) -> int:
        """What its step allocates for a moment. PyTorch's plain ones take a GPU's tensors all at once."""
        if not tensors or any(word in self.name for word in ("fused", "bit", "bnb", "ademamix", "sgd")):
            return 0
        if gpu and self.name in ("adamw_torch", "adagrad", "rmsprop"):
            return sum(tensor.nbytes for tensor in tensors)
        return 2 * 4 * max(tensor.count for tensor in tensors)


@dataclass(frozen=True)
class State:
    """Bytes on the rank that holds the most."""

    weights: int = 0
    gradients: int = 0  # with the engine's buckets
    optimizer: int = 0  # with the master weights
    update: int = 0  # more while the optimizer steps, when no activations are left
    prepared: int = 0  # the part of `gradients` and `optimizer` that the engine allocates before the first step
    host: int = 0  # offloaded, and in none of the above


def lasting_state(weights: Sequence[Weight], engine: Engine, optimizer: Optimizer, size: int, gpu: bool) -> State:
    """`size` is the bytes of an element in the compute type. A CPU is its own host, so there offload frees nothing."""
    if engine.name == "deepspeed":  # which holds the model in the compute type, and fp32 copies of what is trained
        # ZeRO-3 leaves PEFT's fp32 adapter as it is on a base that was split while loading: one without quantization.
        as_made = engine.stage == 3 and not all(w.trained for w in weights) and not any(w.scales for w in weights)
        weights = [w if w.scales or (w.trained and as_made) else replace(w, size=size) for w in weights]
        device, host = (_zero3 if engine.stage == 3 else _zero if engine.stage else _zero0)(
            weights, engine, optimizer, size, gpu and not engine.offloads_optimizer
        )
    else:
        device, host = _pytorch(weights, engine, optimizer, size, gpu and not engine.offloads_optimizer)
    # No engine splits or offloads a quantized weight's scales.
    device = replace(device, weights=device.weights + _LOOSE + sum(weight.scales + _ODDS for weight in weights))
    if gpu:
        return replace(device, host=host.weights + host.gradients + host.optimizer + host.update)
    return State(*map(sum, zip(astuple(device), astuple(host), strict=True)))


# Each of the following gives what stays on the device, and what is offloaded. `gpu` is where the optimizer steps.


def _pytorch(
    weights: Sequence[Weight], engine: Engine, optimizer: Optimizer, size: int, gpu: bool
) -> tuple[State, State]:
    if engine.name == "fsdp":  # In mixed precision, Accelerate widens what is trained.
        weights = [replace(w, size=4) if w.trained and size < 4 else w for w in weights]
        weights = [w if w.scales and not FSDP_SPLITS_INTEGERS else _rows(w, engine.ranks) for w in weights]
    trained = [weight for weight in weights if weight.trained]
    buckets = _nbytes(trained) if engine.name == "ddp" and engine.ranks > 1 else 0
    moments, workspace = sum(map(optimizer.state, trained)), optimizer.workspace(trained, gpu)
    state = State(_nbytes(weights), _nbytes(trained) + buckets, moments, workspace, prepared=buckets)
    return (State(), state) if engine.offloads_weights else (state, State())


def _zero0(weights: Sequence[Weight], _: Engine, optimizer: Optimizer, size: int, gpu: bool) -> tuple[State, State]:
    masters = [replace(weight, size=4) for weight in weights if weight.trained]
    count, copy = sum(weight.count for weight in masters), _nbytes(masters) * (size < 4)
    update = max(copy + optimizer.workspace(masters, gpu), size * min(count, _ALL_REDUCED_AT_ONCE))
    return State(_nbytes(weights), size * count, copy + sum(map(optimizer.state, masters)), update, copy), State()


def _zero(weights: Sequence[Weight], engine: Engine, optimizer: Optimizer, size: int, gpu: bool) -> tuple[State, State]:
    """Stages 1 and 2."""
    trained = [weight for weight in weights if weight.trained]
    count, largest = sum(w.count for w in trained), max((w.count for w in trained), default=0)
    share, summed = math.ceil(count / engine.ranks), 4 if engine.accumulates_in_fp32 else size
    stepping = _flat_optimizer(share, share, engine, optimizer, size, gpu)
    passing, each_pass = size * engine.bucket * (1 + engine.overlaps), engine.stage == 2 or engine.overlaps
    # Stage 1 sums whole gradients, and reduces them when a step ends. Stage 2 reduces each as it arrives.
    whole_sum = 4 * count * (engine.stage == 1 and summed > size)
    passing += size * count * (engine.stage == 1) + whole_sum
    if engine.offloads_optimizer:
        # A gradient that is too large for the bucket stays on the device until its pass ends.
        passing += size * (largest + each_pass * _reaching_into_a_share(trained, engine.ranks, above=engine.bucket))
        ready = (size + 4) * share + size * largest
        host = replace(stepping, gradients=ready + each_pass * size * share, prepared=stepping.prepared + ready)
        return State(_nbytes(weights), passing, prepared=size * largest), host
    reduced = _reaching_into_a_share(trained, engine.ranks)
    passing += reduced * (size * each_pass + summed * (engine.stage == 2))  # A pass's lie beside their sum so far.
    update, prepared = max(stepping.update, size * reduced), stepping.prepared + whole_sum
    return State(_nbytes(weights), passing, stepping.optimizer, update, prepared), State()


def _zero3(
    weights: Sequence[Weight], engine: Engine, optimizer: Optimizer, size: int, gpu: bool
) -> tuple[State, State]:
    shares = [Weight((math.ceil(w.count / engine.ranks),), w.size, trained=True) for w in weights if w.trained]
    share, wide = sum(part.count for part in shares), sum(part.count for part in shares if part.size == 4)
    # Weights in fp32 beside a 16-bit model have a bucket of their own.
    bucket = size * engine.bucket + 4 * min(engine.bucket, wide * engine.ranks) * (size < 4)
    at_once = min(share, engine.sub_group + max((part.count for part in shares), default=0))
    stepping = _flat_optimizer(share, at_once, engine, optimizer, size, gpu)
    gradients = (4 * share if engine.accumulates_in_fp32 else _nbytes(shares)) + 4 * share * engine.offloads_optimizer
    # A shard in fp32 is its own master, if both are in one place.
    spared = 4 * wide * (not engine.offloads_optimizer and not engine.offloads_weights)
    moments, prepared = stepping.optimizer - spared, stepping.prepared - spared + gradients
    stepping = replace(stepping, gradients=gradients, optimizer=moments, prepared=prepared)
    device, host = (State(), stepping) if engine.offloads_optimizer else (stepping, State())
    shards = sum(math.ceil(weight.nbytes / engine.ranks) for weight in weights)
    moved = shards * engine.offloads_weights
    kept = shards - moved + _nbytes([weight for weight in weights if weight.stored <= engine.persistent])
    device = replace(device, weights=kept, gradients=device.gradients + bucket, prepared=device.prepared + bucket)
    return device, replace(host, weights=moved)


def _flat_optimizer(share: int, at_once: int, engine: Engine, optimizer: Optimizer, size: int, gpu: bool) -> State:
    """ZeRO steps on flat fp32 tensors, one at a time."""
    moments = optimizer.state(Weight((share,), 4, trained=True))
    update = optimizer.workspace([Weight((at_once,), 4, trained=True)], gpu)
    if not engine.offloads_optimizer:  # Its gradient is first flattened and then widened. The host's is at hand.
        update = 4 * at_once + max(update, size * at_once * (size < 4))
    return State(optimizer=4 * share + moments, update=update, prepared=4 * share)


def _nbytes(weights: Sequence[Weight]) -> int:
    return sum(weight.nbytes for weight in weights)


def _rows(weight: Weight, ranks: int) -> Weight:
    """FSDP splits the first dimension, and pads it."""
    first, *others = weight.shape or (1,)
    return replace(weight, shape=(math.ceil(first / ranks), *others))


def _reaching_into_a_share(trained: Sequence[Weight], ranks: int, above: int = 0) -> int:
    """The most elements of whole weights that lie in one rank's share of each group: those that decay, and others."""
    most = 0
    for matrices in (True, False):
        counts = [weight.count for weight in trained if (len(weight.shape) > 1) == matrices]
        share = sum(counts) / ranks
        spans = [(end, count) for end, count in zip(accumulate(counts), counts, strict=True) if count > above]
        most += max(
            sum(count for end, count in spans if end > rank * share and end - count < (rank + 1) * share + 2 * ranks)
            for rank in range(ranks)
        )
    return most
