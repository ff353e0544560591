"""Files as people save them read as clean ones do, or the message gives the cause and the line."""

import json
import shutil

import pytest

from forerun.checkpoints.chat_template import ChatTemplate, read_template
from forerun.checkpoints.repository import Repository
from forerun.checkpoints.tokenizer import Tokenizer
from forerun.cli.flags import engine_options
from forerun.config.yaml_file import read_options
from forerun.errors import ForerunError
from forerun.prompt_files import read_prompts
from forerun.sampling.structured import StructuredOutputsParams
from forerun.speculation.drafters.ngram.documents import find_files, tokenize_files
from forerun.training.data import read_data
from forerun.utils.records import open_records
from support.models import CYCLE, write_llama
from support.runs import answer, greedy, plain

WORDS = [f"Grüße {number}" for number in range(8)]
CHAT = [{"role": "user", "content": "é"}]


@pytest.fixture(params=["utf-8-sig", "utf-16-le", "utf-16-be", "utf-32"])
def saved(request):
    """Writes with a byte-order mark and CRLF."""

    def save(path, text):
        mark = "\ufeff" if request.param.endswith("e") else ""
        path.write_bytes((mark + text.replace("\n", "\r\n")).encode(request.param))
        return path

    return save


def test_prompts_and_training_data(saved, tmp_path):
    rows = [json.dumps({"prompt": word}, ensure_ascii=False) for word in WORDS]
    for text in ("\n\n".join(rows), "\n\ufeff".join(rows), "[\n" + ",\n".join(rows) + "\n]\n"):
        path = saved(tmp_path / "rows.json", text)
        assert [record.fields["prompt"] for record in read_prompts(str(path))] == WORDS
        assert [script.prompt for script in read_data([path], ChatTemplate(None, {}))] == WORDS
    path = saved(tmp_path / "rows.txt", "\n\n\ufeff".join(WORDS))
    assert [script.prompt for script in read_data([path], ChatTemplate(None, {}))] == WORDS


def test_configs_templates_and_documents(saved, tmp_path, tiny):
    path = saved(tmp_path / "file", "\nmodel: Müller\n\nseed: 3\n")
    assert read_options(path, engine_options()) == {"model": "Müller", "seed": 3}
    source = read_template(str(saved(path, "ü\n{{ messages[0].content }}\n")))
    assert ChatTemplate(source, {}).render(CHAT) == "ü\né"
    tokenizer = Tokenizer(Repository(tiny))
    [tokens] = tokenize_files(find_files([saved(path, "red ü\nblue")]), tokenizer)
    assert tokens.tolist() == tokenizer.encode("red ü\nblue")


def test_every_text_file_of_a_model(saved, tmp_path):
    clean = write_llama(tmp_path / "clean", shard_size="400KB")
    folder = shutil.copytree(clean, tmp_path / "saved")
    for path in [*folder.glob("*.json"), folder / "chat_template.jinja"]:
        saved(path, path.read_text("utf-8"))
    one, other = (plain(model).chat(CHAT, greedy())[0] for model in (clean, str(folder)))
    assert one.prompt_token_ids == other.prompt_token_ids
    assert one.outputs[0].token_ids == other.outputs[0].token_ids


@pytest.mark.parametrize(
    ("form", "text"),
    [
        ("json", '{\n"const": 7\n}'),
        ("grammar", 'start: a\n\na: "7"\n'),
        ("grammar", 'root ::= "7"\n'),
    ],
)
def test_a_schema_or_grammar_that_was_read_with_open(tiny, form, text):
    given = StructuredOutputsParams(**{form: "\ufeff" + text.replace("\n", "\r\n")})
    params = greedy(structured_outputs=given, ignore_eos=False)
    assert answer(plain(tiny), CYCLE, params).text == "7"


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ('"a"\n\n"ü"'.encode("cp1252"), "line 3, is not UTF-8"),
        (b'\xef\xbb\xbf"a"\n\xff', "line 2, is not UTF-8"),
        ('"Ċ"\n"b"'.encode("utf-16")[:-1], "line 2, is not UTF-8"),
        (b'"abc"\n"\0"', "line 2, is not UTF-8"),
        (b'[\n"a"\n"b"]', "line 3, is not valid JSON"),
        (b'[\n"a",\n"b"', "line 3, is not valid JSON"),
        (b'[\n"a"]\n["b"]', "line 3, is not valid JSON"),
        (b"[]", "holds no prompts"),
        (b'"a"\r\n\r\n{"prompt": "b",}', "line 3, is not valid JSON"),
        (b'[\n"a",\n\n{"promt": "b"}]', "line 4, item 2: A row needs exactly one"),
    ],
)
def test_a_fault_is_named_with_its_line(tmp_path, data, message):
    (tmp_path / "prompts").write_bytes(data)
    with pytest.raises(ForerunError, match=message):
        read_prompts(str(tmp_path / "prompts"))


def test_an_empty_cell_of_an_exported_table_leaves_the_option_as_the_command_has_it(tmp_path):
    (tmp_path / "prompts").write_text('{"prompt": "a", "temperature": null, "max_tokens": null}')
    [record] = read_prompts(str(tmp_path / "prompts"))
    params = record.params({"temperature": 0, "max_tokens": 5})
    assert (params.temperature, params.max_tokens) == (0, 5)


@pytest.mark.parametrize(
    "layout",
    [
        lambda rows: "".join(map(json.dumps, rows)),
        lambda rows: "\n".join(json.dumps(row, indent=2) for row in rows),
        lambda rows: "\n".join(" " * at + json.dumps(row) for at, row in enumerate(rows)),
        lambda rows: json.dumps(rows) + "\n\n",
    ],
    ids=["joined", "jq", "indented", "array"],
)
def test_the_layout_of_the_records_does_not_matter(tmp_path, layout):
    rows = [{"messages": CHAT, "id": word} for word in WORDS]
    (tmp_path / "rows").write_text(layout(rows))
    assert [record.fields for record in read_prompts(str(tmp_path / "rows"))] == rows


@pytest.mark.parametrize(
    "line", [b'{"prompt":', b'{"a": [', b'"open', b"[INFO] hi", b"}", b'"\xfc"', b"[" * 9999 + b"x"]
)
def test_a_malformed_line_leaves_the_others_readable(tmp_path, line):
    (tmp_path / "rows").write_bytes(b'"a"\n' + line + b'\n"b"\n"c"')
    with open_records(str(tmp_path / "rows")) as file:
        a, bad, b, c = file
    assert [a.value, b.value, c.value] == ["a", "b", "c"] and "line 2, is not" in str(bad.fault)


def test_data_sets_are_prompt_files_too(tmp_path):
    turns = [{"from": "human", "value": "é"}, {"from": "gpt", "value": "No."}]
    rows = [{"conversations": turns}, {"instruction": "Add.", "input": "1, 2", "output": "3"}]
    (tmp_path / "rows").write_text(json.dumps(rows))
    sharegpt, alpaca = read_prompts(str(tmp_path / "rows"))
    assert (sharegpt.fields["messages"], alpaca.fields["prompt"]) == (CHAT, "Add.\n\n1, 2")
