"""The decoding loop: plan, propose, verify, accept, commit. NumPy alone. Start reading at round.py."""
