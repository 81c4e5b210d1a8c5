"""The `--model.*` options. A checkpoint that lacks one resumes with its default."""

from dataclasses import dataclass

from structeg.models.registry import ModelKind, kind_named


@dataclass
class ModelOptions:
    """What to train, and how.

    Args:
        task: tagger, nested (entities), signal, parser (labelled spans), wcfg, dependency or classifier. With auto it
            is signal for vectors, nested if 1% of the training entities overlap another, and else tagger.
        C: the weight of the losses. Of a list, the best on dev data is kept. Under hinge the default is 0.1 for a
            tagger, a signal or a classifier, 0.15 for nested entities (0.04 with an encoder), 0.03 for dependencies and
            0.02 for constituents. Under the other objectives it is ten times that.
        objective: hinge, log or softmax_margin.
        tol: the relative duality gap at which to stop; by default 1e-2 for hinge and 1e-3 for the others.
        l1: the weight of an L1 term, which makes the model sparse.
        features: default, basic, none, or a CRF++ template file. For a signal, basic leaves out the squares.
        edge_features: whether a tagger's transitions see the words around them.
        min_count: how often an attribute must occur; by default 1, or 3 for the constituency parsers.
        max_length: a parser trains on the sentences of up to so many words.
        max_width: the most tokens of a nested entity; by default enough for 99.5% of those in training, from 8 to 32.
        missed_cost: what the margin charges for a miss, where any other mistake costs 1. More raises recall. By default
            1 for a tagger, and from 1 to 6 for nested entities, by how rare they are among all spans.
        missed: the share of the entities that the training data fails to mark. Of a list, the best on dev data is
            kept; auto compares how many entities the two have.
        projective: whether the dependency parser rules crossing arcs out.
        encoder: a Hugging Face encoder's name or folder, for any task but wcfg and classifier.
        encoder_layers: the layers whose mean is a word's vector, where 0 is the embeddings and -1 the last; by
            default the last four, or the middle ones for the dependency parser.
        last_subword: whether a word's vector has that of its last subword beside that of its first.
        bioes: whether a tagger of chunks also learns which tokens end one. Its tags stay in the data's scheme.
        context: whether a tagger reads the document around a sentence; by default it does where the data marks
            documents and has chunks, with the default features and no fine-tuning.
        lexicons: for a tagger, files with a name of one or several words on each line.
        word_vectors: for a tagger, a text file of GloVe, word2vec or fastText.
        finetune_epochs: epochs in which AdamW trains the encoder; with 0 it stays frozen.
        encoder_lr: AdamW's first learning rate, which then falls linearly.
        vector_cache: the folder for the encoder's vectors; by default `vectors` in the run's folder.
        solver: eg, online_eg, batch_eg, compact_eg, smo, smo_eg, frank_wolfe, or counts for an HMM or a PCFG.
        step_size: η, for online_eg, batch_eg and compact_eg.
        start: their first θ on the gold parts.
        route: fused (CPU kernels), active (the same on a few labels for each token), general (PyTorch, on any device),
            or auto.
        backend: the layer's kernel on the general route and under a gradient optimizer, such as triton.
        init_from: an earlier run's folder. Sentences that it had too start from their duals there.
        dual_storage: cpu, or a folder for a memory-mapped file.
        checkpoint_seconds: the time between checkpoints.
    """

    task: str = "auto"
    C: float | list[float] | None = None
    objective: str = "hinge"
    tol: float | None = None
    l1: float = 0.0
    features: str = "default"
    edge_features: bool = False
    min_count: int | None = None
    max_length: int = 40
    encoder: str | None = None
    finetune_epochs: int = 0
    encoder_lr: float = 5e-5
    vector_cache: str | None = None
    solver: str = "eg"
    step_size: float | None = None
    start: float = 0.0
    route: str = "auto"
    init_from: str | None = None
    dual_storage: str | None = None
    checkpoint_seconds: float = 120.0
    backend: str | None = None
    encoder_layers: list[int] | None = None
    last_subword: bool = False
    bioes: bool = False
    context: bool | None = None
    lexicons: list[str] | None = None
    word_vectors: str | None = None
    projective: bool = True
    max_width: int | None = None
    missed_cost: float | None = None
    missed: float | list[float] | str | None = None

    @property
    def kind(self) -> ModelKind:
        return kind_named("tagger" if self.task == "auto" else self.task)

    @property
    def C_values(self) -> list[float]:
        """Rising."""
        if self.C is None:
            usual = (self.kind.encoder_C if self.encoder else None) or self.kind.default_C
            return [usual * (1 if self.objective == "hinge" else 10)]
        return sorted(set(self.C)) if isinstance(self.C, list) else [self.C]

    @property
    def tolerance(self) -> float:
        return default_tol(self.objective) if self.tol is None else self.tol


def default_tol(objective: str) -> float:
    return 1e-2 if objective == "hinge" else 1e-3
