"""Writes a CPU graph for specdec's own operators. docs/kernel.md describes them.

operators    one node for each part of the decoder
experts      the node for a mixture of experts, and its weights
inputs       the order of Linear's and Experts' inputs
panels       weights in the layout that the operators read
folding      moves norms and residuals into the products beside them
fallback     each operator in built-in ones, for a runtime that lacks the library
"""
