"""Prompts for a run without data. The target writes the questions, problems and passages in them."""

import random
from collections.abc import Sequence

from specdec.tokenizer import Tokenizer
from specdec_export.train.store import Record

# {a} and {b} are words of the target's vocabulary. Answers to the first three groups go into later prompts.
_ASK_FOR = {
    "question": (
        "Write one short quiz question about {a}. Give only the question.",
        "Ask one question about the history of {name}.",
        "Write a question that a curious person might ask about {a} and {b}.",
    ),
    "problem": (
        "Write a short math word problem about {name} and {things} with the numbers {m} and {n}.",
        "Make up a word problem about prices, time or percentages. Mention {a}.",
    ),
    "passage": (
        "Write a news report about {name} and {a}, with names, dates and quotes.",
        "Write a newspaper story about what happened to {name} in {other} last week.",
        "Write an encyclopedia entry on {name}.",
        "Write a short biography of {name} {other}, who is known for {a}.",
        "Tell a story about {a} and {b}.",
        "Describe the history of {a} in {name}.",
    ),
}
_SHORT = (
    "{question}",
    "{question}",
    "{problem}",
    "{problem} Solve it step by step.",
    "{name} has {n} {things} and buys {m} more for ${k} each. "
    "How much does that cost, and how many are there?",
    "{name} makes {n} {things} a day, and {other} makes {k} times as many. "
    "How many do they make in {m} days?",
    "Of {n}0 {things}, {k}0% are sold on Monday and {m} on Tuesday. How many are left?",
    "Solve {k}x + {m} = {n} for x, and explain each step.",
    "who was {name}",
    "when did {name} first become known for {a}",
    "where is {name} and what is it famous for",
    "what does {a} mean",
    "Who played {name} in the film about {a}?",
    "Explain {a} in simple words, with an example.",
    "How does {a} affect {b}? Give reasons.",
    "Compare {a} and {b}.",
    "I need advice on {a}. What should I do first?",
    "List five facts about {a}.",
    "Write an email to {name} about {a}.",
    "Write a lively blog post about {a} in {name}.",
    "Write a short poem about {a}.",
    "Pretend that you are {name}, an expert on {a}. Introduce yourself, and give your view of {b}.",
    "Write a Python function that handles {a}, and explain it.",
    "Write a program in {code} that sorts or searches a list of {things}.",
    "Translate into {language}: {sentence}",
    "Translate into German: {sentence}",
    "Translate into English: {foreign}",
    "Here is a sentence in another language. Say it in English. {foreign}",
    "Rewrite this more formally: {sentence}",
)
_LONG = (
    "Summarize this: {passage}",
    "{passage}\n\nSum up the text above in a few sentences.",
    "What are the main points of this article?\n\n{passage}",
    "{passage}\n\nAnswer from the text: {question}",
    "{passage}\n\nWho or what is this about, and when did it happen?",
    "Read the passage, and say what it tells about {mention}.\n\n{passage}",
    "Extract the names, places and numbers as JSON:\n\n{passage}",
)
_CHOICES = {
    "things": ("apples", "books", "tickets", "cookies", "shirts", "marbles", "boxes", "chairs", "eggs"),
    "language": ("German", "French", "Spanish", "Italian"),
    "code": ("C++", "JavaScript", "Java", "Python", "SQL"),
}
_KINDS = {template: kind for kind, templates in _ASK_FOR.items() for template in templates}
_PASSAGE_CHARACTERS = 900


class Inventor:
    """Fills templates with words of the vocabulary, and with what the target has written so far."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        # A vocabulary starts with its most common pieces, and those are seldom topics.
        size = tokenizer.backend.get_vocab_size()
        pieces = (tokenizer.token_bytes(token) for token in range(size // 25, min(size, 30000)))
        words = [piece[1:].decode() for piece in pieces if piece[:1] == b" " and piece[1:].isalpha()]
        self._topics = [word for word in words if word.islower() and len(word) > 5] or ["nature"]
        self._names = [word for word in words if word.istitle() and len(word) > 4] or ["Maria"]

    def prompts(self, count: int, long: bool, earlier: Sequence[Record], seed: int) -> list[str]:
        """`long` ones hold a passage. Kinds for which `earlier` has no material yet are left out."""
        choose = random.Random(seed)
        material = self._material(earlier)
        templates = _LONG if long and "passage" in material else (*_KINDS, *_SHORT)
        prompts: list[str] = []
        while len(prompts) < count:
            fields = {kind: choose.choice(texts) for kind, texts in (material | _CHOICES).items()}
            fields |= dict(zip(("a", "b"), choose.choices(self._topics, k=2), strict=True))
            fields |= dict(zip(("name", "other"), choose.choices(self._names, k=2), strict=True))
            if "passage" in fields:
                fields["mention"] = max(choose.choices(fields["passage"].split(), k=4), key=len)
                fields["sentence"] = choose.choice(fields["passage"].split(". "))[:160].strip(" .\n") + "."
            numbers = {"k": choose.randint(2, 9), "m": choose.randint(3, 30), "n": choose.randint(10, 99)}
            try:
                prompts.append(choose.choice(templates).format(**fields, **numbers))
            except KeyError:
                continue
        return prompts

    def _material(self, records: Sequence[Record]) -> dict[str, Sequence[str]]:
        """Earlier answers, sorted by what their prompts asked for."""
        found: dict[str, list[str]] = {}
        for record in records[-1000:]:
            prompt = self._tokenizer.decode(record.tokens[: record.prompt_length].tolist())
            answer = self._tokenizer.decode(record.tokens[record.prompt_length :].tolist()).strip()
            kind = next((kind for form, kind in _KINDS.items() if form.partition("{")[0] in prompt), None)
            if kind == "passage" and len(answer) > _PASSAGE_CHARACTERS // 2:
                found.setdefault(kind, []).append(answer[:_PASSAGE_CHARACTERS].rsplit(". ", 1)[0] + ".")
            elif kind in ("question", "problem") and "?" in answer[:300]:
                found.setdefault(kind, []).append(answer.partition("?")[0] + "?")
            elif "Translate into " in prompt and "into English" not in prompt and answer:
                found.setdefault("foreign", []).append(answer.splitlines()[0][:200])
        return dict(found)
