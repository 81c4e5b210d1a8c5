import json
import random
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from structeg import InputError
from structeg.io.formats import open_format
from structeg.io.layout import Layout
from structeg.io.lines import Lines
from structeg.io.sentences import Purpose
from structeg.limits import LONGEST_SENTENCE
from structeg.linear.templates import read_crfpp
from structeg.models.reading import DataReader
from structeg.models.registry import KINDS
from tests import toys

pytestmark = pytest.mark.quick
SAMPLES = {
    "columns": ("tagger", toys.columns(3)),
    "conllu": ("dependency", "# sent_id = 1\n" + toys.conllu(3)),
    "jsonl": ("tagger", '{"tokens": ["a", "b"], "tags": ["X", "Y"]}\n{"tokens": ["c"], "ner_tags": [1]}\n'),
    "crfsuite": ("tagger", "X\ta\tb:2\nY\tc\\:d\n\nX\ta\n"),
    "svmhmm": ("tagger", "1 qid:1 1:0.5 # a\n2 qid:1 2:1\n1 qid:2 1:1\n"),
    "libsvm": ("classifier", toys.libsvm(3)),
    "trees": ("parser", toys.treebank(3)),
}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("formats") / "file"

    def read(contents, format="columns", encoding="utf-8", **options):
        path.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
        reader = DataReader(options | {"format": format}, encoding)
        sentences = reader.training(KINDS[SAMPLES[format][0]], path).sentences
        return [(sentence.inputs, sentence.tree or sentence.arcs or sentence.labels) for sentence in sentences]

    return read


HABITS = {
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "byte-order mark": lambda text: "\ufeff" + text,
    "trailing tabs": lambda text: text.replace("\n", "\t\t\n"),
    "trailing spaces": lambda text: text.replace("\n", " \n"),
    "blank lines": lambda text: "\n" + text.replace("\n\n", "\n\n\n\n") + "\n\n",
    "no final newline": str.rstrip,
}


@pytest.mark.parametrize("format", SAMPLES)
@pytest.mark.parametrize("habit", HABITS)
def test_files_as_people_save_them(read, format, habit):
    assert read(HABITS[habit](SAMPLES[format][1]), format) == read(SAMPLES[format][1], format)


@pytest.mark.parametrize("format", SAMPLES)
def test_other_encodings_are_named_and_not_guessed(read, format):
    text = SAMPLES[format][1]
    assert read(text.encode("utf-16"), format, "utf-16") == read(text, format)
    with pytest.raises(InputError, match=r"file:1: .*the option encoding"):
        read(text.encode("utf-16"), format)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("# sent_id = 3\n#launch\tB-X\n", ["#launch"]),
        ("# # B-NP\na DT I-NP\n", ["#", "a"]),
        ("-DOCSTART- O\n\na B-X\n", ["a"]),
        ('"\tO\nNew York\tB-X\n10\xa0km\tO\n', ['"', "New York", "10\xa0km"]),
        ("10\xa0km O\n\u2028 O\n", ["10\xa0km", "\u2028"]),
        ("token\tlabel\na\tO\n", ["a"]),
        ('"a"\t"O"\n""""\t"O"\n7\t"O"\n', ["a", '"', "7"]),
        ('"a"\tO\n', ['"a"']),
        ("Part\tWord\tTag\nA\ta\tO\nA\tb\tO\n", ["a", "b"]),
        ("sep=;\na,b;O\n", ["a,b"]),
    ],
)
def test_tokens_are_kept_whole(read, text, words):
    assert [inputs[0] for inputs, _ in read(text)] == [words]


