"""Seeded damage to files, for property tests."""

import copy

ODD_VALUES = [
    *(None, True, 0, -1, 3, 0.5, -0.5, 1e308, 2**63, 10**400),
    *("", " ", "x", "1", "1e999", "nan", "50%", "-1 epochs", "1e999 min", "a:b", "~none", "a\0b", "\udcff", "²"),
    *([], [[]], [None], [1, 2], ["x"], {}, {"": {}}, {"x": 1}, {"name": []}, {"$float": "x"}, {"$float": []}),
]


def mutated(content, random, pieces=()):
    """The bytes after one to three cuts, flips, repeats or insertions."""
    for _ in range(random.randint(1, 3)):
        start = random.randrange(len(content) + 1)
        end = start + random.choice((0, 1, 1, 2, 8, 40))
        old, elsewhere = content[start:end], content[random.randrange(len(content) + 1) :][:12]
        flipped = bytes(byte ^ 1 << random.randrange(8) for byte in old)
        new = random.choice([b"", flipped, old * 2, elsewhere, random.randbytes(1)])
        content = content[:start] + (random.choice(pieces) if pieces and random.random() < 0.5 else new) + content[end:]
    return content


def with_odd_value(tree, random):
    """A copy of JSON in which one value, at any depth, is gone or replaced."""
    tree = copy.deepcopy(tree)
    holder, key = random.choice(list(_places(tree)))
    if random.random() < 0.1:
        del holder[key]
    else:
        holder[key] = copy.deepcopy(random.choice(ODD_VALUES))
    return tree


def _places(tree):
    for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree) if isinstance(tree, list) else ():
        yield tree, key
        yield from _places(value)
