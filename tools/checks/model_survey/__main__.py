"""python -m tools.checks.model_survey [PATTERN ...], once under each export extra."""

import argparse
import fnmatch
import warnings

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from . import table, trial


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.checks.model_survey", description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="model types, such as 'olmo*'")
    parser.add_argument("--seconds", type=int, default=60, help="of processor time, for each model")
    parser.add_argument("--gigabytes", type=int, default=4, help="of memory, for each model")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()

    known = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    chosen = [name for name in known if any(fnmatch.fnmatch(name, pattern) for pattern in arguments.patterns)]
    if not chosen:
        parser.error(f"transformers {transformers.__version__} has no such causal language model")
    trial.warm_up()
    outcomes = {}
    for name in chosen:
        outcomes[name] = trial.run(name, arguments.seconds, arguments.gigabytes)
        print(name, *outcomes[name], sep="\t", flush=True)
    table.update(transformers.__version__, outcomes, known)


if __name__ == "__main__":
    main()
