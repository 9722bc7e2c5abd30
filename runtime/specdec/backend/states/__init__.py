"""What a pass reads or writes beside keys and values.

base         the interface
recurrent    the states of a hybrid's recurrent layers
hidden       the target's hidden states, which a drafting head reads
transition_inputs   what a block head gives the host beside its logits
"""
