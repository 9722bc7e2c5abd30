"""Sources of guesses. Each implements `specdec.decoding.proposal.Drafter`."""
