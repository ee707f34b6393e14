"""cuda_graphs.py on a GPU, and on a CPU with a recorded list of operators in place of each CUDA graph."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from model_case import ModelCase
from torch.random import fork_rng
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from nanoweather import distributed, registry
from nanoweather.training import cuda_graphs

REPLAYABLE_MODELS = [name for name in registry.MODELS if hasattr(registry.load_model_module(name), "REPLAY")]


class OperatorRecorder(TorchDispatchMode):
    """Like a CUDA graph, replays the same operators on the same memory, without the Python code between them."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args, kwargs=None):
        result = operator(*args, **kwargs or {})
        if not operator.is_view and torch.Tag.inplace_view not in operator.tags:
            aliases = tree_map_only(torch.Tensor, lambda tensor: tensor.data, (args, kwargs or {}, result))
            self.calls.append((operator, *aliases))
        return result

    def replay(self):
        for operator, args, kwargs, result in self.calls:
            for recorded, computed in zip(tree_leaves(result), tree_leaves(operator(*args, **kwargs)), strict=True):
                if isinstance(recorded, torch.Tensor):
                    recorded.copy_(computed)


@contextlib.contextmanager
def emulate_cuda_graphs():
    stream_mocks = {name: mock.MagicMock() for name in ("Stream", "current_stream", "graph_pool_handle")}
    with (
        mock.patch.multiple(torch.cuda, CUDAGraph=OperatorRecorder, graph=lambda graph, *_: graph, **stream_mocks),
        mock.patch("torch.cuda.stream", contextlib.nullcontext),
        mock.patch("torch.random.fork_rng", lambda devices, **options: fork_rng([], **options)),
    ):
        yield


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    with emulate_cuda_graphs() if request.param == "cpu" else contextlib.nullcontext():
        yield request.param


def compute_losses_and_gradients(case, model, batches):
    """Return the loss terms, and the flattened gradient summed over `batches`."""
    case.model.train().zero_grad()
    losses = []
    for seed, batch in enumerate(batches):
        torch.manual_seed(seed)

        def compute_loss(prediction, lead_index, batch=batch):
            return F.mse_loss(prediction, batch["targets"][:, lead_index])

        rollout = case.module.rollout(model, case.config, batch, compute_loss, case.stage)
        autocast = distributed.autocast("bf16" if batch["history"].is_cuda else "fp32")
        for term in iter(autocast(rollout.__next__), None):
            term.backward()
            losses.append(term.item())
    return losses, torch.cat([parameter.grad.flatten() for parameter in case.model.parameters()])


@pytest.mark.parametrize("name", REPLAYABLE_MODELS)
def test_replay_matches_eager_for_new_inputs_weights_and_seeds(name, device):
    case = ModelCase(name, leads=2, frames=2, drop_path=0.4)
    tolerance = dict(cpu=1e-5, cuda=0.02)[device]
    graphed_model = cuda_graphs.GraphedModel(case.model.to(device))
    for _ in range(2):
        case.perturb_weights()
        batches = [{key: value.to(device) for key, value in case.make_batch(3, size).items()} for size in (2, 1, 2)]
        expected_losses, expected_gradient = compute_losses_and_gradients(case, case.model, batches)
        losses, gradient = compute_losses_and_gradients(case, graphed_model, batches)
        assert losses == pytest.approx(expected_losses, rel=1e-4)
        assert (gradient - expected_gradient).norm() < tolerance * expected_gradient.norm()


def test_backward_through_an_overwritten_replay_raises(device):
    model = cuda_graphs.GraphedModel(torch.nn.Linear(2, 2).to(device))
    inputs = torch.ones(2, device=device)
    with pytest.raises(RuntimeError, match="inplace"):
        (model(inputs) + model(2 * inputs)).sum().backward()


def test_replay_refuses_inputs_that_require_a_gradient(device):
    model = cuda_graphs.GraphedModel(torch.nn.Linear(2, 2).to(device))
    with pytest.raises(ValueError, match="detach"):
        model(model(torch.ones(2, device=device)))
