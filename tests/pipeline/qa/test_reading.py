import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import real_data
from tenfold.errors import UserError
from tenfold.pipeline.data import DataConfig
from tenfold.pipeline.qa.examples import tidy
from tenfold.pipeline.qa.reading import read_examples

ROWS = [
    ("Who’s at the café?", "Zoë"),
    ("Agent?", "007"),
    ("Form?", "NA"),
    ("Two, or; more?", 'A "b"\nand c'),
    ("Cost?", "1.50"),
]


def table(rows=ROWS, header=("question", "answer"), **dialect):
    out = io.StringIO()
    csv.writer(out, **{"lineterminator": "\n"} | dialect).writerows([header, *rows])
    return out.getvalue()


def squad(rows):
    paragraphs = [{"context": "", "qas": [{"question": q, "answers": [{"text": a}]}]} for q, a in rows]
    return json.dumps({"version": "2", "data": [{"title": "t", "paragraphs": paragraphs}]}, indent=1)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("qa") / "qa.csv"

    def read(content, **keys):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_examples(path, DataConfig(**keys))

    return read


def pairs(examples):
    return [(example.question, example.answers[0]) for example in examples.examples]


SAVED_FORMS = {
    "clean": table(),
    **{f"separator {separator!r}": table(delimiter=separator) for separator in ";\t|"},
    **{name: table().encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252", "mac_roman")},
    "CRLF": table().replace("\n", "\r\n"),
    "CR": table().replace("\n", "\r"),
    "all quoted": table(quoting=csv.QUOTE_ALL),
    "header case": table(header=(" QUESTION ", "Answer:")),
    "short header": table(header=("Q", "A")),
    "title": "My questions, and their answers\nExported today,\n\n" + table(),
    "title, semicolons": "Questions;;\n;;\n"
    + table([(*row, "") for row in ROWS], ("Question", "Answer", ""), delimiter=";"),
    "separator hint": "sep=;\n" + table(delimiter=";"),
    "blank rows": table([row for pair in ROWS for row in (pair, (), ("", " "))]),
    "other columns": table([(n, a, "x", q) for n, (q, a) in enumerate(ROWS)], ("", "answer", "prompt", "question")),
    "protected zeros": table().replace("007", '"=""007"""'),
    "decomposed accents": table().replace("é", "e\u0301"),
    "no final line break": table().rstrip(),
    "JSONL": "\n".join(json.dumps({"Question": q, "answer": a}) for q, a in ROWS).replace('"1.50"', "1.50"),
    "JSON list": "```json\n" + json.dumps([{"prompt": q, "completion": [a, "other"]} for q, a in ROWS]) + "\n```",
    "SQuAD": squad(ROWS),
    "SQuAD, flat": "\n".join(
        json.dumps({"question": q, "answers": {"text": [a], "answer_start": [0]}}) for q, a in ROWS
    ),
}


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_files_as_people_save_them_give_the_same_examples(read, form):
    examples = read(SAVED_FORMS[form])
    assert pairs(examples) == ROWS and not examples.skipped


CELL = st.text(st.sampled_from("ab ,;\t|\"\n'é"), min_size=1, max_size=8).map(tidy).filter(bool)


@given(st.lists(st.tuples(CELL, CELL), min_size=1, max_size=5), st.sampled_from(",;\t|"))
def test_whatever_the_csv_module_writes_reads_back(read, rows, separator):
    assert pairs(read(table(rows, delimiter=separator))) == rows


def test_a_cyrillic_code_page_is_detected_and_can_be_named(read):
    rows = [("Какой город является столицей этого острова?", "Столицей является большой портовый город")] * 3
    assert (
        pairs(read(table(rows).encode("cp1251")))
        == pairs(read(table(rows).encode("koi8-r"), encoding="koi8-r"))
        == rows
    )


def test_an_unquoted_tsv_keeps_its_quotes(read):
    assert pairs(read('question\tanswer\n"Hi" is?\ta word\n"Open\tx\n')) == [('"Hi" is?', "a word"), ('"Open', "x")]


def test_skipped_rows_are_counted_with_reasons_and_places(read):
    examples = read(f"question,answer\nq,a\n,a\nq,\nq\nq,1,000\nquestion,answer\nq,{'x' * 1_000_001}\n")
    assert len(examples.examples) == 1 and examples.skipped.total() == 6
    for reason in (
        "no question (first at line 3): 1",
        "no answer (first at line 4): 2",
        "needs quotes",
        "over 1,000,000",
    ):
        assert reason in examples.describe()


@pytest.mark.parametrize(
    ("content", "message", "keys"),
    [
        (
            "Title\nleft,right\nx,y\n",
            "1 'left', 2 'right'. Set data.question_column",
            {"question_column": "left", "answer_column": "right"},
        ),
        (
            "question,answer,Answer\nx,z,y\n",
            "2 columns that could be the answer.*data.answer_column",
            {"answer_column": "3"},
        ),
        ("question,reply,output\nx,y,z\n", "2 'reply', 3 'output'. Set data.answer_column", {"answer_column": "Reply"}),
        ('{"ask": "x", "answer": "y"}', "1 'ask', 2 'answer'. Set data.question_column", {"question_column": "ask"}),
    ],
)
def test_ambiguous_columns_are_listed_and_the_key_settles_it(read, content, message, keys):
    with pytest.raises(UserError, match=message):
        read(content)
    assert pairs(read(content, **keys)) == [("x", "y")]


def test_a_file_with_no_header_loses_no_row(read):
    with pytest.raises(UserError, match=r"data\.header=false"):
        read("Why?,Because\nHow?,So\n")
    assert pairs(read("Why?,Because\nHow?,So\n", header=False)) == [("Why?", "Because"), ("How?", "So")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('question,answer\nq,a\n"open,a\nq,a\n', "line 3: a quote is never closed"),
        ('question,answer\nq,"open', "line 2: a quote is never closed"),
        ('question,answer\nq,"open\nq2,a2\nq3,"b, c"\n', "line 2: a quote is never closed"),
        ("", "0 examples"),
        ("question,answer\n", "0 examples"),
        (b"PK\x03\x04rest", "Save the sheet as CSV"),
        (squad(ROWS)[:-20], "not valid JSON"),
        ("[" * 100_000, "nests too deeply"),
        (table().encode() * 5 + b"\xff", "not valid utf-8 on line 36"),
    ],
    ids=range(9),
)
def test_a_broken_file_is_refused_with_its_cause(read, content, message):
    with pytest.raises(UserError, match=message):
        read(content)


def test_the_real_files_are_read_whole():
    assert len(read_examples(real_data("qa/nq-open-dev.csv")).examples) == 3610
    examples = read_examples(real_data("qa/xquad.en.json")).examples
    assert len(examples) == 1190
    assert all(e.context[e.answer_start :].lower().startswith(e.answers[0].lower()) for e in examples)
