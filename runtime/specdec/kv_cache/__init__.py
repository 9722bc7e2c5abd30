"""The paged KV cache of one model (Kwon et al., 2023): which blocks hold which tokens. Read in this order:

block_pool      blocks: their users, their hashes, and which free one is reused next
block_table     one sequence's blocks
matching        finds a text's cached blocks
boundaries      the only lengths at which anonymous callers may reuse a text
prefix_cache    gives those blocks to a sequence, and publishes those that it has computed
model_cache     runs the model's passes over the tables
batch           from the sequences' inputs to the arrays of a pass
snapshots       a hybrid's recurrent states, which hang on blocks
disk            blocks in a folder, where they survive a restart
scorer          runs a model with no scheduler, for checks and tools

The backend holds the memory. core/kv_cache_manager.py decides which sequences get some.
"""

from specdec.kv_cache.batch import SequenceInput
from specdec.kv_cache.block_pool import PUBLIC, Anonymous, Owner, common_prefix
from specdec.kv_cache.block_table import BlockTable
from specdec.kv_cache.boundaries import Boundaries
from specdec.kv_cache.disk import DiskCache
from specdec.kv_cache.model_cache import ModelCache
from specdec.kv_cache.scorer import Scorer

__all__ = [
    "PUBLIC",
    "Anonymous",
    "BlockTable",
    "Boundaries",
    "DiskCache",
    "ModelCache",
    "Owner",
    "Scorer",
    "SequenceInput",
    "common_prefix",
]
