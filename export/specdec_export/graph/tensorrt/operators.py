"""The parts of a decoder, as TensorRT's parser takes them from release 10.15 on."""

from specdec_export.graph.builder import Graph
from specdec_export.graph.operators import BuiltinOperators
from specdec_export.graph.tensorrt.attention import InPlaceAttention
from specdec_export.graph.tensorrt.weights import DequantizedWeights
from specdec_export.graph.weights.floats import FloatWeights
from specdec_export.plan.builds import Build

TENSORRT_OPSET = 24
"""The first with TensorScatter."""


class TensorRTOperators(BuiltinOperators):
    """Norms and activations are the standard graph's, since TensorRT fuses those by itself."""

    def __init__(self, graph: Graph, build: Build) -> None:
        weights = DequantizedWeights(graph, build) if build.quantized else FloatWeights(graph)
        super().__init__(graph, build, weights, build.dtype, fused=False, ragged=True)
        self.attend = InPlaceAttention(graph, self.normalize)
