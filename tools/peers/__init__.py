"""specdec beside its peers on the CPU. Run `python -m tools.peers --help` in a checkout."""
