"""Short ways to run `forerun train` on a tiny model."""

from pathlib import Path

from forerun.cli.main import main

SHORT_RUN = {"conversations": 48, "steps": 60, "learning_rate": 4e-3}


def arguments(model, output, *flags, **options):
    """An option of None is left out."""
    options = SHORT_RUN | {"max_model_len": 96, "threads": 1} | options
    given = {name: value for name, value in options.items() if value is not None}
    named = [f"--{name}={value}" for name, value in given.items()]
    return ["train", str(model), "--output", str(output), *map(str, flags), *named]


def train(model, output, *flags, **options):
    assert main(arguments(model, output, *flags, **options)) == 0
    return str(output)


def refusal(capsys, model, output, *flags, **options):
    assert main(arguments(model, output, *flags, **options)) == 1
    return capsys.readouterr().err.splitlines()[-1]


def weights_in(folder):
    return Path(folder, "model.safetensors").read_bytes()
