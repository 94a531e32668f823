"""Seeded prompt sets for the benchmarks. In each row, the counterfactual takes away the reason for the answer."""

import random

NAMES = [
    "Alice",
    "Anna",
    "Brian",
    "David",
    "Emma",
    "Frank",
    "Grace",
    "Helen",
    "Jack",
    "Kate",
    "Laura",
    "Mark",
    "Paul",
    "Ruth",
    "Sarah",
    "Tom",
]
CAPITALS = dict(
    pair.split(":")
    for pair in [
        "France:Paris",
        "Italy:Rome",
        "Japan:Tokyo",
        "China:Beijing",
        "Spain:Madrid",
        "Germany:Berlin",
        "Russia:Moscow",
        "Greece:Athens",
        "Egypt:Cairo",
        "Poland:Warsaw",
        "Austria:Vienna",
        "Ireland:Dublin",
        "Norway:Oslo",
        "Sweden:Stockholm",
        "Iran:Tehran",
        "Iraq:Baghdad",
        "Peru:Lima",
        "Cuba:Havana",
        "Thailand:Bangkok",
        "England:London",
    ]
)


def row(prompt, counterfactual, answer, wrong_answer):
    return {"prompt": prompt, "counterfactual": counterfactual, "answer": answer, "wrong_answer": wrong_answer}


def indirect_object(rng):
    subject, receiver, stranger = rng.sample(NAMES, 3)
    first, second = rng.sample([subject, receiver], 2)
    place, gift = rng.choice(["store", "beach", "school", "park"]), rng.choice(["key", "book", "drink", "ring"])
    text = f"When {first} and {second} went to the {place}, {{}} gave a {gift} to"
    return row(text.format(subject), text.format(stranger), receiver, subject)


def capital(rng):
    country, other = rng.sample(sorted(CAPITALS), 2)
    text = rng.choice(["The capital of {} is", "In {}, the capital city is", "We flew to {} and saw its capital,"])
    return row(text.format(country), text.format(other), CAPITALS[country], CAPITALS[other])


def induction(rng):
    *tokens, cue, answer, other = rng.sample(range(1000, 20000), 8)
    before, between = tokens[:3], tokens[3:]
    return row([*before, cue, answer, *between, cue], [*before, cue, other, *between, cue], [answer], [other])


def greater_than(rng):
    event = rng.choice(["war", "siege", "reign", "journey", "trial", "famine", "alliance", "dynasty"])
    century, year = rng.randint(12, 17), rng.randint(12, 88)
    text = f"The {event} lasted from the year {century}{{:02}} to the year {century}"
    later, earlier = ([f"{end:02}" for end in ends] for ends in (range(year + 1, 100), range(2, year + 1)))
    return row(text.format(year), text.format(1), later, earlier)


def agreement(rng):
    subject, other = rng.sample(
        ["key", "author", "pilot", "farmer", "teacher", "book", "doctor", "painting", "student", "officer"], 2
    )
    text = f"The {subject}{{}} {rng.choice(['near', 'behind', 'beside'])} the {rng.choice(['old', 'new'])} {other}"
    text += rng.choice(["", "s"])
    singular, plural = rng.choice([("is", "are"), ("was", "were"), ("has", "have")])
    if rng.random() < 0.5:
        return row(text.format(""), text.format("s"), singular, plural)
    return row(text.format("s"), text.format(""), plural, singular)


def pronoun(rng):
    woman, man = (
        rng.choice(["Alice", "Anna", "Emma", "Helen", "Kate", "Sarah"]),
        rng.choice(["David", "Jack", "Mark", "Paul", "Tom"]),
    )
    start, trait = rng.choice(["So", "Well,", "Yes,"]), rng.choice(["good friend", "great cook", "fine singer"])
    text = f"{start} {{}} is a really {trait}, isn't"
    if rng.random() < 0.5:
        return row(text.format(woman), text.format(man), "she", "he")
    return row(text.format(man), text.format(woman), "he", "she")


def rows(task, model, count, seed=0):
    """Different rows, whose counterfactuals have as many of this model's tokens as their prompts."""
    rng, found = random.Random(seed), []
    while len(found) < count:
        new = task(rng)
        texts = new["prompt"], new["counterfactual"]
        lengths = {len(model.encode(text) if isinstance(text, str) else text) for text in texts}
        if len(lengths) == 1 and all(new["prompt"] != old["prompt"] for old in found):
            found.append(new)
    return found
