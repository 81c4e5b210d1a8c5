"""Corpora that load by name: the sample in the package, and open ones that are downloaded once."""

import logging
import os
from pathlib import Path
from typing import Any, NamedTuple

from structeg.errors import InputError

SAMPLE = Path(__file__).parent / "sample"
ADDRESS = "https://raw.githubusercontent.com"
_TWO_COLUMNS = {"token_column": 1, "label_column": 2}


class NamedCorpus(NamedTuple):
    credit: str
    licence: str
    revision: str  # repository/commit
    suffix: str
    files: dict[str, tuple[str, str]]  # for each split, the name in the repository and the SHA-256
    layout: dict[str, Any]


CORPORA = {
    "wnut17": NamedCorpus(
        "WNUT 2017 emerging entities, by Derczynski et al. (2017)",
        "CC BY 4.0",
        "leondz/emerging_entities_17/e52a2d2a71ac1a051ca2d532eef28653c5c02603",
        "conll",
        {
            "train": ("wnut17train.conll", "731820e13f71af324c6b55a1575ec2ce59fbaa2a0806f8f0400b98d56cd6a7a5"),
            "dev": ("emerging.dev.conll", "e053b752b8155113ca66e7db08af5f2f5f43ab993694e4774f1ec5bad42312d8"),
            "test": ("emerging.test.annotated", "2aa79b764e56ec9264a1b30fdd9b70195bd00ff400b62edd8f399d5f13c178f0"),
        },
        _TWO_COLUMNS,
    ),
    "uner_da_ddt": NamedCorpus(
        "Universal NER Danish-DDT, by Plank et al. (2020) and Mayhew et al. (2024)",
        "CC BY-SA 4.0",
        "UniversalNER/UNER_Danish-DDT/983c4cdc09f8ece6069d2b692b60dc4b3649ec6e",
        "iob2",
        {
            "train": ("da_ddt-ud-train.iob2", "a24064c7d27d22b0a7d7baf9035918aac6f120774ef0cd7ef5b00e77e7f8c330"),
            "dev": ("da_ddt-ud-dev.iob2", "3049c10b8523323de5eea5552213f09ef906656775dd8ecaafd95debc5697a0a"),
            "test": ("da_ddt-ud-test.iob2", "de86e081dccbc58dbab96c22e53b0d42bdfdd074031bf0d5e7569754efd53269"),
        },
        {"token_column": 2, "label_column": 3},
    ),
    "ud_en_atis": NamedCorpus(
        "Universal Dependencies English-Atis, by Kuzgun, Cesur and Yıldız",
        "CC BY-SA 4.0",
        "UniversalDependencies/UD_English-Atis/d1b43fe134cae17f65147e69accdf57c521d8af8",
        "conllu",
        {
            "train": ("en_atis-ud-train.conllu", "bf34cac75bf90593720fb7e06fcecb4f3fbaf325e7a2ceefbcca10771f56ac72"),
            "dev": ("en_atis-ud-dev.conllu", "ba9ed59a6cf862c695043b64053194277023270ac46ad7b5182b90baee7cfee0"),
            "test": ("en_atis-ud-test.conllu", "5d076b73ee57d30170f8e43434e14012f472d3af323b4f04d49a57d44c38b59a"),
        },
        {},
    ),
}


def locate(source: str) -> tuple[str, dict[str, Any]]:
    """The path that `source` means, and the layout that it needs. A corpus is NAME:SPLIT, unless a file is so named."""
    name, colon, split = source.partition(":")
    if not colon or name not in (*CORPORA, "sample") or os.path.exists(source):
        return source, {}
    if split not in ("train", "dev", "test"):
        raise InputError(f"{source}: the splits of {name} are train, dev and test")
    if name == "sample":
        return str(SAMPLE / f"{split}.conll"), _TWO_COLUMNS
    corpus = CORPORA[name]
    logging.getLogger("structeg").info("%s: %s; licence %s", source, corpus.credit, corpus.licence)
    if folder := os.environ.get("STRUCTEG_DATA"):
        return str(Path(folder, name, f"{split}.{corpus.suffix}")), corpus.layout
    return _download(name, split), corpus.layout


def _download(name: str, split: str) -> str:
    import pooch

    corpus = CORPORA[name]
    remote, digest = corpus.files[split]
    address = f"{ADDRESS}/{corpus.revision}/{remote}"
    pooch.get_logger().setLevel(logging.WARNING)
    try:
        return pooch.retrieve(
            address, f"sha256:{digest}", f"{split}.{corpus.suffix}", pooch.os_cache("structeg") / name
        )
    except (OSError, ValueError) as error:
        cause = "its checksum is wrong" if "SHA256" in str(error) else type(error).__name__
        raise InputError(
            f"cannot download {address} ({cause}); or put it at {name}/{split}.{corpus.suffix} in a folder, and "
            "name that in STRUCTEG_DATA"
        ) from None
