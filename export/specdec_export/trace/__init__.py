"""Stage 2: finds the parts of a model and how they are connected. It reads no weight.

parts       the records that later stages work on: Embedding, Norm, Attention, Experts and so on
modules     finds the parts among transformers' modules, with attention, feed_forward, experts and recurrent
reader      describes one module, for those four
tree        a model's modules by their paths, and miniatures of them with made-up weights
probe       picks the description that computes what a module's miniature computes, or refuses the module
arithmetic  what each kind of part computes, for that comparison
rehearsal   runs the model with a stand-in for each part, which shows its masks, its rotary and its wiring
tracer      traces the forward pass, with one of the placeholders for each part
nodes       picks the nodes of a trace that matter
"""
