"""Every tag in a file is read or named, and none is mistaken for another thing."""

import pytest

from structeg import InputError
from tests.io.test_dialects import entities

pytestmark = pytest.mark.quick
HIPE = "TOKEN\tNE-COARSE-LIT\tNE-NESTED\tMISC\n# hipe2022:document_id = a\n"
LAYER = "#T_SP=de.tudarmstadt.ukp.dkpro.core.api.ner.type.NamedEntity|value\n"
WEBANNO = f"#FORMAT=WebAnno TSV 3.3\n{LAYER}\n\n"
ODO = "#Text=Odo waved\n1-1\t0-3\tOdo\tPER\t\n1-2\t4-9\twaved\t_\t\n"


@pytest.fixture
def saved(tmp_path):
    def save(text, name="a.tsv"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return save


def test_depths_that_share_a_span(saved, train):
    text = "Korm\tB-ORG\tB-LOC\nwon\tO\tO\n\n" + "Bank\tB-ORG\tO\nof\tI-ORG\tO\nKorm\tI-ORG\tB-LOC\n\n" * 2
    assert train(saved(text)).evaluate(saved(text))["gold"] == 6


def test_spare_columns_for_depths(saved):
    bank = "Bank\tB-ORG\tO\tO\nof\tI-ORG\tO\tO\nKorm\tI-ORG\tB-LOC\tO\n"
    assert entities(saved(bank)) == [[("Bank of Korm", "ORG"), ("Korm", "LOC")]]
    assert entities(saved("Odo\tB-PER\tO\nwaved\tO\tO\n")) == [[("Odo", "PER")]]
    late = "Odo\tO\tB-PER\n\n" * 600 + "Bank\tO\tB-ORG\nKorm\tB-LOC\tI-ORG\n"
    assert entities(saved(late))[-1] == [("Bank Korm", "ORG"), ("Korm", "LOC")]


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("the\tO\tO\nKorm\tB-city\tB-LOC\n", "column 2 holds tags too"),
        (HIPE + "Korm\tB-ORG\tB-LOC\t_\n", "the column NE-NESTED holds tags too"),
    ],
)
def test_a_column_of_tags_that_is_not_read_is_named(text, named, saved, caplog):
    assert len(entities(saved(text))[0]) == 1
    assert named in caplog.text


def test_a_header_names_the_labels_of_held_out_data(saved, train):
    for options in ({}, {"label_column": 2}):
        model = train(saved("Odo\tB-PER\nwaved\tO\n"), **options)
        for text in ("token\tpos\ttag\nOdo\tN\tB-PER\n", "tag\ttoken\tpos\nB-PER\tOdo\tN\n"):
            assert model.evaluate(saved(text, "b.tsv"))["types"].keys() == {"PER"}
            assert model.evaluate(saved(text, "b.tsv"))["correct"] == 1
    assert model.evaluate(saved(text, "b.tsv"), label_column=3, token_column=2)["correct"] == 0


def test_spacys_unknown_tag_without_any_o(saved, train):
    path = saved("Ilsa\tB-PER\nVarn\tL-PER\nleft\t-\nKorm\t-\n\nIlsa\t-\nleft\t-\nKorm\tU-LOC\n")
    with pytest.raises(InputError, match=r"a.tsv:1: the label - could be .* unknown_label"):
        train(path)
    with pytest.raises(InputError, match="the label - could be"):
        train([(["Ilsa", "left", "Korm"], ["U-PER", "-", "U-LOC"])])
    whole = train([(["Ilsa", "Varn", "left", "Korm"], ["B-PER", "L-PER", "O", "U-LOC"])])
    for model in (train(path, unknown_label="-"), whole):
        scores = model.evaluate(path)
        assert (scores["gold"], scores["unknown_tokens"]) == (2, 4)
    assert "-" in train(path, unknown_label="").labels


def test_a_negated_tag_is_refused(saved, train):
    path = saved("Odo\tU-PER\nleft\tO\n\nKorm\t!U-PER\n")
    for call in (train, train([(["Odo"], ["U-PER"])]).evaluate):
        with pytest.raises(InputError, match=r"a.tsv:4: the tag '!U-PER' says only what a token is not"):
            call(path)


@pytest.mark.parametrize(
    ("given", "learned"),
    [({"B-PER": 0.2}, 0.2), ({"B-PER": 0.2, "O": 0.3}, 0.2), ({"B-PER": 3, "O": 1}, 0.75), ({"B-PER": 2}, 1)],
)
def test_what_probabilities_leave_belongs_to_o(given, learned, train):
    rows = [(["we", "cut", "Reed"], ["O", "O", given]), (["Ada", "left"], ["B-PER", "O"])] * 10
    model = train(rows, objective="log", C=10)
    assert model.marginals([["we", "cut", "Reed"]])[0][2]["B-PER"] == pytest.approx(learned, abs=0.03)


