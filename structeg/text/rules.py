"""Rules for the entities of a text: how many there are, how they are written, and in which order they come."""

import os
import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

import msgspec
import regex

from structeg.errors import InputError, printable
from structeg.limits import LONGEST_SENTENCE, MOST_COUNTED, PATTERN_SECONDS
from structeg.text.tokens import Token

GivenRules = Mapping[str, Mapping[str, Any]] | str | os.PathLike[str]  # or a YAML file
EVERY_TYPE = "*"
# With these, a pattern may match a text and yet reject its beginning.
_NOT_BY_PREFIXES = regex.compile(r"\(\?(?:!|\(|\w*r)|\\[BmM]")
_NULLS = "", "~", "null", "None"
_Count = Annotated[int, msgspec.Meta(ge=0, le=MOST_COUNTED)]


class _Entry(msgspec.Struct, forbid_unknown_fields=True):
    """This declares the rules that a type can have."""

    at_most: _Count | None = None
    at_least: _Count | None = None
    pattern: str | None = None
    one_of: Annotated[list[str], msgspec.Meta(min_length=1)] | None = None
    after: str | list[str] | None = None


class Pattern:
    """A user's regular expression, which has a time limit for each sentence."""

    def __init__(self, name: str, source: str) -> None:
        self.name = name
        self.source = source
        self._may_match_later = bool(_NOT_BY_PREFIXES.search(source))
        try:
            self._compiled = regex.compile(source)
        except (regex.error, ValueError, RecursionError, OverflowError) as error:
            raise InputError(f"the pattern of {printable(name)} is no regular expression: {error}") from None

    def fits(self, text: str, deadline: float) -> bool | None:
        """Tell whether it matches the whole text, as written or with each run of white space as one space.

        It is None if no longer text that begins so can match either.
        """
        as_written = self._fits_as_written(text, deadline)
        if as_written or (spaced := " ".join(text.split())) == text:
            return as_written
        when_spaced = self._fits_as_written(spaced, deadline)
        return as_written if when_spaced is None else when_spaced

    def _fits_as_written(self, text: str, deadline: float) -> bool | None:
        try:
            match = self._compiled.fullmatch(text, partial=True, timeout=max(deadline - time.monotonic(), 0))
        except TimeoutError:
            raise self._too_slow(text) from None
        if match is None:
            return False if self._may_match_later else None
        return not match.partial

    def places_in(self, text: str) -> list[tuple[int, int]]:
        try:
            return [match.span() for match in self._compiled.finditer(text, timeout=PATTERN_SECONDS) if match[0]]
        except TimeoutError:
            raise self._too_slow(text) from None

    def _too_slow(self, text: str) -> InputError:
        limit = f"over {PATTERN_SECONDS} s on one sentence, which is the limit"
        return InputError(f"the pattern of {printable(self.name)} took {limit}, at {text!r:.40}")


class _Choices:
    """The texts of `one_of`. Any white space in a text counts as one space."""

    def __init__(self, texts: Sequence[str]) -> None:
        self._sorted = sorted(" ".join(text.split()) for text in texts)

    def fits(self, text: str, deadline: float) -> bool | None:
        """Answer as `Pattern.fits` does."""
        text = " ".join(text.split())
        nearest = self._sorted[min(bisect_left(self._sorted, text), len(self._sorted) - 1)]
        return nearest == text if nearest.startswith(text) else None


class Rule(NamedTuple):
    """One rule for one type. `form` is what a `pattern` or `one_of` allows."""

    kind: str
    name: str
    value: Any
    form: Pattern | _Choices | None = None

    def __str__(self) -> str:
        return f"{self.kind}.{self.name}"

    def allowed_spans(
        self, text: str, tokens: Sequence[Token], widest: int = LONGEST_SENTENCE
    ) -> Iterator[tuple[int, int]]:
        """Give in order the runs of a sentence's tokens that have this form."""
        assert self.form is not None
        deadline = time.monotonic() + PATTERN_SECONDS
        for begin, first in enumerate(tokens):
            for end in range(begin, min(begin + widest, len(tokens))):
                fits = self.form.fits(text[first.start : tokens[end].end], deadline)
                if fits is None:
                    break
                if fits:
                    yield begin, end + 1

    def is_broken_by(self, kinds: Sequence[str], texts: Sequence[str]) -> bool:
        """Tell whether a text with these entities, in this order, breaks the rule."""
        if self.name == "at_most":
            return kinds.count(self.kind) > self.value
        if self.name == "at_least":
            return kinds.count(self.kind) < self.value
        if self.form is None:
            return self.kind in kinds and any(kind in self.value for kind in kinds[kinds.index(self.kind) :])
        of_kind = (text for kind, text in zip(kinds, texts) if kind == self.kind)
        return not all(self.form.fits(text, time.monotonic() + PATTERN_SECONDS) for text in of_kind)


