"""`python -m specdec_export`, which is how the runtime's commands start an export."""

from specdec_export.cli import main

main(prog_name="specdec-export")