@pytest.mark.parametrize(
    ("format", "contents", "message"),
    [
        ("columns", "a O\nb\n", r":2: .*1 column, not 2.*the option separator"),
        ("columns", b"a O\nk\xf8b O\n", r":2: .*the option encoding"),
        ("columns", "1\ta\tB-X\n2\tb\tO\n", r"the option token_column"),
        ("columns", "a B-X NN\nb O VB\n", r"the option label_column"),
        ("columns", "\n\n", "no sentences"),
        ("columns", "Token\tEntity\na\tB-X\nb\tO\n", ":1: 'Entity' is no tag"),
        ("columns", "a B-X\nb O\n\n# comment\nc O\n", ":4: 'comment' is no tag"),
        ("columns", "a O\n" * (LONGEST_SENTENCE + 1), "blank lines must separate"),
        ("jsonl", '{"tokens": ["a"], "tags": []}', ":1: there are 1 tokens but 0 tags"),
        ("crfsuite", "X\ta:b\n", ":1: .*must be a number"),
        ("conllu", "1\ta\t_\tX\t_\t_\t5\tdep\t_\t_\n", ":1: the head of word 1 must be"),
        ("trees", "(A (X a))\n(A (X a)\n  (X b)\n(A (X a))\n", ":2: the tree that begins here is unbalanced"),
        ("trees", "(A (X a))\n(A\n (X a)))\n", r":2: the tree that begins here has a \) too many"),
        ("trees", "(A (X a) b)\n", ":1: .*'b' is not in a"),
        ("trees", "(A " * 6000, ":1: .*past the limit"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_an_error_names_the_line_and_the_remedy(read, format, contents, message):
    with pytest.raises(InputError, match=message):
        read(contents, format)


def test_quoted_cells_in_a_csv_file(tmp_path):
    (tmp_path / "a.csv").write_text('"1,5";O\n"";""\nb;O\n')
    found = DataReader().training(KINDS["tagger"], str(tmp_path / "a.csv"))[0]
    assert [sentence.inputs for sentence in found] == [[["1,5"]], [["b"]]]


def test_column_options_and_crfsuites_escapes(read):
    assert read("1\ta\tB-X\tNN\n", token_column=2, label_column=3, feature_columns=[-1]) == [([["a"], ["NN"]], ["B-X"])]
    assert read("X\ta\\:b:0.5\tc\\\\\tc\\\\\n", "crfsuite") == [([{"a:b": 0.5, "c\\": 2.0}], ["X"])]
    assert read('{"tokens": ["a", "b"], "ner_tags": [1, -100]}', "jsonl", label_names=["O", "B-X"]) == [
        ([["a", "b"]], ["B-X", None])
    ]


WORDS = st.text(st.characters(categories=["L", "N", "S", "P"], exclude_characters='#-"()?_'), min_size=1, max_size=4)
SENTENCES = st.lists(st.lists(st.tuples(WORDS, st.sampled_from("XYZ")), min_size=1, max_size=4), min_size=1, max_size=3)


def _escaped(word):
    return word.replace("\\", "\\\\").replace(":", "\\:")


@given(SENTENCES)
def test_what_is_written_reads_back(read, sentences):
    def blocks(row):
        return "\n".join("".join(row(t, *token) + "\n" for t, token in enumerate(tokens, 1)) for tokens in sentences)

    words, tags = ([[token[side] for token in tokens] for tokens in sentences] for side in (0, 1))
    plain = [([own], labels) for own, labels in zip(words, tags)]
    assert read(blocks(lambda t, word, tag: f"{word}\t{tag}"), token_column=1) == plain
    assert read("\n".join(json.dumps({"tokens": w, "tags": y}) for w, y in zip(words, tags)), "jsonl") == plain
    assert read(blocks(lambda t, word, tag: f"{tag}\t{_escaped(word)}:{t}"), "crfsuite") == [
        ([{word: t} for t, word in enumerate(own, 1)], labels) for own, labels in zip(words, tags)
    ]
    assert read(blocks(lambda t, word, tag: f"{t}\t{word}\t_\t{tag}\t_\t_\t{t - 1}\tr\t_\t_"), "conllu") == [
        ([own], [(t, "r", tag) for t, tag in enumerate(labels)]) for own, labels in zip(words, tags)
    ]
    trees = [f"(S {' '.join(f'({tag} {word})' for word, tag in tokens)})" for tokens in sentences]
    assert [str(tree) for _, tree in read("\n".join(trees).replace(" ", "\n "), "trees")] == trees
    numbered = "".join(
        f"{tag} qid:{n} {len(word)}:{n + 1}\n" for n, tokens in enumerate(sentences) for word, tag in tokens
    )
    rows = [([{str(len(word)): n + 1} for word in own], labels) for n, (own, labels) in enumerate(zip(words, tags))]
    assert read(numbered, "svmhmm") == rows
    assert read(numbered, "libsvm") == [([token], [tag]) for row in rows for token, tag in zip(*row)]


PIECES = [
    b"",
    b"\t",
    b" ",
    b"\n",
    b"\n\n",
    b"(",
    b")",
    b":",
    b"#",
    b'"',
    b"\\",
    b"[",
    b"-1",
    b"\xff",
    b"\0",
    "²".encode(),
]


def damaged(text, seed):
    """One or two edits, each of which cuts a few bytes and puts a piece in their place."""
    generator, contents = random.Random(seed), text.encode()
    for _ in range(generator.randint(1, 2)):
        at = generator.randrange(len(contents) + 1)
        contents = contents[:at] + generator.choice(PIECES) + contents[at + generator.choice([0, 1, 2, 12]) :]
    return contents


@pytest.mark.parametrize("format", SAMPLES)
def test_damage_spares_the_sentences_before_it_or_is_refused_by_name(read, format):
    whole = SAMPLES[format][1] + ("" if format in ("jsonl", "svmhmm", "libsvm", "trees") else "\n")
    before = read(whole, format)[:-1]
    errors = []
    for seed in range(100):
        try:
            sentences = read(whole.encode() + damaged(whole, seed), format)
        except InputError as error:
            errors.append(str(error))
            continue
        assert sentences[: len(before)] == before
        for inputs, labels in sentences:
            assert len(inputs if isinstance(inputs[0], dict) else inputs[0]) == len(getattr(labels, "tags", labels)) > 0
    assert 10 <= len(errors) <= 97
    assert all(re.search(r"file:\d+: ", error) for error in errors)


def test_damaged_templates_and_text(tmp_path):
    path = tmp_path / "template"
    refused = 0
    for seed in range(100):
        path.write_bytes(contents := damaged("# words\nU00:%x[-1,0]/%x[0,1]\nB\nB01:%x[0,0]\n", seed))
        if b"\xff" in contents or b"\0" in contents:
            with pytest.raises(InputError, match="not utf-8 text"):
                list(open_format(Lines(path), Layout("text"), Purpose.LABEL).read())
            continue
        sentences = list(open_format(Lines(path), Layout("text"), Purpose.LABEL).read())
        assert [sentence.inputs[0] for sentence in sentences] == [
            line.split() for line in contents.decode().splitlines()
        ]
        try:
            assert read_crfpp(Lines(path)).columns >= 1
        except InputError:
            refused += 1
    assert 10 <= refused <= 70


@pytest.mark.parametrize(
    ("kind", "source", "count"),
    [
        ("tagger", "conll2003/train.txt", 14041),
        ("tagger", "conll2000/train.txt", 8936),
        ("tagger", "wnut17:train", 3394),
        ("tagger", "wnut17:test", 1287),
        ("tagger", "uner_da_ddt:train", 4383),
        ("tagger", "ud_en_ewt/dev.conllu", 2001),
        ("dependency", "ud_en_atis:train", 4274),
        ("parser", "craft/dev.ptb", 2780),
        ("classifier", "libsvm/heart_scale", 270),
    ],
)
def test_published_corpora(data, kind, source, count):
    assert len(DataReader().training(KINDS[kind], source if ":" in source else str(data / source))[0]) == count
