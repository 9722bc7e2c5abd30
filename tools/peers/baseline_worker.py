"""BUNDLE THREADS: another installation of specdec behind a pipe. It uses the public interface alone."""

import json
import sys

from specdec import Engine


def serve(bundle: str, threads: int) -> None:
    with Engine.load(bundle, provider="cpu", threads=threads, prefix_cache=False) as engine:
        print("{}", flush=True)
        for line in sys.stdin:
            result = engine.generate(**json.loads(line), temperature=0)
            stats, tokens = result.stats, result.token_ids
            timing = {
                "token_ids": tokens,
                "time_to_first_token": stats.time_to_first_token,
                "decode_seconds": (len(tokens) - 1) / stats.tokens_per_second
                if stats.tokens_per_second
                else 0.0,
                "rounds": stats.rounds,
                "drafted": stats.drafted,
                "accepted": stats.accepted,
            }
            print(json.dumps(timing), flush=True)


if __name__ == "__main__":
    serve(sys.argv[1], int(sys.argv[2]))
