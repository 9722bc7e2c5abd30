"""Answers a question with the model in the folder `bundle`, which lies beside this program."""

import argparse
import sys
from pathlib import Path

from specdec import Engine, SpecdecError


def bundle_folder() -> Path:
    # In a frozen program, __file__ lies among the unpacked modules, and sys.executable is the program.
    program = sys.executable if getattr(sys, "frozen", False) else __file__
    return Path(program).resolve().parent / "bundle"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question")
    parser.add_argument("--regex", help="a pattern that the answer must match, such as 'yes|no'")
    parser.add_argument("--max-tokens", type=int, default=200)
    arguments = parser.parse_args()

    messages = [{"role": "user", "content": arguments.question}]
    try:
        with Engine.load(bundle_folder()) as engine:
            for chunk in engine.stream(messages, regex=arguments.regex, max_tokens=arguments.max_tokens):
                # As UTF-8, since a pipe on Windows would otherwise refuse most of the world's characters.
                sys.stdout.buffer.write(chunk.content.encode())
                sys.stdout.buffer.flush()
    except SpecdecError as error:
        sys.exit(f"Error: {error}")
    print()


if __name__ == "__main__":
    main()
