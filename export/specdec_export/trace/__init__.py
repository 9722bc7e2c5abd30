"""Stage 2: finds the parts of a model and how they are connected. It reads no weight.

parts       the records that later stages work on: Embedding, Norm, Attention, Experts and so on
modules     finds the parts among transformers' modules, with attention, feed_forward and recurrent
reader      describes one module, for those three
tracer      traces the forward pass, with one of the placeholders for each part
nodes       picks the nodes of a trace that matter
"""
