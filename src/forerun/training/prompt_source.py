"""The prompts from which the target generates training text: the user's rows, then its own."""

import random
from collections.abc import Sequence
from typing import Any, NamedTuple

from forerun.checkpoints.chat_template import Message
from forerun.checkpoints.tokenizer import Tokenizer

# Each of the user's rows is answered this often, by other samples, before the target's own follow.
ANSWERS_A_ROW = 4
_HELD_OUT_STRIDE = 16

# The target finishes each of these itself. {} is a random word of its vocabulary, so that the
# text ranges widely.
_OPENINGS = (
    *("What", "What is the", "Why", "How", "How do I", "Who", "When did", "Where", "Which"),
    *("Can you", "I need", "I'm", "Please", "Given", "Here is", "In the", "My", "The"),
    'What does "{}" mean in',
    "What is the connection between {} and",
    "Explain {} and",
    "Describe the {}",
    "Tell me about the history of {}",
    "Give me a list of {}",
    "Compare {} with",
    "I am working on a {}",
    "Give me advice on {}",
    "Write a story about {}",
    "Write a news report on {}",
    "Write an article about {}",
    "Write an email about {}",
    "Write a poem about {}",
    "You are a {}",
    "Write a Python function that takes a {}",
    "Write a program that",
    "Fix this code:\n```python\ndef {}",
    "Write an SQL query for the {}",
    "Solve this problem step by step. A {}",
    "A shop sells",
    "If there are",
    "Calculate the",
    "Translate this into French: The {}",
    "Translate this into English: ",
    "Summarize this text.\n\nThe {}",
    "Rewrite this more clearly:\n\nOur {}",
    "Correct the grammar: The {}",
    "Read the text and answer the question.\n\nIn 19",
    "Extract the main facts from this:\n\nOn Monday, {}",
)
# Most of these make the target quote itself, as real conversations do.
_FOLLOW_UPS = (
    "Summarize that.",
    "Say that again in simpler words.",
    "Rewrite that more formally.",
    "List the main points.",
    "Give an example.",
    "Go on.",
    "Check your answer.",
    "Explain that step by step.",
    "Which part matters most, and why?",
    "Ask a question about that, and answer it.",
)
_FOLLOW_UP_SHARE = 0.6


class Script(NamedTuple):
    """The plan of one training conversation.

    The target answers `prompt`, and then the follow-up if there is one.
    """

    prompt: str | Sequence[Message]  # text is continued, without the chat template
    is_unfinished: bool = False  # the target first finishes the last message
    follow_up: str | None = None
    tools: list[Any] | None = None  # for the chat template


class PromptSource:
    """An endless list of `Script`s, each of which depends only on its index and the seed."""

    def __init__(
        self, rows: Sequence[Script], tokenizer: Tokenizer, seed: int, most_held_out: int
    ) -> None:
        self._seed = seed
        self._has_template = tokenizer.chat_template.source is not None
        end = most_held_out * _HELD_OUT_STRIDE
        # Never learnt from: they measure the drafter.
        self.held_out = range(0, min(end, len(rows) or end), _HELD_OUT_STRIDE)
        rows = random.Random(seed).sample(rows, len(rows))
        learnt = [row for index, row in enumerate(rows) if index not in self.held_out]
        self.given = rows + learnt * (ANSWERS_A_ROW - 1)
        self._words = _words_of(tokenizer)

    def __getitem__(self, index: int) -> Script:
        if index < len(self.given):
            return self.given[index]
        rng = random.Random(self.seed_of(index))
        opening = rng.choice(_OPENINGS).format(rng.choice(self._words))
        if not self._has_template:
            return Script(opening)
        follow_up = rng.choice(_FOLLOW_UPS) if rng.random() < _FOLLOW_UP_SHARE else None
        return Script([{"role": "user", "content": opening}], True, follow_up)

    def seed_of(self, index: int) -> int:
        return random.Random(f"{self._seed} {index}").getrandbits(62)


def _words_of(tokenizer: Tokenizer) -> list[str]:
    texts = map(tokenizer.token_text, sorted(tokenizer.vocabulary.values()))
    words = [text[1:] for text in texts if text[:1] == " " and len(text) > 4 and text[1:].isalpha()]
    return words or ["time"]
