"""PyInstaller runs this before the program's own code."""

from specdec.grammar.launch import freeze_support

freeze_support()
