"""The types of a prompt that is given as a dict."""

from typing import TypedDict


class _PromptOptions(TypedDict, total=False):
    cache_salt: str  # shares cached prefixes only with prompts of the same salt


class TextPrompt(_PromptOptions):
    prompt: str


class TokensPrompt(_PromptOptions):
    prompt_token_ids: list[int]


PromptType = str | TextPrompt | TokensPrompt
