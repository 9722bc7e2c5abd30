"""`specdec pack`."""

from typing import Any

import click

from specdec.cli.terminal import note


@click.command()
@click.argument("target", metavar="TARGET_DIR")
@click.option("--draft", metavar="DIR", help="A smaller decoder, to draft for the target.")
@click.option("-o", "--output", metavar="BUNDLE", required=True, help="The folder to write.")
@click.option(
    "--provider",
    "providers",
    type=click.Choice(["cpu", "cuda", "webgpu"]),
    multiple=True,
    help="Where the graphs are to run; repeatable. Default: what they were built for, or cpu.",
)
@click.option("--force", is_flag=True, help="Replace the bundle at BUNDLE.")
def pack(target: str, draft: str | None, output: str, providers: tuple[Any, ...], force: bool) -> None:
    """Make a bundle of existing ONNX decoders.

    Takes the folders that `optimum-cli export onnx` and onnxruntime-genai's builder write.
    """
    import specdec.bundle.pack

    manifest = specdec.bundle.pack.pack(target, output, draft=draft, providers=providers, force=force)
    models = " and ".join(f"{model.source} ({model.variants[0].precision})" for model in manifest.models)
    megabytes = sum(file.size for file in manifest.files.values()) / 1e6
    note(f"Packed {models} into {output}, {megabytes:,.0f} MB.")
