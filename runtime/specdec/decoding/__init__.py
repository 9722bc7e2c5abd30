"""The former home of `specdec.speculation.proposal`, whose path the manual has named."""
