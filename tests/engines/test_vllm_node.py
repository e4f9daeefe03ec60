"""A node is one op in a trace, and a plain call outside it."""

import torch

from kernelpick.engines.vllm.layers.node import node

scaled = node("test_scaled(Tensor x) -> Tensor", lambda x: x * x.shape[0], torch.empty_like)


def test_a_call_outside_the_trace_runs_none_of_a_parameters_python():
    seen = []

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, arguments=(), keywords=None):
            seen.append(function)
            return super().__torch_function__(function, types, arguments, keywords or {})

    x = torch.ones(3).as_subclass(Watched)
    assert scaled(x).tolist() == [3, 3, 3] and not seen
    assert x.shape == (3,) and seen


def test_a_trace_holds_only_the_node():
    graphs = []

    def backend(module, _):
        graphs.append([each.target for each in module.graph.nodes if each.op == "call_function"])
        return module

    with torch.compiler.set_stance("default"):
        compiled = torch.compile(scaled, backend=backend, fullgraph=True, dynamic=True)
        assert [compiled(torch.ones(size))[0] for size in (3, 500)] == [3, 500]
    assert graphs == [[torch.ops.kernelpick.test_scaled.default]]
