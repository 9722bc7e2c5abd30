"""Runs a bundle's graphs on ONNX Runtime, behind `specdec.model.Model`. Read runner.py first.

runner            one forward pass, over a device, a layout and a list of states
devices/          where memory lies and how a pass is launched: the host, CUDA, WebGPU
layouts/          how a graph is told about a batch and its KV cache: paged, or contiguous behind an adapter
states/           what a pass keeps beside keys and values: recurrent states, a head's hidden states, images
encoder           the vision encoder, on a thread of its own
providers/        what differs between ONNX Runtime's execution providers, and why one is unavailable
load, session     from a bundle's entry to a runner; a graph opened on a provider
graph_choice      which of a variant's graphs is run
graph             the names and shapes of a graph's inputs and outputs
kernels           our own operators for the CPU, and for CUDA
machine/          the processors and memory that this process may use, on each operating system
padding, probe    the sizes of pass that round alike on this machine
"""

from specdec.backend.load import head_variant, load_decoder, load_head
from specdec.backend.machine import available_memory, default_threads
from specdec.backend.providers import PROVIDERS, Provider, choose_provider, pick_variant
from specdec.backend.runner import ModelRunner
from specdec.backend.settings import LoadSettings, Role

__all__ = [
    "PROVIDERS",
    "LoadSettings",
    "ModelRunner",
    "Provider",
    "Role",
    "available_memory",
    "choose_provider",
    "default_threads",
    "head_variant",
    "load_decoder",
    "load_head",
    "pick_variant",
]
