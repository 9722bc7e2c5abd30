"""`specdec push`."""

import re
from typing import TextIO

import click

from specdec.cli.terminal import note, write

_REPOSITORY = re.compile(r"(?!.*(--|\.\.))\w([\w.-]*\w)?/\w([\w.-]{0,94}\w)?", re.ASCII)


@click.command()
@click.argument("folder", metavar="BUNDLE")
@click.argument("repository", metavar="OWNER/NAME")
@click.option(
    "--private/--public",
    default=None,
    help="Who can see it. Default: a new repository is private, and an existing one stays as it is.",
)
@click.option("--force", is_flag=True, help="Replace the bundle that the repository holds.")
@click.option("--license", metavar="ID", help="The bundle's licence, such as mit. Default: its sources'.")
@click.option("--card", type=click.File(encoding="utf-8-sig"), help="A model card of your own.")
@click.option("--dry-run", is_flag=True, help="Print the model card, and send nothing.")
def push(
    folder: str,
    repository: str,
    private: bool | None,
    force: bool,
    license: str | None,
    card: TextIO | None,
    dry_run: bool,
) -> None:
    """Publish BUNDLE on the Hugging Face hub, with a model card.

    The token comes from `hf auth login` or HF_TOKEN.
    """
    from specdec.bundle import Bundle
    from specdec.bundle.hub.card import LICENSE_ID, model_card
    from specdec.bundle.hub.publication import publication_of
    from specdec.bundle.hub.upload import upload
    from specdec.bundle.licenses import read_credits

    if not _REPOSITORY.fullmatch(repository):
        raise click.UsageError(
            f"{repository!r} is not a repository's name. Give one like acme/smollm2-specdec."
        )
    if license is not None and not LICENSE_ID.fullmatch(license):
        raise click.UsageError(f"--license takes one of the hub's ids, such as apache-2.0, not {license!r}.")
    if card and license:
        raise click.UsageError("--card and --license do not go together. Name the licence in your card.")
    publication = publication_of(Bundle.open(folder))
    bundle = publication.bundle
    try:
        text = card.read() if card else model_card(bundle, repository, license)
    except UnicodeDecodeError as error:
        raise click.UsageError("--card takes a file in UTF-8.") from error
    if not (card or license) and (unknown := [c.name for c in read_credits(bundle) if not c.license]):
        names = " and ".join(map(repr, dict.fromkeys(unknown)))
        note(f"Warning: the card gives the licence of {names} as unknown. If you know it, pass --license.")
    if dry_run:
        write(text)
        return
    published = upload(publication, repository, text, private=private, force=force)
    visibility = "private" if published.private else "public"
    note(f"Pushed commit {published.commit[:8]}. The repository is {visibility}.")
    write(f"{published.url}\n")
