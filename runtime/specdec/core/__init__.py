"""The decoding loop. Read round.py first.

round                          schedule, propose, verify, accept, commit
scheduler, kv_cache_manager    which sequences run, and the blocks that they hold
draft                          what passes between the steps, and the interface to speculation
verify, accept, commit         the last three steps
sequence, loop                 a request in flight; the engine's thread
"""
