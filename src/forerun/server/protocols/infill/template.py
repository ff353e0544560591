"""The prompt that asks a code model for the text between a prefix and a suffix."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from forerun.checkpoints.tokenizer import Tokenizer
from forerun.engine.input_processor import RenderedPrompt
from forerun.errors import RequestError
from forerun.sampling.params import SamplingParams


class _Markers(NamedTuple):
    prefix: str
    suffix: str
    middle: str  # empty where the answer follows the prefix directly
    is_suffix_first: bool = False


_FAMILIES = (
    _Markers("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma, Granite 4
    _Markers("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite
    _Markers("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    _Markers("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # DeepSeek  # noqa: RUF001
    _Markers("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    _Markers("▁<PRE>", "▁<SUF>", "▁<MID>"),  # Code Llama
    _Markers("<PRE>", "<SUF>", "<MID>"),
    _Markers("<[fim-prefix]>", "<[fim-suffix]>", "<[fim-middle]>", True),  # Seed-Coder
    _Markers("[PREFIX]", "[SUFFIX]", "", True),  # Codestral
)
_REPOSITORY = ("<|repo_name|>", "<repo_name>", "<reponame>")
_FILE = ("<|file_sep|>", "<file_sep>", "<|file_separator|>")
# A chat model's end-of-text token is that of a turn, but it ends a middle with one of these.
_ENDINGS = ("<|endoftext|>", "<|end_of_text|>", "<|fim_pad|>", "<fim_pad>", "<EOT>", "▁<EOT>")


class ContextFile(NamedTuple):
    """A piece of another file, which is shown before the one that is being edited."""

    name: str
    text: str


@dataclass(frozen=True)
class InfillTemplate:
    """One model's markers for filling in the middle."""

    markers: _Markers
    repository: str | None
    file: str | None
    ending_ids: list[int]

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "InfillTemplate | None":
        known = tokenizer.markers
        markers = next((m for m in _FAMILIES if known.issuperset(filter(None, m[:3]))), None)
        if not markers:
            return None
        endings = [*markers[:3], *_REPOSITORY, *_FILE, *_ENDINGS]
        return cls(
            markers,
            next(filter(known.__contains__, _REPOSITORY), None),
            next(filter(known.__contains__, _FILE), None),
            [tokenizer.vocabulary[marker] for marker in endings if marker in known],
        )

    def prompt(
        self, prefix: str, suffix: str, cache_salt: str | None, files: Sequence[ContextFile] = ()
    ) -> RenderedPrompt:
        """The prompt, in which a marker that the user's code spells stays text."""
        sides = [(self.markers.prefix, prefix), (self.markers.suffix, suffix)]
        if self.markers.is_suffix_first:
            sides.reverse()
        pieces, literal, length = [], [], 0
        for marker, text in [*self._context(files), *sides, (self.markers.middle, "")]:
            pieces += [marker, text]
            length += len(marker) + len(text)
            if text:
                literal.append((length - len(text), length))
        return RenderedPrompt("".join(pieces), literal, cache_salt)

    def end_at_markers(self, params: SamplingParams) -> None:
        if not params.ignore_eos:
            params.stop_token_ids = [*(params.stop_token_ids or ()), *self.ending_ids]

    def _context(self, files: Sequence[ContextFile]) -> list[tuple[str, str]]:
        """Other files, each as a marker and a text, in the form of a repository if there is one."""
        if not (files and self.file):
            return [("", f"{file.text}\n\n") for file in files]
        opening = [(self.repository, "project\n")] if self.repository else []
        others = [(self.file, f"{file.name}\n{file.text}") for file in files]
        return [*opening, *others, (self.file, "current\n")]


def require_infill(template: InfillTemplate | None, field: str) -> InfillTemplate:
    if not template:
        raise RequestError(
            f"{field} needs a model with tokens for filling in the middle, such as "
            "<|fim_prefix|>, and this one has none; serve a code model.",
            field,
        )
    return template
