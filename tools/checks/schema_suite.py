"""Counts the schemas of the JSON Schema Test Suite that compile, and the values that their grammars allow.

FOLDER is one draft's tests, such as tests/draft2020-12 of github.com/json-schema-org/JSON-Schema-Test-Suite.
It fails if an invalid value gets past a grammar or the validator, or if a refusal names none of its keywords.
"""

import json
import re
from collections import Counter
from pathlib import Path

import click
import tokenizers

from specdec.chat.templates import ChatTemplates
from specdec.errors import InvalidRequest
from specdec.grammar.compiler import Grammars
from specdec.grammar.grammar import Grammar
from specdec.tokenizer.tokenizer import Tokenizer

END = 256


def byte_tokenizer() -> Tokenizer:
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({char: i for i, char in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<end>"])
    return Tokenizer(backend, ChatTemplates({}, {}), "<end>")


def allows(grammar: Grammar, tokens: list[int]) -> bool:
    grammar.rewind(0)
    try:
        for token in [*tokens, END]:
            if not grammar.allows(token):
                return False
            grammar.advance(token)
    except InvalidRequest:  # a dead end
        return False
    return True


def names_a_keyword(refusal: str, schema: object) -> bool:
    words = set(re.findall(r"[$\w]+", refusal))
    return any(key in words for key in re.findall(r'"([$\w]{2,})": ', json.dumps(schema)) or ["false"])


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--verbose", is_flag=True, help="Print each refusal, and each valid value that is not allowed.")
def main(folder: Path, verbose: bool) -> None:
    tokenizer, counts = byte_tokenizer(), Counter[str]()
    grammars = Grammars(tokenizer, END + 1, [END])
    for file in sorted(folder.glob("*.json")):
        for group in json.loads(file.read_bytes()):
            name, schema = f"{file.stem}: {group['description']}", group["schema"]
            counts["schemas"] += 1
            try:
                grammar = grammars.compile(json_schema=json.dumps(schema))
            except InvalidRequest as error:
                named = names_a_keyword(str(error), schema)
                counts["refusals that name no keyword"] += not named
                if verbose or not named:
                    click.echo(f"{'refused' if named else 'UNNAMED'} {name}: {error}", err=True)
                continue
            counts["schemas that compile"] += 1
            validator = grammars.validator({name: schema})
            for test in group["tests"]:
                text, kind = (
                    json.dumps(test["data"], ensure_ascii=False),
                    "valid" if test["valid"] else "invalid",
                )
                allowed = allows(grammar, tokenizer.encode(text, add_special_tokens=False))
                counts[f"their {kind} values"] += 1
                counts[f"their {kind} values that are allowed"] += allowed
                passes = not validator.fault(name, text)
                counts[f"their {kind} values that pass the validator"] += passes
                if passes != test["valid"] and (passes or verbose):
                    click.echo(f"{'PASSED' if passes else 'failed'} {name}: {text}", err=True)
                if allowed != test["valid"] and (allowed or verbose):
                    click.echo(f"{'ALLOWED' if allowed else 'missed'} {name}: {text}", err=True)
    for what, count in sorted(counts.items()):
        click.echo(f"{count:5} {what}")
    faults = ("that are allowed", "that pass the validator")
    if (
        any(counts[f"their invalid values {how}"] for how in faults)
        or counts["refusals that name no keyword"]
    ):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
