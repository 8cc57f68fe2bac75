"""A tensor with a `grad_fn` arrives with its values. The graph behind it cannot be sent."""

from __future__ import annotations

import functools
from typing import Any

from nbsafeloader.base import torch_private
from nbsafeloader.base.errors import Obstacle
from nbsafeloader.objects.steps import Call
from nbsafeloader.shipping import received, standins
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

    if not (job := received.current()).watches_gradients:
        job.watches_gradients = True
        torch_private.RUN_BACKWARD.wrap(job.changes, _check_graph)
    with torch.inference_mode(False), torch.enable_grad():
        leaf = torch.zeros((), requires_grad=True)
        return note_arrival(_graph_end().apply(leaf, [values, graph]))


def note_arrival(tensor: Any) -> Any:
    """Only a tensor that was sent can be part of a graph that was not."""
    received.current().differentiable.add(id(tensor))
    return tensor


def _check_graph(run: Any, outputs: Any, *args: Any, **kwargs: Any) -> Any:
    """Asked for some inputs only, torch would skip our node, whose graph may have led to them."""
    inputs = args[3] if len(args) > 3 else kwargs.get("inputs", ())
    sent = [each for each in inputs if id(each) in received.current().differentiable]
    nodes, met = [getattr(each, "grad_fn", None) for each in outputs if sent], set()
    for node in nodes:
        if node is not None and node not in met:
            met.add(node)
            graph = getattr(node, "graph", None)
            if type(graph) is StandIn and any(each.grad_fn is not node for each in sent):
                standins.trip(graph)
            nodes += (earlier for earlier, _ in node.next_functions)
    return run(outputs, *args, **kwargs)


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
