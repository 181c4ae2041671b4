"""Writing ONNX nodes as function calls."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

FLOAT, INT64, BOOL, DOUBLE = 1, 7, 9, 11  # ONNX's numbers for these types

Type = tuple[int, Sequence[int | str | None]]  # of a tensor: its elements and its shape
COUNTER: Type = INT64, []
CONDITION: Type = BOOL, []


class Operators:
    """`op.Add(x, 1.0)` records a node, and returns the name of its output.

    An input that is not a name becomes a constant. Python's numbers are int64 and float64.
    """

    def __init__(self, onnx: Any) -> None:
        self.onnx = onnx
        self.nodes: list[Any] = []
        self._names = (f"solo/{number}" for number in itertools.count())

    def __getattr__(self, operator: str) -> Callable[..., str]:
        return partial(self._node, operator)

    def _node(self, operator: str, *inputs: Any, output: str = "", **attributes: Any) -> str:
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        output = output or next(self._names)
        self.nodes.append(self.onnx.helper.make_node(operator, names, [output], **attributes))
        return output

    def _constant(self, value: Any) -> str:
        return self.Constant(value=self.onnx.numpy_helper.from_array(np.asarray(value)))

    def subgraph(
        self, body: Callable[..., list[str]], inputs: Sequence[Type], outputs: Sequence[Type]
    ) -> Any:
        """The nodes that `body` records, for an If or a Loop."""
        outer, self.nodes = self.nodes, []
        arguments = [next(self._names) for _ in inputs]
        results = body(*arguments)
        inner, self.nodes = self.nodes, outer
        name = next(self._names)
        ends = self.typed(arguments, inputs), self.typed(results, outputs)
        return self.onnx.helper.make_graph(inner, name, *ends)

    def typed(self, names: Sequence[str], types: Sequence[Type]) -> list[Any]:
        describe = self.onnx.helper.make_tensor_value_info
        return [describe(name, *kind) for name, kind in zip(names, types, strict=True)]

    def number_of(self, dtype: np.dtype) -> int:
        return int(self.onnx.helper.np_dtype_to_tensor_dtype(dtype))

    def top(self, values: str, most: int) -> tuple[str, str]:
        """The largest of (N,) `values` in order, and their positions."""
        count = self.Min(self.Shape(values), [most])
        outputs = next(self._names), next(self._names)
        self.nodes.append(self.onnx.helper.make_node("TopK", [values, count], outputs))
        return outputs

    def joined(
        self, count: str, part: Callable[[str], str], empty: str, kind: Type, axis: int
    ) -> str:
        """A Loop that joins `part` of each number below `count` to `empty`. They may differ in
        their length along `axis`. The number is a float64 scalar, as is `count`."""

        def step(number: str, condition: str, so_far: str) -> list[str]:
            longer = self.Concat(so_far, part(self.Cast(number, to=DOUBLE)), axis=axis)
            return [self.Identity(condition), longer]

        body = self.subgraph(step, [COUNTER, CONDITION, kind], [CONDITION, kind])
        return self.Loop(self.Cast(count, to=INT64), True, empty, body=body)

    def replace_nodes(self, graph: Any, inputs: Sequence[Any]) -> None:
        """Give `graph` the recorded nodes, among which may be its own, and these inputs."""
        copied = self.onnx.helper.make_graph(self.nodes, "copied", inputs, [])
        del graph.node[:], graph.input[:]
        graph.node.extend(copied.node)
        graph.input.extend(copied.input)
