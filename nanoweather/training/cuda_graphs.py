"""Runs a model's training calls as CUDA graphs, captured once for each input shape and then replayed.

A hybrid's step is tens of thousands of small kernels, which Python launches far more slowly than a GPU runs them.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


class CapturedCall:
    """The forward and backward graphs of one call. They read and write tensors at fixed addresses."""

    def __init__(
        self, call: Callable[[], Tensor], parameters: list[Tensor], stream: torch.cuda.Stream, memory_pool: Any
    ) -> None:
        self.forward_graph = torch.cuda.CUDAGraph()
        self.backward_graph = torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        # A resumed run captures at another step, so capturing must not advance the random number generator.
        with torch.random.fork_rng([stream.device]), torch.cuda.stream(stream):
            output = call()  # the warm-up pass also compiles
            self.grad_output = torch.zeros_like(output)
            torch.autograd.grad(output, parameters, self.grad_output, allow_unused=True)
            # The capture mode "thread_local" lets the loader's threads keep copying batches.
            with torch.cuda.graph(self.forward_graph, memory_pool, stream, "thread_local"):
                output = call()
            with torch.cuda.graph(self.backward_graph, memory_pool, stream, "thread_local"):
                self.gradients = torch.autograd.grad(output, parameters, self.grad_output, allow_unused=True)
        self.output = output.detach()


class ReplayFunction(torch.autograd.Function):
    """Replays a CapturedCall as one autograd node.

    Every replay overwrites the activations and increments `version_counter` in place, so autograd raises an error
    for the backward pass of an earlier call.
    """

    @staticmethod
    def forward(ctx: Any, captured: CapturedCall, version_counter: Tensor, *parameters: Tensor) -> Tensor:
        ctx.captured = captured
        ctx.save_for_backward(version_counter)
        captured.forward_graph.replay()
        return captured.output.clone()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        (version_counter,) = ctx.saved_tensors
        version_counter.add_(1)
        ctx.captured.grad_output.copy_(grad_output)
        ctx.captured.backward_graph.replay()
        return None, None, *ctx.captured.gradients


class GraphedModel(nn.Module):
    """Wraps `model`, which must return one tensor and launch the same kernels for all inputs of one shape.

    Each call's backward pass must precede the next call, and computes gradients for the parameters only.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.trainable = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        self.captures: dict[str, tuple[dict[Any, Any], CapturedCall]] = {}  # by the signature of the inputs
        self.stream = torch.cuda.Stream()
        self.memory_pool = torch.cuda.graph_pool_handle()
        self.version_counter = torch.zeros(())

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        inputs: dict[Any, Any] = dict(enumerate(args)) | kwargs
        tensors = {name: value for name, value in inputs.items() if isinstance(value, Tensor)}
        if any(tensor.requires_grad for tensor in tensors.values()):
            raise ValueError("a replayed model computes no gradient for its inputs: detach them, or omit --replay")
        signature = repr(inputs | {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()})
        if signature not in self.captures:
            static_inputs = inputs | {name: tensor.clone() for name, tensor in tensors.items()}
            static_args = tuple(static_inputs[index] for index in range(len(args)))
            static_kwargs = {name: static_inputs[name] for name in kwargs}
            self.captures[signature] = static_inputs, self.capture_call(static_args, static_kwargs)
        static_inputs, captured = self.captures[signature]
        for name, tensor in tensors.items():
            static_inputs[name].copy_(tensor)
        return ReplayFunction.apply(captured, self.version_counter.add_(1), *self.trainable.values())

    def capture_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> CapturedCall:
        """Capture `model(*args, **kwargs)` under the current autocast state."""
        # The aliases share the parameters' memory, but not their hooks or gradient accumulators.
        aliases: dict[str, Tensor] = {name: nn.Parameter(value.detach()) for name, value in self.trainable.items()}
        autocast = torch.autocast("cuda", enabled=torch.is_autocast_enabled("cuda"), cache_enabled=False)
        call = autocast(lambda: torch.func.functional_call(self.model, aliases, args, kwargs))
        with torch.autocast("cuda", enabled=False):  # the backward pass runs outside autocast
            return CapturedCall(call, list(aliases.values()), self.stream, self.memory_pool)