class Rules(tuple[Rule, ...]):
    """The rules of one model, with `*` spelled out for each of its types."""

    @classmethod
    def of(cls, given: GivenRules, kinds: Sequence[str]) -> Self:
        """Check the rules against the model's types and against each other."""
        entries = read_rules(given)
        named = [*entries, *(kind for entry in entries.values() for kind in entry.get("after") or ())]
        if unknown := [kind for kind in named if kind not in kinds and kind != EVERY_TYPE]:
            listed = ", ".join(map(printable, kinds))
            raise InputError(f"the rules name {unknown[0]!r:.40}, and the model's types are {listed:.300}")
        common = entries.get(EVERY_TYPE, {})
        rules = []
        for kind in kinds:
            entry = common | {"after": [other for other in common.get("after") or () if other != kind]}
            rules += _rules_of(kind, entry | entries.get(kind, {}), kinds)
        try:
            TopologicalSorter({rule.kind: rule.value for rule in rules if rule.name == "after"}).prepare()
        except CycleError as error:
            circle = " after ".join(map(printable, reversed(error.args[1])))
            raise InputError(f"the rules contradict each other: {circle}") from None
        return cls(rules)

    @cached_property
    def forms(self) -> list[Rule]:
        return [rule for rule in self if rule.form is not None]

    def broken_by(self, kinds: Sequence[str], texts: Sequence[str]) -> list[str]:
        """Name the rules that a text with these entities breaks."""
        counts = Counter(kinds)
        at_stake = (rule for rule in self if rule.kind in counts or rule.name == "at_least")
        return [str(rule) for rule in at_stake if rule.is_broken_by(kinds, texts)]

    def settings(self) -> dict[str, dict[str, Any]]:
        found: dict[str, dict[str, Any]] = {}
        for rule in self:
            found.setdefault(rule.kind, {})[rule.name] = rule.value
        return found


@dataclass(eq=False)
class RuledText:
    """The sentences that share this object are one text, for which the rules hold as a whole."""

    rules: Rules
    place: str  # for messages
    resisted: set[str] = field(default_factory=set)  # the rules that the model, left to itself, would break


class Verdict(NamedTuple):
    """This names the rules that a text's prediction breaks, and those that it obeys only because it was made to."""

    broken: Sequence[str] = ()
    enforced: Sequence[str] = ()


NO_VERDICT = Verdict()


def read_rules(given: GivenRules) -> dict[str, dict[str, Any]]:
    """Return the rules of a dict or a YAML file by type, checked as far as they can be without a model."""
    entries = _from_yaml(given) if isinstance(given, str | os.PathLike) else given
    if not isinstance(entries, Mapping):
        raise InputError(f'rules must be by type, such as {{"TOTAL": {{"at_most": 1}}}}, got {entries!r:.60}')
    found = {}
    for kind, entry in entries.items():
        try:
            checked = msgspec.convert(msgspec.to_builtins(entry, enc_hook=_as_builtin), _Entry, strict=False)
        except msgspec.ValidationError as error:
            problem = str(error).replace("`$.", "").replace("`", "")
            hint = "; in YAML, put it in quotes" if "one_of[" in problem else ""
            if problem.endswith("at one_of"):
                hint = "; list the texts themselves, as in [EUR, USD]"
            if "unknown field" in problem or "object" in problem:
                hint = f"; a type's rules are {', '.join(_Entry.__struct_fields__)}"
            raise InputError(f"the rules of {kind!r:.40}: {problem}{hint}") from None
        if isinstance(checked.after, str):
            checked.after = [checked.after]
        if checked.pattern is not None:
            Pattern(str(kind), checked.pattern)
        found[str(kind)] = {name: getattr(checked, name) for name in entry}
    return found


def _as_builtin(value: object) -> object:
    if not hasattr(value, "tolist"):
        raise InputError(f"a rule must be a number, a string or a list, got {value!r:.60}")
    return value.tolist()


def _rules_of(kind: str, entry: Mapping[str, Any], kinds: Sequence[str]) -> list[Rule]:
    """Return one type's rules, unless they contradict each other."""
    most, least, source, choices, after = map(entry.get, _Entry.__struct_fields__)
    contradiction = f"the rules of {printable(kind)} contradict each other"
    if most is not None and (least or 0) > most:
        raise InputError(f"{contradiction}: at_least {least} is over at_most {most}")
    rules = [] if most is None else [Rule(kind, "at_most", most)]
    if least:
        rules.append(Rule(kind, "at_least", least))
    if source is not None:
        pattern = Pattern(kind, source)
        rules.append(Rule(kind, "pattern", source, pattern))
        if choices and not any(pattern.fits(text, time.monotonic() + PATTERN_SECONDS) for text in choices):
            raise InputError(f"{contradiction}: nothing in one_of matches the pattern")
    if choices:
        rules.append(Rule(kind, "one_of", choices, _Choices(choices)))
    if after and EVERY_TYPE in after:
        after = [other for other in kinds if other != kind]
    return [*rules, Rule(kind, "after", after)] if after else rules


def _from_yaml(path: str | os.PathLike[str]) -> object:
    """Read a file in which every value is text, so that NO and 010 stay as they are written."""
    import yaml

    class Loader(yaml.BaseLoader):
        def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
            mapping = super().construct_mapping(node, deep)
            for key, count in Counter(key.value for key, _ in node.value).items():
                if count > 1:
                    raise InputError(f"{path} has {key!r:.40} twice in one place")
            return mapping | {key.value: None for key, value in node.value if value.value in _NULLS and not value.style}

    try:
        loaded = yaml.load(Path(path).read_bytes(), Loader)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except yaml.YAMLError as error:
        hint = "put * and patterns in single quotes"
        raise InputError(f"{path} is not YAML: {' '.join(str(error).split())}; {hint}") from None
    if loaded is None:
        raise InputError(f"{path} has no rules")
    return loaded
