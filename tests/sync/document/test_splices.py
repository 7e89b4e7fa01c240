"""A text's splices touch only what its writer changed; where that cannot be told, the text is assigned."""

import random

import pytest
from raw_nodes import seeded_replica

from flowstate.edge import Text
from flowstate.sync.document.text import diff as module
from flowstate.sync.document.text.diff import splices
from flowstate.sync.document.text.weave import spliced
from flowstate.sync.document.text.words import by_words

PIECES = {
    "prose": lambda rng, n: f"w{int(rng.paretovariate(0.4)) % 5000} ",
    "few words": lambda rng, n: rng.choice(["go ", "stop ", "left ", "right "]),
    "table": lambda rng, n: f"{rng.randrange(3)}{',' if n % 8 else chr(10)}",
    "checklist": lambda rng, n: f"- [ ] step {n}\n",
    "chinese": lambda rng, n: chr(0x4E00 + rng.randrange(300)),
    "long words": lambda rng, n: "".join(rng.choices("acgt", k=40)) + " ",
}


def merged(base, *sides):
    flow = seeded_replica(0).flow("f")
    fork = flow.update({"t": Text(base)})
    for side in sides:
        flow.update(fork, {"t": Text(side)})
    return flow.get()


@pytest.mark.parametrize("short_edit", [0, 3, 128])
def test_splices_give_the_new_text_ascend_and_never_touch(monkeypatch, short_edit):
    monkeypatch.setattr(module, "_SHORT_EDIT", short_edit)
    rng = random.Random(short_edit)
    for _ in range(1500):
        alphabet = rng.choice(["a ", "ab \n", "abcdefg  .", "a中\0 "])
        old, new = ("".join(rng.choices(alphabet, k=rng.randrange(30))) for _ in range(2))
        for found in splices(old, new), by_words(old, new, splices(old, new)):
            assert spliced(old, found) == new
            end = -1
            for at, removed, inserted in found:
                assert at > end and (removed or inserted)
                end = at + removed


@pytest.mark.parametrize(("length", "edits"), [(300, 3), (6000, 3), (6000, 150)])
@pytest.mark.parametrize("kind", PIECES)
def test_scattered_edits_of_a_long_text_merge_exactly(kind, length, edits):
    rng = random.Random(0)
    base = [PIECES[kind](rng, n) for n in range(length)]
    sides, both = [base[:], base[:]], base[:]
    for n, at in enumerate(range(5, length, length // (2 * edits))):
        sides[n % 2][at] = both[at] = "XY"[n % 2] + base[at][1:]
    state = merged("".join(base), *map("".join, sides))
    assert (state["t"], state.conflicts) == ("".join(both), {})


def test_a_line_inserted_beside_its_like_stays_in_one_piece():
    base = "plan\n- take the red box\n- take the blue box\nend"
    ours = "Plan\n- take the red box\n- take the old cup\n- take the blue box\nEnd"
    state = merged(base, ours, base.replace("blue box", "blue bag"))
    assert state["t"] == ours.replace("blue box", "blue bag")


@pytest.mark.parametrize("change", ["shuffled", "halves swapped"])
def test_a_text_too_changed_to_compare_conflicts_with_a_concurrent_edit(monkeypatch, change):
    rng, steps, spend = random.Random(0), [], module._Comparison._spend
    monkeypatch.setattr(module._Comparison, "_spend", lambda self, n: (steps.append(n), spend(self, n)))
    words = [PIECES["few words"](rng, n) for n in range(20_000)]
    ours = "".join(rng.sample(words, len(words)) if change == "shuffled" else words[9000:] + words[:9000])
    theirs = "".join([*words[:5000], "NOT ", *words[5000:]])
    state = merged("".join(words), ours, theirs)
    assert {candidate.value for candidate in state.conflicts["t",]} == {ours, theirs}
    assert sum(steps) < 80 * len(words)
