"""Builds and checks the files of a release: a wheel for each platform, and the sdist."""
