"""What this machine can run."""


def find_provider(name: str) -> None:
    return None
