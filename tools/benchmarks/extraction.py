"""Whether a schema costs the answer: the same extraction prompts, greedy, with and without `json_schema`.

An answer without a schema is read leniently: its first JSON object counts, whatever stands around it.

\b
free         no schema
schema       a schema with no descriptions, which the model is not shown
compact      the same, with no white space allowed
shown        the same, with one description at its top, so that the model is shown it
described    the fields are named f1, f2, ..., and only their descriptions say what they hold
undescribed  the same without the descriptions
"""

import json
from typing import Any

import click

from specdec import Engine
from specdec.bench.summary import table

CASES: tuple[tuple[str, dict[str, Any]], ...] = (
    ("Marta Kowalska, 34, lives in Gdansk.", {"name": "Marta Kowalska", "age": 34, "city": "Gdansk"}),
    ("Order 5812 holds 3 lamps.", {"order_number": 5812, "quantity": 3}),
    ("It was -7 degrees in Tromso today.", {"city": "Tromso", "temperature": -7}),
    ("The kettle costs 24.99 and is in stock.", {"product": "kettle", "price": 24.99, "in_stock": True}),
    ("Flight LH441 leaves from gate 17.", {"flight": "LH441", "gate": 17}),
    ("Mary Shelley published Frankenstein in 1818.", {"title": "Frankenstein", "year": 1818}),
    ("Write to Omar at omar@example.org.", {"name": "Omar", "email": "omar@example.org"}),
    ("The server db2 listens on port 5433.", {"server": "db2", "port": 5433}),
    ("Leeds beat Derby by 4 goals to 1.", {"winner": "Leeds", "winner_goals": 4, "loser_goals": 1}),
    ("The balance of account 77 is -120.5.", {"account": 77, "balance": -120.5}),
    ("Mix flour, eggs and milk for 5 minutes.", {"ingredients": ["flour", "eggs", "milk"], "minutes": 5}),
    ("Room 204 has 2 beds and no balcony.", {"room": 204, "beds": 2, "has_balcony": False}),
    ("Priya gave the film 9 points.", {"reviewer": "Priya", "points": 9}),
    ("The parcel weighs 1.75 kg and goes to Lima.", {"weight_kg": 1.75, "destination": "Lima"}),
    ("The winning numbers are 8, 19 and 42.", {"numbers": [8, 19, 42]}),
    ("The request for /login failed with status 503.", {"path": "/login", "status": 503}),
    ("Bruno is a beagle, and is 6 years old.", {"name": "Bruno", "breed": "beagle", "age": 6}),
    ("The camp is at latitude -33.9, longitude 18.4.", {"latitude": -33.9, "longitude": 18.4}),
    ("Ken sold 250 tickets and refunded 12.", {"sold": 250, "refunded": 12}),
    ("Invoice A-93 for 640 euros is not paid.", {"invoice": "A-93", "amount": 640, "paid": False}),
)
MODES = ("free", "schema", "compact", "shown", "described", "undescribed")
TYPES = {str: "string", int: "integer", float: "number", bool: "boolean"}


def schema_of(value: Any) -> dict[str, Any]:
    if isinstance(value, dict):
        fields = {name: schema_of(field) for name, field in value.items()}
        return {"type": "object", "properties": fields, "required": [*fields], "additionalProperties": False}
    if isinstance(value, list):
        return {"type": "array", "items": schema_of(value[0])}
    return {"type": TYPES[type(value)]}


def task(mode: str, fields: dict[str, Any]) -> tuple[str, dict[str, Any] | None, dict[str, Any]]:
    """What the prompt asks for, the schema, and the right answer."""
    if mode in ("described", "undescribed"):
        expected = {f"f{number}": value for number, value in enumerate(fields.values(), 1)}
        schema = schema_of(expected)
        if mode == "described":
            for field, name in zip(schema["properties"].values(), fields, strict=True):
                field["description"] = name.replace("_", " ")
        return "the fields", schema, expected
    schemas = {
        "schema": schema_of(fields),
        "compact": schema_of(fields) | {"x-guidance": {"whitespace_flexible": False}},
        "shown": {"description": "Facts from the text."} | schema_of(fields),
    }
    return ", ".join(fields), schemas.get(mode), fields


def right_fields(answer: str, expected: dict[str, Any]) -> int:
    """Case makes no difference, nor do quotes around a number."""
    try:
        found = json.JSONDecoder().raw_decode(answer, answer.index("{"))[0]
    except ValueError:
        return 0
    return sum(str(found.get(name)).lower() == str(value).lower() for name, value in expected.items())


@click.command(help=__doc__)
@click.argument("bundle")
@click.option("--mode", "modes", type=click.Choice(MODES), multiple=True, help="Default: all.")
@click.option("--speculate", default="auto", show_default=True)
@click.option("--threads", type=int)
def main(bundle: str, modes: tuple[str, ...], speculate: str, threads: int | None) -> None:
    totals = {mode: [0, 0, 0, 0] for mode in modes or MODES}
    with Engine.load(bundle, threads=threads) as engine:
        for text, facts in CASES:
            for mode, total in totals.items():
                wanted, schema, expected = task(mode, facts)
                prompt = f"Extract {wanted} as a JSON object. Reply with JSON only.\n\n{text}"
                result = engine.generate(
                    [{"role": "user", "content": prompt}],
                    json_schema=schema,
                    max_tokens=80,
                    temperature=0,
                    speculate=speculate,
                    cache_key=mode,  # or lookup would copy the other mode's answer
                )
                right = right_fields(result.text, expected)
                click.echo(f"{mode:11} {right}/{len(expected)} {result.text!r}", err=True)
                figures = right == len(expected), right, len(result.token_ids), result.stats.rounds
                total[:] = map(sum, zip(total, figures, strict=True))
    fields = sum(len(expected) for _, expected in CASES)
    header = ("mode", f"right answers of {len(CASES)}", f"right fields of {fields}", "tokens", "rounds")
    click.echo(table(header, [[mode, *map(str, total)] for mode, total in totals.items()], labels=1))


if __name__ == "__main__":
    main()
