"""Small tasks as rows."""

import json
import random

NAMES, COLOURS = ["Ann", "Bob", "Cy", "Dee"], ["red", "blue", "green", "gold"]
PROSE = "".join(
    f"On day {i} {['Ann', 'a fox', 'the miller', 'nobody', 'a heron'][i % 5 if i % 100 == 0 else 1 + i % 4]} passed by."
    + " \n"[i % 3 == 0]
    for i in range(1200)
)


def echo_rows(count=200):
    """The answer is the prompt's only colour, which a tiny model learns in a few dozen steps."""
    return [
        {"prompt": f"Item {i} is {COLOURS[i % 4]}.\nColour?", "completion": " " + COLOURS[i % 4]} for i in range(count)
    ]


def uneven_rows(count=60):
    """Prompts and completions of many lengths. A few prompts are far longer than the rest."""
    draw, rows = random.Random(0), []
    for i in range(count):
        facts = [
            f"{draw.choice(NAMES)} likes {draw.choice(COLOURS)}."
            for _ in range(draw.randint(1, 4) + 30 * (i % 15 == 0))
        ]
        completion = "".join(" " + draw.choice(COLOURS) for _ in range(draw.randint(1, 6)))
        rows.append({"prompt": f"{' '.join(facts)}\nAnd {i}?", "completion": completion})
    return rows


def as_chat(row):
    return {
        "messages": [
            {"role": "user", "content": row["prompt"]},
            {"role": "assistant", "content": row["completion"].strip()},
        ]
    }


def write_rows(path, rows):
    path.write_text("".join(json.dumps(x) + "\n" for x in rows), encoding="utf-8")
    return path
