"""Answers the tasks by interpreting their text. It knows nothing of how they are generated."""


def solve(words):
    """{position that must predict an answer: (answer, the variable's earlier values)}."""
    links, history, answers, start = {}, {}, {}, 0
    for end in [i for i, word in enumerate(words) if word == ";"]:
        match words[start:end]:
            case ["LET", name, "=", target] | ["LET" | "ALIAS", name, target]:
                links[name] = target
            case ["SET", name, "=", value]:
                links[name] = value
                history.setdefault(name, []).append(value)
            case ["RET", name, "="]:
                answers[start + 2] = (follow(links, name), history[links[name]][:-1])
            case ["RET", name, _]:
                answers[start + 1] = (follow(links, name), [])
            case ["NOP", *_] | []:
                pass
            case [name, target]:
                links[name] = target
            case [name]:  # a chain's distractors look like its queries
                answers[start] = (follow(links, name), [])
            case other:
                raise AssertionError(f"not a statement: {other}")
        start = end + 1
    return answers


def follow(links, name):
    while name in links:
        name = links[name]
    return name
