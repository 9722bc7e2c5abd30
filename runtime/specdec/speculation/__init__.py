"""Where draft tokens come from, and how many of them are worth verifying."""
