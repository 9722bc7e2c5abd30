"""Runs a bundle's graphs on ONNX Runtime, behind `specdec.model.Model`.

providers                      what differs between devices, and why one cannot load
load, session                  the loader, and a graph opened on a provider
kernels                        our own operators for the CPU
runner, cuda                   the buffers of one shape of pass: ONNX Runtime's, or those on our own stream
cache, step, decoder           a KV cache with a context for each slot, and a pass over it
blocks, paged_steps, paged     the same for a paged cache
recurrent, state, snapshots    the same with the recurrent layers of a hybrid
features                       the hidden states that a drafting head reads
stock, stock_cache             the same for graphs that other tools wrote
padding, probe                 the widths that round alike on this machine
"""

from specdec.backend.decoder import Decoder
from specdec.backend.load import head_variant, load_decoder, load_head
from specdec.backend.loaded import LoadedModel
from specdec.backend.machine import available_memory, default_threads
from specdec.backend.providers import PROVIDERS, Provider, choose_provider, pick_variant
from specdec.backend.settings import LoadSettings, Role

__all__ = [
    "PROVIDERS",
    "Decoder",
    "LoadSettings",
    "LoadedModel",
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
