"""`forerun chat`, and the conversation that it keeps."""

import os
import pty
import subprocess
import sys

import pytest

from forerun.chat.chat_model import ChatModel
from forerun.chat.conversation import Conversation
from forerun.config.chat import ChatConfig
from forerun.errors import ContextLengthError
from support.runs import greedy, plain

# It has the command print each question, in the template's refusal.
TELLS = "{{ raise_exception('got ' ~ messages[-1].content | tojson) }}"


def test_the_oldest_turns_make_room(tiny):
    engine = plain(tiny, max_model_len=200)._engine
    model = ChatModel(engine.input_processor, ChatConfig())
    conversation, first = Conversation(model, greedy(max_tokens=4), 200, "Be brief."), 0
    for turn in range(20):
        prepared, dropped = conversation.ask(f"#{turn}.")
        first += dropped
        shown = prepared.request.prompt
        assert shown.startswith("<|start|>system\nBe brief.")
        assert [n for n in range(20) if f"#{n}." in shown] == list(range(first, turn + 1))
        assert first < turn or turn == 0
        list(engine.run([prepared.request]))
        [output] = prepared.request.output().outputs
        assert len(output.token_ids) == 4
        conversation.record(f"#{turn}.", prepared, output)
    assert first > 10
    with pytest.raises(ContextLengthError):
        conversation.ask("x" * 200)
    assert "#19." in conversation.ask("?")[0].request.prompt


def test_the_command_says_that_it_dropped_turns(tiny):
    words = ["-m", "forerun", "chat", tiny, "--max-model-len", "100", "--max-tokens", "4"]
    run = subprocess.run([sys.executable, *words], input=b"red\n" * 9, capture_output=True)
    assert run.returncode == 0 and run.stderr.count(b" tokens, first after") == 9
    assert b"Dropped the oldest" in run.stderr


def test_pasted_lines_are_one_message(tiny):
    terminal, its_end = pty.openpty()
    command = [sys.executable, "-m", "forerun", "chat", tiny, "--chat-template", TELLS]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), its_end)
    with subprocess.Popen(command, env=os.environ | {"TERM": "xterm"}, **streams) as chat:
        os.close(its_end)

        def shown_up_to_prompt(after):
            shown = b""
            while b"> " not in shown.partition(after)[2]:
                shown += os.read(terminal, 4096)
            return shown

        try:
            shown_up_to_prompt(b"Ctrl-D leaves.")
            for keys, message in [
                (
                    b"\x1b[200~  def f():\r\r    pass\r\x1b[201~Why?\r",
                    rb"  def f():\n\n    pass\nWhy?",
                ),
                (b"one\r\rtwo\r", rb"one\n\ntwo"),
                (b"alone\r", b"alone"),
            ]:
                os.write(terminal, keys)
                assert b'got "%s"' % message in shown_up_to_prompt(b"got ")
            os.write(terminal, b"\x04")
            assert chat.wait(60) == 0
        finally:
            chat.kill()
            os.close(terminal)
