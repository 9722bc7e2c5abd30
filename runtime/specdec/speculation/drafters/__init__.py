"""Sources of guesses. Each implements `specdec.speculation.proposal.Drafter`."""
