"""Checks and measures specdec on a GPU with no network and no checkpoint. docs/gpu.md is the manual.

record, blueprints, bundles    models with random weights, made by the exporter's own lowering
plan, runner                   the checks in order, each in a process of its own
bench, script                  how a check loads its models, and scripts their choices
correctness, speed             the checks themselves
"""
