"""A language model writes JSON that follows a schema. It needs plait[pretrained] and llguidance.

llguidance says which tokens may come next, and the others are masked. Where the schema leaves no
choice, as in a key's name, the tokens are read in one step. `plait.map` batches the texts.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from llguidance import LLMatcher, LLTokenizer

import plait
from plait.pretrained import Decoder, sample

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 30},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "city": {"type": "string", "maxLength": 30},
    },
    "required": ["name", "age", "city"],
    "additionalProperties": False,
}
TEXTS = [
    "Ada, who is 36, has just moved to Lisbon.",
    "At 71, Kenji Mori still cycles to his shop in Osaka.",
]
LONGEST = 512


def extract(lm: Decoder, start: LLMatcher, text: str) -> object:
    request = f"{text}\n\nGive the facts of this text as JSON."
    unread, cache = lm.tokenize_chat([{"role": "user", "content": request}]), None
    matcher, written = start.deep_copy(), []
    while len(written) < LONGEST:
        matcher.consume_tokens(forced := matcher.compute_ff_tokens())
        written += forced
        if matcher.is_stopped():
            if matcher.is_error():
                raise ValueError(matcher.get_error())
            return json.loads(lm.decode(written, special=False))
        scores, cache = lm.step(unread + forced, cache)
        allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8) > 0
        unread = [sample(plait.where(allowed, scores, -np.inf), temperature=0)]
        matcher.consume_tokens(unread)
        written += unread
    raise ValueError(f"expected JSON of at most {LONGEST} tokens; give the schema's values limits")


def matcher_for(lm: Decoder, schema: str) -> LLMatcher:
    tokenizer = LLTokenizer(lm.settings["tokenizer"], lm.vocabulary_size, list(lm.end_tokens))
    # With no free white space, the model cannot go on writing it for ever.
    spacing = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    matcher = LLMatcher(tokenizer, LLMatcher.grammar_from_json_schema(schema, spacing), log_level=0)
    if matcher.is_error():
        raise ValueError(f"expected a JSON schema: {matcher.get_error()}")
    return matcher


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("texts", nargs="*", default=TEXTS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--schema", type=Path, help="by default, a name, an age and a city")
    args = parser.parse_args()
    try:
        schema = args.schema.read_text("utf-8-sig") if args.schema else json.dumps(SCHEMA)
        lm = plait.pretrained.load(args.model, weights="int8")
        start = matcher_for(lm, schema)
        values = plait.map(lambda text: extract(lm, start, text), args.texts)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    for value in values:
        print(json.dumps(value, ensure_ascii=False))


if __name__ == "__main__":
    main()
