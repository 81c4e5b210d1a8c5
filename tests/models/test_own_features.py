"""Patterns and lexicons as features, and the tokens of raw text."""

import random

import pytest

import structeg
from structeg import InputError
from structeg.models.tagger.resources import PatternMarks

ADDRESSES = "https://a.org/x_(y)?q=1&r=2", "www.b.de/c", "ada.o'm+x@mail-box.co.uk"


def rows_with(values, label_of, seed):
    r = random.Random(seed)
    chosen = [values(r) for _ in range(60)]
    return [{"text": f"see {value} now", "label": [[4, 4 + len(value), "X"]] * label_of(value)} for value in chosen]


def code(r):
    return f"{r.randint(100, 999)}{r.choice(['-', ' - '])}{r.randint(100, 999)}"


@pytest.mark.parametrize("task", ["tagger", "nested"])
def test_a_pattern_sees_the_spaces_of_raw_text_and_is_saved(train, tmp_path, task):
    data, new = (rows_with(code, lambda value: " " not in value, seed) for seed in (0, 1))
    assert train(data, task=task).evaluate(new)["f1"] < 0.9
    train(data, task=task, patterns={"code": r"(?<=see )\d+-\d+"}).save(tmp_path / "model")
    model = structeg.load(tmp_path / "model")
    assert model.evaluate(new)["f1"] == 1
    assert [len(found) for found in model.entities(["see 123-456 now", "see 123 - 456 now"])] == [1, 0]
    assert len(model.entities(model.tokens("see 123-456 now"))[0]) == 1


def test_a_pattern_marks_every_token_that_it_reaches_into():
    marks = PatternMarks("p", r"\d\.\d\d( [A-Z]+ \w+)?|\s?")
    assert [cell[-1] for cell in marks.column(["1,234.50", "or", "2.50", "EUR", "net", ""])] == list("SOBIEO")


def test_lexicons_in_memory_equal_those_in_files(train, fit, tmp_path):
    names = [f"{n}q" for n in range(1000, 1400, 2)]
    data, new = (rows_with(lambda r: f"{r.randrange(1000, 1400)}q", names.__contains__, seed) for seed in (0, 1))
    (tmp_path / "even.txt").write_text("\n".join(names))
    forms = [tmp_path / "even.txt"], {"even": tmp_path / "even.txt"}, {"even": set(names)}
    models = [train(data, lexicons=lexicons) for lexicons in forms]
    assert [model.evaluate(new)["f1"] for model in models] == [1, 1, 1]
    assert len({model.report.primal for model in models}) == 1
    for options, message in (
        ({"lexicons": {"none": []}}, "none: the lexicon has no"),
        ({"patterns": {"p": "("}}, "no regular"),
    ):
        with pytest.raises(InputError, match=message):
            train(data, **options)


def test_a_run_resumes_with_other_rules_but_not_with_other_patterns(train, tmp_path):
    data = rows_with(code, lambda value: " " not in value, 0)
    options = {"run": tmp_path, "patterns": {"code": r"\d-\d"}, "rules": {"X": {"at_most": 1}}}
    train(data, max_epochs=1, **options)
    model = train(data, ckpt_path="last", **options | {"rules": {"X": {"at_most": 0}}})
    assert model.entities(["see 123-456 now"]) == [[]]
    with pytest.raises(InputError, match=r"patterns.* have changed"):
        train(data, ckpt_path="last", **options | {"patterns": {"code": r"\d+"}})


def test_an_address_is_one_token_unless_the_training_data_cuts_it(train):
    text = "Ask ({}), {}. Or <{}>!".format(*ADDRESSES)
    whole = [["Ask", "(", ADDRESSES[0], ")", ",", ADDRESSES[1], "."], ["Or", "<", ADDRESSES[2], ">", "!"]]
    for data in ([{"text": "Ada mails a@b.org", "label": [[0, 3, "X"]]}], [(["Ada", "@", "home"], ["B-X", "O", "O"])]):
        assert train(data).tokens(text) == whole
    assert train(data).tokens("见https://a.org/x和b@c.de。") == [["见", "https://a.org/x", "和", "b@c.de", "。"]]
    for data in ([{"text": "mail ada@b.org", "label": [[5, 8, "X"]]}], [(["ada", "@", "b.org"], ["B-X", "O", "O"])]):
        assert train(data).tokens("mail mei@c.org") == [["mail", "mei", "@", "c.org"]]
