"""Writes a CPU graph for specdec's own operators. docs/kernel.md describes them.

operators    one node for each part of the decoder
panels       weights in the layout that the operators read
folding      moves norms and residuals into the products beside them
fallback     each operator in stock ones, for a runtime that lacks the library
"""

from specdec_export.kernel.operators import KernelOperators

__all__ = ["KernelOperators"]
