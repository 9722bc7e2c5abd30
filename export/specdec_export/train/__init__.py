"""Trains an EAGLE-3 or DSpark head on a target's own answers. docs/train-head.md is the manual.

cli, api     the command and the function
loop         takes turns at making data and at training, until the time is up
prompts      the user's prompts; `invented` makes some where there are none
target       answers prompts, and records the hidden states on the way
store        those records, on disk
kinds        what a run needs of each kind of head
head         EAGLE-3's network; `dspark` has DSpark's, and `network` what they share
start        their first weights
objective    the loss and the acceptance rate
muon         the optimiser
folder       the output: a head in the layout of `speculators`, its curve, and the state to resume from
"""
