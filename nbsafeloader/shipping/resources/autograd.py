"""A tensor with a `grad_fn` arrives with its values. The graph behind it cannot be sent."""

from __future__ import annotations

import functools
from typing import Any

from nbsafeloader.base.errors import Obstacle
from nbsafeloader.objects.steps import Call
from nbsafeloader.shipping import standins
from nbsafeloader.shipping.standins import StandIn

IN_A_GRAPH = Obstacle(
    "it is part of an autograd graph", "Keep tensor.detach() in place of the tensor."
)


def arguments_for(tensor: Any) -> tuple[Any, ...]:
    """Those of `rebuild`."""
    return tensor.detach(), Call(StandIn, Obstacle.of(type(tensor), IN_A_GRAPH))


def rebuild(values: Any, graph: StandIn) -> Any:
    """It still requires grad and is no leaf. A backward pass that reaches it uses the stand-in."""
    import torch

    with torch.inference_mode(False), torch.enable_grad():
        return _graph_end().apply(torch.zeros((), requires_grad=True), [values, graph])


@functools.cache
def _graph_end() -> Any:
    import torch

    class UnsentGraph(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, _leaf: Any, hidden: list[Any]) -> Any:
            values, context.graph = hidden  # in a list, or the result would count as a view
            return values

        @staticmethod
        def backward(context: Any, *_gradients: Any) -> Any:
            standins.trip(context.graph)

    return UnsentGraph
