"""NeMo's SFT records, which have a fixed rendering in place of a template."""

from typing import NamedTuple

from tokenmill.core.errors import BadRow
from tokenmill.workers.inputs.formats.row_format import Row
from tokenmill.workers.outcomes import as_text, describe, required
from tokenmill.workers.tokenizers.locating import Span

MARKERS = SYSTEM, TURN, LABEL = "<extra_id_0>", "<extra_id_1>", "<extra_id_2>"
_LABEL_FIRST, _LABEL_LAST = "VALUE_TO_TEXT", "TEXT_TO_VALUE"


class _Turn(NamedTuple):
    speaker: str
    value: str
    label: str | None


class NemoRecord(NamedTuple):
    """One of NeMo's records, checked."""

    system: str
    turns: list[_Turn]
    masked_speaker: str
    kind: str | None

    @classmethod
    def of(cls, row: Row) -> "NemoRecord":
        system, turns = required(row, "system"), required(row, "conversations")
        kind, masked = row.get("type"), row.get("mask", "User")
        if kind not in (None, _LABEL_FIRST, _LABEL_LAST):
            raise BadRow("unknown_type", f"its 'type' is {kind!r:.40}, not {_LABEL_FIRST}, {_LABEL_LAST} or null.")
        if not isinstance(turns, list):
            raise BadRow("wrong_type", f"its 'conversations' is {describe(turns)}, not an array.")
        turns = [_Turn(_string(turn, "from"), _string(turn, "value"), _label(turn) if kind else None) for turn in turns]
        if masked not in [turn.speaker for turn in turns]:
            raise BadRow("no_masked_speaker", f"its 'mask' speaker, {masked!r:.40}, never speaks. Check the spelling.")
        if kind == _LABEL_FIRST and any(turn.label is None and LABEL in turn.value for turn in turns):
            raise BadRow("marker_in_value", f"a turn with no label has {LABEL} in its value, which NeMo refuses.")
        return cls("None" if system is None else as_text(system, "system"), turns, masked, kind)

    @property
    def text(self) -> str:
        """All that the record says. A sample's hash is made from this."""
        return "\n".join([self.system, *(part for turn in self.turns for part in turn if part is not None)])

    @property
    def prompt(self) -> str:
        return f"{self.system}\n{self.turns[0].value}"

    def render(self, only_last: bool) -> tuple[str, list[Span]]:
        """Return the text and its trained spans. A speaker is also trained on the marker that opens the next turn."""
        labels_last = self.kind == _LABEL_LAST
        first_trained = 0 if labels_last else 1
        if only_last:
            answers = [at for at, turn in enumerate(self.turns) if turn.speaker != self.masked_speaker]
            first_trained = max([first_trained, *answers])
        parts = [(f"{SYSTEM}System\n{self.system}\n", False)]
        for at, (speaker, value, label) in enumerate(self.turns):
            is_masked = speaker == self.masked_speaker
            is_trained = not is_masked and at >= first_trained
            parts += (TURN, is_masked and at > first_trained), (f"{speaker}\n", False)
            if label is None:
                parts.append((f"{value}\n", is_trained))
            elif labels_last:
                parts += (f"{value}\n{LABEL}", False), (f"{label}\n", is_trained)
            else:
                parts += (f"{LABEL}{label}\n", False), (f"{value}\n", is_trained)
        if self.turns[-1].speaker != self.masked_speaker:
            parts.append((TURN, True))

        spans, position = [], 0
        for part, is_trained in parts:
            spans += [(position, position + len(part))] if is_trained else []
            position += len(part)
        return "".join(part for part, _ in parts), spans


def _string(turn: Row, key: str) -> str:
    value = required(turn, key)
    if not isinstance(value, str):
        raise BadRow("wrong_type", f"a turn's {key!r} is {describe(value)}, not a string.")
    return value


def _label(turn: Row) -> str | None:
    return None if turn.get("label") is None else _string(turn, "label")
