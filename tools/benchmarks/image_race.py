"""Ask a multimodal model about pictures through `specdec serve`, beside llama-server.

python -m tools.benchmarks.image_race BUNDLE [--peers WORK] [--llama-setting images-q8_0 ...]

Each picture is drawn here, and each server in turn gets the same chat request for it. llama-server does not
tell its encoder's time, so for all that is found alike: the time to the first token, less that of a prompt
which has as many tokens and no picture. A second question about the picture is shown apart.
"""

import base64
import io
import random
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import click
from PIL import Image, ImageDraw, ImageFont

from specdec.bench.summary import table
from tools.benchmarks.load import AUTO, COUNT
from tools.benchmarks.replay import in_turns, server_options, servers
from tools.live_server import LiveServer, events

_GOODS = ("Apples", "Bread", "Coffee", "Butter", "Rice", "Lemons", "Honey", "Pasta", "Olives", "Cheese")
_COLOURS = ("red", "green", "blue", "orange", "purple")
_OFF = "specdec, speculation off"


class Timing(NamedTuple):
    encoder: float
    prefill: float
    decoding: float
    follow_up: float
    read: int
    written: int


def _canvas(width: int, height: int, colour: str) -> tuple[Image.Image, ImageDraw.ImageDraw]:
    picture = Image.new("RGB", (width, height), colour)
    return picture, ImageDraw.Draw(picture)


def receipt(dice: random.Random) -> tuple[Image.Image, str]:
    picture, draw = _canvas(600, 1200, "white")
    for line, name in enumerate(dice.sample(_GOODS, len(_GOODS))):
        text = f"{name}   {dice.randint(1, 30)}.{dice.randint(10, 99)}"
        draw.text((60, 80 + 105 * line), text, "black", ImageFont.load_default(56))
    return picture, "List every line of this receipt."


def chart(dice: random.Random) -> tuple[Image.Image, str]:
    picture, draw = _canvas(1280, 640, "white")
    for place, (name, colour) in enumerate(zip(dice.sample(_GOODS, 5), _COLOURS, strict=True)):
        left, value = 80 + 235 * place, dice.randint(10, 45)
        draw.rectangle((left, 560 - 10 * value, left + 160, 560), colour)
        draw.text((left, 570), name, "black", ImageFont.load_default(40))
        draw.text((left + 50, 510 - 10 * value), str(value), "black", ImageFont.load_default(40))
    return picture, "Describe this chart in detail."


def scene(dice: random.Random) -> tuple[Image.Image, str]:
    picture, draw = _canvas(1024, 768, "skyblue")
    left = dice.randint(150, 450)
    draw.rectangle((0, 520, 1024, 768), "forestgreen")
    draw.ellipse((820, 60, 960, 200), "yellow")
    draw.rectangle((left, 340, left + 300, 560), dice.choice(_COLOURS))
    draw.polygon(((left - 30, 340), (left + 150, 190), (left + 330, 340)), "saddlebrown")
    draw.rectangle((left + 115, 440, left + 185, 560), "white")
    return picture, "Describe this picture in detail."


_KINDS: tuple[Callable[[random.Random], tuple[Image.Image, str]], ...] = (receipt, chart, scene)


def _message(picture: Image.Image, question: str) -> dict[str, Any]:
    file = io.BytesIO()
    picture.save(file, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
    return {"role": "user", "content": parts}


def _stream(server: LiveServer, path: str, body: dict[str, Any]) -> tuple[float, float, str, dict[str, int]]:
    """The seconds to the first token and from there to the last, the text, and the usage."""
    body = body | {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
    usage: dict[str, int] = {}
    began, first, text = time.perf_counter(), 0.0, ""
    with server.send(path, body) as connection:
        for event in events(connection.getresponse()):
            usage = event.get("usage") or usage
            for choice in event["choices"]:
                text += choice.get("text") or choice.get("delta", {}).get("content") or ""
                if not first and (text or choice.get("finish_reason")):
                    first = time.perf_counter()
    return first - began, time.perf_counter() - first, text, usage


def ask(server: LiveServer, message: dict[str, Any], options: dict[str, Any], seed: int) -> Timing:
    route = "/v1/chat/completions"
    waiting, decoding, answer, usage = _stream(server, route, {"messages": [message], **options})
    chat = [message, {"role": "assistant", "content": answer}, {"role": "user", "content": "What else?"}]
    follow_up = _stream(server, route, {"messages": chat, **options, "max_tokens": 1})[0]
    # With an encoder, llama-server takes no token ids. SmolVLM makes one token of each digit.
    digits = "".join(random.Random(seed).choices("0123456789", k=usage["prompt_tokens"]))
    prefill = _stream(server, "/v1/completions", {"prompt": digits, **options, "max_tokens": 1})[0]
    counts = usage["prompt_tokens"], usage["completion_tokens"]
    return Timing(waiting - prefill, prefill, decoding, follow_up, *counts)


def report(done: dict[str, list[Timing]]) -> str:
    sums = {name: Timing(*map(sum, zip(*timings, strict=True))) for name, timings in done.items()}
    rows = []
    for name, total in sums.items():
        seconds = sum(total[:3])
        times = [f"{each:.1f}" for each in (*total[:3], seconds)]
        speed = f"{(total.written - len(done[name])) / total.decoding:.0f}"
        ratio = f"{seconds / sum(sums[AUTO][:3]):.2f}"
        rows.append(
            [name, str(total.read), str(total.written), *times, speed, f"{total.follow_up:.2f}", ratio]
        )
    measures = (
        "encoder s",
        "prefill s",
        "decoding s",
        "total s",
        "tokens/s",
        "follow-up s",
        "ours is faster by",
    )
    return table(("contender", "read", "written", *measures), rows)


@click.command(help=__doc__, context_settings={"show_default": True})
@server_options
@click.option("--pictures", type=COUNT, default=3, help="A receipt, a chart and a scene take turns.")
@click.option("--max-tokens", type=COUNT, default=128)
def main(bundle: Path, pictures: int, max_tokens: int, **setup: Any) -> None:
    if not all(setting.startswith("images") for setting in setup["settings"]):
        setup["settings"] = ("images-q8_0", "images-f16")
    done: dict[str, list[Timing]] = defaultdict(list)
    with servers(bundle, slots=1, **setup) as started:
        started[_OFF] = started[AUTO]
        for number in range(pictures):
            message = _message(*_KINDS[number % len(_KINDS)](random.Random(number)))
            for name in in_turns(list(started), number):
                # As another caller, so that it finds nothing in the cache.
                own = {"speculate": "off", "user": "off"} if name == _OFF else {}
                done[name].append(ask(started[name], message, {"max_tokens": max_tokens, **own}, number))
    click.echo(report(done))


if __name__ == "__main__":
    main()
