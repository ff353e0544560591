"""Picks one model among the GGUF files of a repository."""

import re

from forerun.errors import ModelError

_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def is_mtp_file(name: str) -> bool:
    """Whether it is named as llama.cpp names a file that holds only a model's drafter."""
    return is_gguf(name) and name.rpartition("/")[2].lower().startswith("mtp-")


def parts_of(name: str) -> list[str]:
    """The names of all of a model's files: a large one is NAME-00001-of-00003.gguf and so on."""
    match = _PART.search(name)
    if not match or not int(match[2]):
        return [name]
    return [_PART.sub(f"-{part + 1:05}-of-{match[2]}", name) for part in range(int(match[2]))]


def models_among(names: list[str], tag: str | None = None) -> list[str]:
    """The first file of each model whose name ends in the tag, such as Q4_K_M."""
    firsts = {parts_of(name)[0] for name in names if is_gguf(name)}
    # mmproj files hold a vision model for the others.
    models = sorted(name for name in firsts if "mmproj" not in name.lower())
    if tag is None:
        return _without_drafters(models)
    if parts_of(tag)[0] in models:
        return [parts_of(tag)[0]]
    ending = re.compile(rf"(^|[-._/]){re.escape(_stem(tag))}$", re.IGNORECASE)
    return _without_drafters([name for name in models if ending.search(_stem(name))])


def _without_drafters(names: list[str]) -> list[str]:
    """An MTP file is meant only where nothing else can be."""
    return [name for name in names if not is_mtp_file(name)] or names


def choose(repository: str, names: list[str], tag: str | None) -> str:
    found = models_among(names, tag)
    if len(found) == 1:
        return found[0]
    choices = found or models_among(names)
    if not choices:
        raise ModelError(f"{repository} has no GGUF file; check the name.")
    fault = "several GGUF files that fit" if found else f"no GGUF file for {tag}"
    raise ModelError(
        f"{repository} has {fault}; name one as in {repository}:{choices[0]}, by all or the end "
        f"of one of these names: {', '.join(choices[:30])}."
    )


def _stem(name: str) -> str:
    """The name without its suffix and the number of its part."""
    return _PART.sub("", name if is_gguf(name) else f"{name}.gguf")[: -len(".gguf")]
