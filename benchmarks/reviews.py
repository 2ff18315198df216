"""The job that the scenarios of many rows share: a file of reviews, and how to label them."""

import argparse
import csv
import random
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import tomlkit

FILE, OUT = "reviews.csv", "labels.csv"
MODEL = "gpt-4o-mini"
"""A name that every peer knows."""
PROMPT = "Give the sentiment and the topics of this review of our {product}:\n{review}"
MAX_TOKENS = 100
SENTIMENTS = ["positive", "neutral", "negative"]
PRICES = {"per": 1_000_000, "input_tokens": 0.40, "output_tokens": 1.60}
MARKER = re.compile(r"R\d{7}\b")
"""Each review names its order, and so does the answer to it."""

_WORDS = {
    "product": "lamp kettle backpack blender tent keyboard mattress stroller drill headset toaster "
    "jacket router printer bicycle monitor saucepan wallet camera heater suitcase razor",
    "part": "handle lid cable zipper switch battery hinge strap motor finish manual box screen "
    "button seam filter charger base coating wheel sensor spring clasp dial lining",
    "trait": "flimsy sturdy loud quiet scratched spotless heavy light stiff smooth dim bright "
    "wobbly solid sticky roomy cramped warm brittle elegant crooked precise sluggish handy",
    "very": "rather surprisingly slightly really somewhat oddly fairly extremely still too",
    "did": "cracked rattled loosened survived faded jammed improved leaked softened stalled "
    "squeaked rusted lasted overheated settled peeled bent held",
    "who": "sister neighbour husband daughter colleague landlord father roommate aunt coach niece",
    "where": "kitchen garage office garden attic car cabin workshop hallway studio basement boat",
    "when": "January February March April May June July August September October November",
    "span": "hours days weeks months washes trips uses charges",
    "did_for_us": "refunded replaced ignored repaired collected exchanged questioned discounted",
}
_CHOICES = {name: words.split() for name, words in _WORDS.items()}
_SENTENCES = [
    "The {part} is {very} {trait}, and the {part} {did} after {n} {span}.",
    "I bought it in {when} for my {who}, who keeps it in the {where}.",
    "At {price} dollars I expected a less {trait} {part}.",
    "Support {did_for_us} it within {n} days, under ticket {code}.",
    "Compared with my old {product}, model {code}, it feels {very} {trait}.",
    "My {who} finds the {part} {trait} but {very} {trait}.",
    "It has {did} in our {where} since {when}.",
    "Delivery took {n} days and cost {price}, with a {trait} {part} inside.",
    "After {n} {span} the {part} {did}, so check batch {code}.",
    "Would I pay {price} again? Only for the {trait} {part}.",
    "{n} {span} in, nothing has {did} except the {part}.",
]
_BLANK = re.compile(r"\{(\w+)\}")


def marker(row: int) -> str:
    return f"R{row:07}"


def marker_in(request: object) -> str:
    """Empty if the request is for no row."""
    return found[0] if (found := MARKER.search(str(request))) else ""


def label(order: str) -> dict[str, Any]:
    """The right answer to the review that has this marker."""
    row, parts = int(order[1:]), _CHOICES["part"]
    topics = [order, parts[row % len(parts)], parts[row // 7 % len(parts)]]
    return {"sentiment": SENTIMENTS[row % len(SENTIMENTS)], "topics": topics}


def write_reviews(directory: Path, rows: int) -> None:
    chance = random.Random(0)

    def word(blank: re.Match[str]) -> str:
        match blank[1]:
            case "n":
                return str(chance.randint(2, 40))
            case "price":
                return f"{chance.uniform(5, 400):.2f}"
            case "code":
                return chance.randbytes(3).hex().upper()
        return chance.choice(_CHOICES[blank[1]])

    with (directory / FILE).open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["product", "review"])
        for row in range(rows):
            review, least = f"Order {marker(row)}.", chance.randint(30, 47)
            sentences = chance.sample(_SENTENCES, len(_SENTENCES))
            while review.count(" ") + 1 < least:
                review += " " + _BLANK.sub(word, sentences.pop())
            table.writerow([chance.choice(_CHOICES["product"]), review])


def write_config(directory: Path, url: str, limits: dict[str, Any], **handler: Any) -> None:
    table = {
        "preset": "openai-chat",
        "base_url": url,
        "defaults": {"model": MODEL, "max_tokens": MAX_TOKENS},
        "prompt": PROMPT,
        "output": {"sentiment": SENTIMENTS, "topics": "list[str]"},
        "prices": {"usd": PRICES},
    }
    config = {
        "storage": ".sluicegate/files",  # Once set, it is the same for a worker in another folder.
        "handlers": {"label": table | handler},
        "providers": {"label": limits},
    }
    (directory / "sluicegate.toml").write_text(tomlkit.dumps(config))


class Labelled(NamedTuple):
    """A row of the output."""

    row: str
    status: str
    """Empty from a peer."""
    answered: list[str]
    """The markers in its answer."""

    @property
    def is_right(self) -> bool:
        return self.answered == [self.row]


def read_labels(directory: Path) -> Iterator[Labelled]:
    with (directory / OUT).open(newline="", encoding="utf-8-sig") as file:
        for cells in csv.DictReader(file):
            [row] = MARKER.findall(cells.pop("review"))
            answered = sorted(set(MARKER.findall(" ".join(cells.values()))))
            yield Labelled(row, cells.get("status", ""), answered)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.reviews", description=__doc__)
    parser.add_argument("directory", type=Path, help=f"gets {FILE} and sluicegate.toml")
    parser.add_argument("--rows", type=int, default=20_000)
    parser.add_argument("--port", type=int, required=True, help="of benchmarks.fast_model")
    parser.add_argument("--rate", help="such as 200/s")
    args = parser.parse_args()
    args.directory.mkdir(parents=True, exist_ok=True)
    write_reviews(args.directory, args.rows)
    limits = {"rate": args.rate} if args.rate else {}
    write_config(args.directory, f"http://127.0.0.1:{args.port}/v1", limits)


if __name__ == "__main__":
    main()
