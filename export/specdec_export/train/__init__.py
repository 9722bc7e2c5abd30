"""Trains a head, or distils a draft model, on a target's own answers. docs/train-head.md and distill.md are
the manual.

cli, api        the commands and the functions
workspace       the lock, and the folder that a run resumes from
loop            takes turns at making data and at training, until the time is up
prompts         the user's prompts; `invented` makes some where there are none
target          answers prompts in torch, and records the hidden states; `bundle_target` does so from a bundle
store           those records, on disk

head_learner    trains a head
kinds           what that needs of each kind of head
head            EAGLE-3's network; `dspark` has DSpark's, and `network` what they share
start           their first weights
objective       the loss and the acceptance rate
muon            the optimiser
folder          the output: a head in the layout of `speculators`, and the curve

draft_learner   trains a draft model
rounded         its linear layers in 4 bits
packing         several records in one of its passes
draft_folder    the output: a checkpoint with its rounding
"""
