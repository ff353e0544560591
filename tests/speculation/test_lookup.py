"""Lookup on known answers, with a real tokenizer and no model."""

import inspect
import json
import shlex
from types import SimpleNamespace

import pytest

from forerun import SamplingParams
from forerun.checkpoints.repository import Repository
from forerun.checkpoints.tokenizer import Tokenizer
from forerun.core.sequence import Sequence
from forerun.sampling.sampler import Sampler, SamplingRules
from forerun.speculation.draft import DraftLimits, DraftTree
from forerun.speculation.drafters.ngram.lookup import LookupDrafter
from forerun.speculation.drafters.ngram.rewrites import bare_texts
from forerun.speculation.planning.calibration import Calibration
from support.models import SMOL

# It has both kinds of quotes, backslashes, long lines and letters beyond ASCII.
FILE = "\n".join(inspect.getsource(shlex).splitlines()[15:85]) + "\n"


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer(Repository(SMOL))


def steps_to_write(tokenizer, prompt, answer, rows=16):
    """The steps that the answer takes if each verifies the likeliest rows, and its tokens."""
    tokens = tokenizer.encode(f"Here is the file:\n{prompt}\nWrite it out again.\n")
    whole = tokens + tokenizer.encode(answer)
    rules = SamplingRules(SamplingParams(temperature=0), SimpleNamespace(), 49152, ())
    sequence = Sequence(tokens, len(tokens), 10**9, Sampler(rules, tokens, 0))
    drafter, steps = LookupDrafter(1, None, False, tokenizer), 0
    while len(tokens) < len(whole):
        tree = DraftTree(sequence, DraftLimits(rows, rows), Calibration(), 49152)
        drafter.propose_for(tree)
        tree.keep(tree.best_candidates())
        node = tree.root
        while node in tree.rows and len(tokens) < len(whole):
            tokens.append(whole[len(tokens)])
            node = node.children.get(tokens[-1])
        steps += 1
    return steps, sequence.generated


def numbered(form):
    return lambda text: "".join(form.format(*line) for line in enumerate(text.splitlines(True), 1))


def in_json(text, **options):
    return json.dumps({"path": "a.py", "content": text}, **{"ensure_ascii": False, **options})


COPIES = {
    "into JSON": (str, in_json),
    "into JSON in ASCII": (str, lambda text: in_json(text, ensure_ascii=True)),
    "into a Python string": (str, repr),
    "out of JSON": (in_json, str),
    "out of JSON in ASCII": (json.dumps, str),
    "from cat -n": (numbered("{:6}\t{}"), str),
    "from arrows": (numbered("{:6}→{}"), str),
    "from bars into JSON": (numbered("{:05}| {}"), in_json),
    "from numbers in JSON into JSON": (lambda text: in_json(numbered("{}: {}")(text)), in_json),
}


@pytest.mark.parametrize("copy", COPIES)
def test_a_file_is_drafted_as_well_in_another_spelling(tokenizer, copy):
    shown, written = COPIES[copy]
    plain_steps, plain_tokens = steps_to_write(tokenizer, FILE, FILE)
    steps, tokens = steps_to_write(tokenizer, shown(FILE), written(FILE))
    assert plain_tokens / plain_steps > 12
    # The call's own frame, and the first escape of each kind, cannot be looked up.
    assert steps <= plain_steps * tokens / plain_tokens + 16


def test_ordinary_text_has_no_other_spelling():
    assert bare_texts('1. One\n2. Two\n3. Three\n4. Four\n12:30 is late.\nprint("a\\n")\n') == []


def test_broken_escapes_stay_as_they_are():
    assert bare_texts(r"a\n\q\n\u12\n\\n\n" + "\\") == ["a\n\\q\n\\u12\n\\n\n\\"]
