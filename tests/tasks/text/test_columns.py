import pytest

from regrow.base.errors import InputError
from regrow.tasks.text.columns import read_examples
from regrow.tasks.text.config import TableSection
from regrow.tasks.text.labels import Labels

BODY = "where is my card,review\nit never came,review\nthank you so much,NA\n"
EXPECTED = [("where is my card", "review"), ("it never came", "review"), ("thank you so much", "NA")]


@pytest.fixture
def read(tmp_path):
    def read(content, **keys):
        (path := tmp_path / "t.csv").write_text(content)
        return read_examples(path, TableSection(**keys))

    return read


@pytest.mark.parametrize(
    ("content", "keys"),
    [
        (f"text,category\n{BODY}", {}),
        (f"Tickets,\n,\n TEXT ,Label\n{BODY}", {}),
        (f"Tickets, March 2024\ntext,label\n{BODY}", {"header": True}),
        (f"Export,2024-01-01\nphrase,kind\n{BODY}", {"text_key": "phrase", "label_key": "kind"}),
        (f"phrase,label\n{BODY}phrase,label\n", {}),
        (f"Phrase,Kind\n{BODY}", {"text_key": "phrase"}),
        (f"phrase,kind\n{BODY}", {"header": True}),
        (BODY, {}),
        ("".join(f"{label}\t{text}\n" for text, label in EXPECTED), {}),
        (
            "".join(f"{at};{label};{text}\n" for at, (text, label) in enumerate(EXPECTED)),
            {"text_key": 3, "label_key": 2},
        ),
    ],
)
def test_the_columns_are_told_by_name_by_number_or_by_content(read, content, keys):
    assert [(*example.texts, example.label) for example in read(content, **keys)] == EXPECTED


@pytest.mark.parametrize(("name", "between", "keys"), [("t.tsv", "\t", {}), ("t.csv", ";", {"separator": ";"})])
def test_a_comma_in_every_text_is_no_separator(tmp_path, name, between, keys):
    (tmp_path / name).write_text("".join(f"hello, card {row}{between}{'ab'[row % 2]}\n" for row in range(6)))
    first = read_examples(tmp_path / name, TableSection(**keys))[0]
    assert (first.texts, first.label) == (("hello, card 0",), "a")


def test_a_pair_and_several_labels(read):
    [pair] = read("id,premise,hypothesis,label\n1,a,b,c\n")
    assert (pair.texts, pair.label) == (("a", "b"), "c")
    by_columns = read("text,red,big\na,1,1\nb,0,no\n", label_key=["red", "big"])
    in_a_field = read("text,label\na,red; big\nb,\n", label_separator=";")
    assert [each.label for each in by_columns] == [each.label for each in in_a_field] == [("red", "big"), ()]


@pytest.mark.parametrize(
    ("content", "keys", "message"),
    [
        (f"phrase,kind\n{BODY}", {}, "may be a header or an example"),
        (f"text,label\n{BODY}", {"label_key": "kind"}, "has only the columns 'text', 'label'"),
        ("text,topic,mood\na,b,c\n", {}, "which column of .* has the label"),
        ("title,body,label\na,b,c\n", {}, "which column of .* has the text"),
        ("text,label,label\na,b,c\n", {"label_key": "label"}, "2 columns named 'label'"),
        (f"text,label\n{BODY}hello, you,NA\n{BODY}", {}, "rows differ in their number of fields"),
        ("text,label\n,x\n,y\n", {}, "every text of .* is empty"),
        ("text,label\n", {}, "has no rows"),
        ("text,label\na,x\nb,y\nc,x|y\n", {}, "give data.label_separator '|'"),
        ("text,label\na,1.5\nb,2\n", {}, "'1.5', may be classes or amounts"),
        ("text,label\n" + "".join(f"a,n{at}\n" for at in range(30)), {}, "30 classes in 30 rows"),
    ],
)
def test_what_is_ambiguous_is_refused_with_the_cause(read, content, keys, message):
    with pytest.raises(InputError, match=message.replace("|", r"\|")):
        Labels.of_data(read(content, **keys), None)


def test_labels_tell_the_problem_and_keep_their_spelling(read):
    assert Labels.of_data(read("text,label\na,10\nb,007\nc,1.0\n"), None) == Labels("classes", ("1.0", "007", "10"))
    amounts = read("text,score\n" + "".join(f"a,{at / 4}\n" for at in range(30)))
    assert Labels.of_data(amounts, None).targets(amounts, by_number=False)[:3].tolist() == [[0], [0.25], [0.5]]


def test_a_row_without_a_label_is_named(read):
    examples = read("text,label\na,x\nb,y\nforgotten,\n")
    with pytest.raises(InputError, match=r"row 3 \('forgotten'\) has no labels"):
        Labels.of_data(examples, None).targets(examples, by_number=False)