def test_an_entity_runs_over_hipes_end_of_a_sentence(saved, train, cli, tmp_path):
    rows = "Doc\tB-PER\tO\t\n.\tI-PER\tO\tEndOfSentence\nVarn\tI-PER\tO\t\n.\tO\tO\tEndOfSentence\nKorm\tB-LOC\t\t\n"
    path = saved(HIPE + rows)
    assert entities(path) == [[("Doc . Varn", "PER")], [("Korm", "LOC")]]
    model = train(path, C=10)
    model.save(tmp_path / "model")
    assert cli("label", tmp_path / "model", path).out == HIPE + rows
    assert model.entities(["Doc. Varn."])[0][0].text == "Doc. Varn"


def test_a_webanno_span_runs_over_two_sentences(saved, train, cli, tmp_path):
    text = (
        WEBANNO
        + "#Text=Doc .\n1-1\t0-3\tDoc\tPER[1]\t\n1-2\t4-5\t.\tPER[1]\t\n\n#Text=Varn\n2-1\t6-10\tVarn\tPER[1]\t\n\n"
    )
    path = saved(text + "#Text=Odo\n3-1\t11-14\tOdo\tPER[2]\t\n")
    assert entities(path) == [[("Doc . Varn", "PER")], [("Odo", "PER")]]
    train(path, C=10).save(tmp_path / "model")
    assert cli("label", tmp_path / "model", path, "--keep").out == path.read_text()


@pytest.mark.parametrize(
    ("text", "token", "word"),
    [
        (r"\\theta", r"\theta", r"\theta"),
        (r"\theta", r"\theta", r"\theta"),
        (r"C:\\data", r"C:\data", r"C:\data"),
        (r"a\_b", r"a\_b", "a_b"),
        (r"J\u00F6rn", "Jörn", "Jörn"),
        (r"\uD83C\uDF89", "🎉", "🎉"),
    ],
)
def test_webannos_escapes(text, token, word, saved):
    end = len(word.encode("utf-16-le")) // 2
    assert entities(saved(f"{WEBANNO}#Text={text}\n1-1\t0-{end}\t{token}\tX\t\n")) == [[(word, "X")]]


@pytest.mark.parametrize("layer", [LAYER, "#T_SP=webanno.custom.Names|kind\n"])
def test_an_export_without_annotations(layer, saved, train, cli, tmp_path, caplog):
    annotated = WEBANNO.replace(LAYER, layer) + ODO
    saved(annotated, "data/a.tsv")
    bare = saved("#FORMAT=WebAnno TSV 3.3\n\n\n#Text=Odo waved\n1-1\t0-3\tOdo\t\n1-2\t4-9\twaved\t\n", "data/b.tsv")
    assert entities(tmp_path / "data") == [[("Odo", "PER")]]
    assert "never annotated" in caplog.text
    train(tmp_path / "data").save(tmp_path / "model")
    assert cli("label", tmp_path / "model", bare).out == annotated.replace("PER", "PER[1000000]")
    other = saved(annotated.replace(layer, "#T_SP=some.POS|tag\n").replace("PER", "N"), "data/c.tsv")
    assert "\tOdo\tPER[1000000]\tN\t" in cli("label", tmp_path / "model", other).out
    with pytest.raises(InputError, match=r"its files have the layers .* and "):
        train(tmp_path / "data")


def test_quotes_that_differ_in_case_or_punctuation(saved, caplog):
    text = '7|t|Odo saw the "KLM" site.\n7\t0\t3\todo\tPER\n7\t12\t22\t KLM  site\tPLACE\n'
    assert entities(saved(text, "a.txt")) == [[("Odo", "PER"), ('" KLM " site', "PLACE")]]
    assert "a.txt:2: spans whose quote differs" in caplog.text


def test_feats_stay_sorted(saved, train, cli, tmp_path):
    row = "1\tOdo\t_\tX\t_\t{}\t0\troot\t_\t_\n\n"
    train(saved(row.format("Case=Nom"), "a.conllu"), label_column="feats.Case").save(tmp_path / "model")
    out = cli("label", tmp_path / "model", saved(row.format("Abbr=Yes|Number=Sing|NumType=Card"), "b.conllu")).out
    assert out == row.format("Abbr=Yes|Case=Nom|Number=Sing|NumType=Card")


def test_a_terminal_is_shown_labels_as_text(saved, train, cli, fit, tmp_path, caplog):
    path = saved("a\t\x1b[2Jred\nb\tblue\n")
    model = train(path)
    model.evaluate([(["a"], ["\x1b[1m"])])
    warning = caplog.records[-1].message
    err = fit(tmp_path, saved("a\tred\nb\tblue\n", "\x1b[2J.tsv"), "--data.val", path).err
    with pytest.raises(InputError) as refused:
        model.evaluate(tmp_path / "\x1b[2Jnothing")
    shown = repr(model), warning, err, str(refused.value), cli("inspect", tmp_path / "model").out
    assert all("\x1b" not in text and "x1b" in text for text in shown)
