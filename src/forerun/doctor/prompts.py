"""The prompts that the doctor uses when it is given none. Neighbours differ in kind, since a slow
model gets through only the first few."""

from forerun.prompt_files import PromptRecord

_TEXTS = (
    "Explain why the sea is salty and most lakes are not.",
    "Write a Python function that merges two sorted lists.",
    "Write the opening of a story about a night ferry.",
    "A baker sells 14 loaves an hour for 6 hours, at 3 dollars each. What does she earn?",
    "Correct the grammar, then explain each change: Me and him has went to the market two time "
    "last week, but it were closed.",
    "What should I think about before I adopt an old dog?",
    "Translate into French, then explain the verbs: We missed the train, so we walked home.",
    "Write a short email that asks a landlord to repair a leaking tap.",
    "Give a JSON object that describes a library book, with five fields.",
    "Compare renting and buying a home, as a list.",
    "How does a vaccine train the immune system?",
    "Write an SQL query for the three customers with the most orders, and explain it.",
)

BUILT_IN = [PromptRecord("", {"prompt": text}) for text in _TEXTS]
