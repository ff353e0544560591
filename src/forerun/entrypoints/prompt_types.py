"""The types of a prompt that is given as a dict."""

from typing import TypedDict


class _PromptOptions(TypedDict, total=False):
    cache_salt: str  # shares cached prefixes only with prompts of the same salt


class TextPrompt(_PromptOptions):
    """A prompt given as text."""

    prompt: str


class TokensPrompt(_PromptOptions):
    """A prompt given as token ids."""

    prompt_token_ids: list[int]


PromptType = str | list[int] | TextPrompt | TokensPrompt
