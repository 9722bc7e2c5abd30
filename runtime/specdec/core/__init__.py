"""The decoding loop. Read round.py first."""
