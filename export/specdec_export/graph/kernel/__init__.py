"""Writes a CPU graph for specdec's own operators. docs/kernel.md describes them.

operators    one node for each part of the decoder
inputs       the order of Linear's inputs
panels       weights in the layout that the operators read
folding      moves norms and residuals into the Linear nodes beside them
fallback     each operator in built-in ones, for a runtime that lacks the library
"""
