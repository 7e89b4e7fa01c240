"""Coverage-guided fuzzing: `python tests/fuzz/run.py tokens|messages|bundles|bases FOLDER [libFuzzer's flags]`.

It needs `pip install atheris`. FOLDER keeps the corpus and any input that failed; give that file to run it again.
An input is one byte that picks a mode of the target, and then its data.
"""

import importlib
import logging
import random
import resource
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import atheris
from fuzz_mutations import mutate

MEMORY_MB = 1024
ADDRESS_SPACE_MB = 4096
MAX_INPUT_BYTES = 1 << 16


def main(name, folder, *flags):
    sys.path.append(str(Path(__file__).parents[1] / "support"))
    logging.disable()
    with atheris.instrument_imports(include=["flowstate"], enable_loader_override=False):
        module = importlib.import_module(f"fuzz_{name}")
    from flowstate.proto.errors import FlowStateError

    corpus = Path(folder, name)
    corpus.mkdir(parents=True, exist_ok=True)
    target = module.Target(Path(tempfile.mkdtemp(prefix="work-", dir=folder)))
    modes = max(mode for mode, _ in target.seeds) + 1
    for number, (mode, data) in enumerate(target.seeds):
        (corpus / f"seed-{number}").write_bytes(bytes([mode]) + data)

    def run(data):
        with suppress(FlowStateError):
            target.run(data[0] % modes if data else 0, data[1:])

    def change_bytes(rng, data):
        return atheris.Mutate(data, len(data) + 64)

    def mutator(data, most_bytes, seed):
        return (data[:1] + mutate(random.Random(seed), data[1:], change_bytes))[:most_bytes]

    resource.setrlimit(resource.RLIMIT_AS, (ADDRESS_SPACE_MB << 20,) * 2)
    defaults = [f"-rss_limit_mb={MEMORY_MB}", f"-max_len={MAX_INPUT_BYTES}", "-max_total_time=600", "-timeout=60"]
    defaults += ["-keep_seed=1", "-reduce_inputs=0", "-print_final_stats=1", f"-artifact_prefix={corpus}-"]
    inputs = [] if any(not flag.startswith("-") for flag in flags) else [str(corpus)]
    atheris.Setup([sys.argv[0], *defaults, *flags, *inputs], run, custom_mutator=mutator)
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
