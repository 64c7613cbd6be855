"""Operators' notes on nodes. They stay in the hub: no agent, scheduler or guest gets one.

A forgotten node keeps its notes, as it keeps its history: it may come back from repair.
"""

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence

from msgspec.structs import asdict

from nodevet.api.fleet import NoteGroup, NoteRequest, OperatorNote, Receipt
from nodevet.config.hosts import fold
from nodevet.errors import BadInput
from nodevet.hub import history
from nodevet.hub.storage import RecordTable, Transaction, View
from nodevet.model import Event, EventType, one_line
from nodevet.model.text import counted

NOTES = RecordTable("notes", tuple[OperatorNote, ...])  # by node, oldest first
ADDED, REMOVED = "note", "note-removed"  # the codes of their events
MAX_LENGTH, MAX_ON_A_NODE = 1000, 20
MAX_IN_ALL, MAX_LENGTH_IN_ALL = 100_000, 20_000_000  # each hub holds them in memory; a note counts for each node
MAX_IN_STATUS = 100


def notes_of(view: View, names: Iterable[str], *, guest: bool) -> dict[str, tuple[OperatorNote, ...]]:
    """Returns the notes of those of these nodes that have any. A guest gets none."""
    noted = view[NOTES]
    return {} if guest or not noted else {name: noted[name] for name in names if name in noted}


def group_notes(view: View, names: Iterable[str]) -> dict[OperatorNote, NoteGroup]:
    """Returns each note of these nodes once, with those of them that have it, oldest first."""
    holders: dict[OperatorNote, list[str]] = {}
    for name, notes in notes_of(view, names, guest=False).items():
        for note in notes:
            holders.setdefault(note, []).append(name)
    return {
        note: NoteGroup(**asdict(note), count=len(holders[note]), hosts=fold(holders[note]))
        for note in sorted(holders, key=lambda note: (note.time, note.text))
    }


def most_relevant(view: View, groups: Mapping[OperatorNote, NoteGroup], listed: Iterable[str]) -> tuple[NoteGroup, ...]:
    """Chooses the notes for the status: those of the `listed` nodes, and then the newest."""
    if not groups:
        return ()
    theirs = {note for notes in notes_of(view, listed, guest=False).values() for note in notes}
    first = sorted(theirs, key=lambda note: (note.time, note.text), reverse=True)
    others = (note for note in reversed(list(groups)) if note not in theirs)
    return tuple(groups[note] for note in itertools.islice(itertools.chain(first, others), MAX_IN_STATUS))


def is_about_a_note(event: Event) -> bool:
    return event.type is EventType.ACTION and event.code in (ADDED, REMOVED)


def change_notes(tx: Transaction, names: Sequence[str], request: NoteRequest, by: str) -> Receipt:
    """Adds or removes notes, on all of these nodes or on none."""
    if sum(map(bool, (request.text, request.remove, request.remove_all))) != 1:
        raise BadInput("give a note's text, or the words of the notes to remove, or remove all; only one of these")
    if request.text:
        changed, message = _add(tx, names, OperatorNote(text=_read_text(request.text), by=by, time=tx.now)), ""
    else:
        removed = _remove(tx, names, request.remove and _read_text(request.remove), by)
        count = len({note for notes in removed.values() for note in notes})
        changed, message = list(removed), f"removed {counted(count, 'note')}"
    return Receipt(message=message, done=fold(changed), unchanged=fold(set(names).difference(changed)))


def _read_text(text: str) -> str:
    if len(text) > MAX_LENGTH:
        raise BadInput(f"a note may have {MAX_LENGTH:,} characters, and this has {len(text):,}; link to a ticket")
    if not (text := " ".join(one_line(text, MAX_LENGTH).split())):
        raise BadInput("a note's text must not be blank")
    return text


def _add(tx: Transaction, names: Sequence[str], note: OperatorNote) -> list[str]:
    """Gives the note to the nodes that don't have its text, so that a script may run twice. Returns those."""
    noted = tx[NOTES].copy()
    lacking = [name for name in names if all(each.text != note.text for each in noted.get(name, ()))]
    if full := [name for name in lacking if len(noted.get(name, ())) >= MAX_ON_A_NODE]:
        raise BadInput(f"a node may have {MAX_ON_A_NODE} notes; first remove one from {one_line(fold(full), 200)}")
    lengths = [len(each.text) for notes in noted.values() for each in notes] + [len(note.text)] * len(lacking)
    if len(lengths) > MAX_IN_ALL or sum(lengths) > MAX_LENGTH_IN_ALL:
        limit = f"{MAX_IN_ALL:,} notes, and {MAX_LENGTH_IN_ALL:,} characters in them"
        raise BadInput(f"all nodes together may have {limit}; first remove some")
    for name in lacking:
        tx[NOTES][name] = (*noted.get(name, ()), note)
        history.record_action(tx, name, ADDED, note.text, note.by)
    return lacking


def _remove(tx: Transaction, names: Sequence[str], words: str, by: str) -> dict[str, list[OperatorNote]]:
    """Removes the notes that have these words, or all if there are none. Returns them by node."""
    # OPS-1 must spare OPS-12, OPS-1.5 and DEV-OPS-1, which are other tickets.
    pattern = re.compile(rf"(?<!\w)(?<!\w[-.]){re.escape(words)}(?![-.]?\w)", re.IGNORECASE)
    removed: dict[str, list[OperatorNote]] = {}
    for name in names:
        notes = tx[NOTES].get(name, ())
        if matching := [note for note in notes if not words or pattern.search(note.text)]:
            removed[name] = matching
            tx[NOTES][name] = tuple(note for note in notes if note not in matching) or None
        for note in matching:
            history.record_action(tx, name, REMOVED, note.text, by)
    return removed
