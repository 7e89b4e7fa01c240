import random

from flowstate.cli.display.lanes import draw, for_encoding


def picture(parents):
    return [f"{drawing.rstrip()} {node or ''}".rstrip() for drawing, node in draw(parents)]


def test_a_fork_and_its_merge():
    parents = {"a": [], "b": ["a"], "x": ["a"], "c": ["b"], "y": ["x"], "m": ["c", "y"]}
    assert picture(parents) == ["● m", "├─╮", "│ ● y", "│ ● x", "● │ c", "● │ b", "├─╯", "● a"]


def test_a_stream_without_box_characters_gets_ascii():
    assert for_encoding("│ ● ├─╯", "ascii") == "| * +-'"
    assert for_encoding("│ ●", "utf-8") == "│ ●"


def read_back(rows):
    """Follows the lines as a reader would, and returns each node's parents."""
    parents, lanes = {}, {}
    for drawing, node in rows:
        cells = dict(enumerate(drawing[::2]))
        tied = [n for n, cell in cells.items() if cell in "├┤┬┴┼╮╭╯╰"]
        children = set().union(*(lanes.pop(n, ()) for n in tied))
        lanes.update({n: children for n in tied if cells[n] not in "┴╯╰"})
        lanes = {n: held for n, held in lanes.items() if cells.get(n, " ") not in " ─"}
        if node is not None:
            here = drawing.index("●") // 2
            for child in lanes.get(here, ()):
                parents[child].add(node)
            parents[node], lanes[here] = set(), {node}
    return parents


def test_following_the_lines_gives_exactly_the_graph():
    for seed in range(300):
        rng = random.Random(seed)
        parents = {}
        for n in range(rng.randrange(1, 25)):
            parents[str(n)] = rng.sample(list(parents)[-6:], min(n, rng.choice([0, 1, 1, 1, 2, 2, 4])))
        shown = dict(list(parents.items())[rng.choice([0, len(parents) // 2]) :])
        assert read_back(draw(shown)) == {node: set(listed) & set(shown) for node, listed in shown.items()}, seed
