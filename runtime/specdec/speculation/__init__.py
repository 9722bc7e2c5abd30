"""Where guesses come from, and how many are worth their time."""
