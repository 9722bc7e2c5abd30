"""Checks and measures specdec on a GPU with no network. docs/gpu-check.md is the manual.

shapes, record, blueprints, bundles    models with random weights, made by the exporter's own lowering
plan, runner                           the checks in order, each in a process of its own
bench, script, card                    how a check loads its models, scripts their choices, and calls CUDA
internals                              all that reaches past the runtime's public interface
real, logits, repeats, guarantees, rtx     the checks that can fail
passes, rounds, race                       the checks that measure
"""
