import contextlib
import dataclasses
import enum
import importlib.util
import json
import sys
import tempfile
from collections.abc import Iterator
from io import BufferedReader
from pathlib import Path
from typing import Annotated, cast

import typer

import plait

app = typer.Typer(no_args_is_help=True, help="Train and use a part-of-speech tagger.")

_Model = Annotated[Path, typer.Argument(metavar="MODEL", help="A file that `train` wrote.")]
_PICTURES = (".png", ".svg", ".pdf")


class Form(enum.StrEnum):
    CONLLU = "conllu"
    TEXT = "text"
    WORDS = "words"


@app.command()
def train(
    treebank: Annotated[
        Path, typer.Argument(metavar="TRAIN", help="Tagged sentences in CoNLL-U, maybe compressed.")
    ],
    out: Annotated[Path, typer.Option(metavar="MODEL", help="Where to write the model.")],
    dev: Annotated[
        Path | None,
        typer.Option(help="Sentences to stop by.", show_default="a twentieth of TRAIN"),
    ] = None,
    epochs: Annotated[
        int | None,
        typer.Option(min=1, help="The most passes over TRAIN.", show_default="4 to 20, by size"),
    ] = None,
    patience: Annotated[
        int, typer.Option(min=1, help="Stop after this many epochs with no better accuracy.")
    ] = 8,
    batch: Annotated[
        int | None, typer.Option(min=1, help="Words in a step.", show_default="50 to 300, by size")
    ] = None,
    width: Annotated[int, typer.Option(min=4, max=2048, help="The size of the network.")] = 128,
    encoder: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="Fine-tune a pretrained encoder: its name or its folder."
        ),
    ] = None,
    seed: Annotated[int, typer.Option(help="Fixes the weights, the order and dropout.")] = 0,
    threads: Annotated[int, typer.Option(min=1, max=256, help="How many share each step.")] = 2,
    plot: Annotated[
        Path | None, typer.Option(help="Draw the learning curve in a .png, .svg or .pdf file.")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", hidden=True)] = False,
) -> None:
    """Learn to tag from a treebank. It goes on from MODEL.checkpoint, if there is one."""
    from plait.cli._tagger_display import Display
    from plait.recipes.internal import corpus, files, multiword, training

    checkpoint = Path(f"{out}.checkpoint")
    is_main_rank = plait.cluster.rank() == 0  # In a job, only this rank prints and saves.
    with _reporting(), Display(quiet=not is_main_rank) as display:
        if is_main_rank:
            _check_outputs(out, plot, inputs=[treebank, dev])
        sentences = list(corpus.read_examples(treebank))
        if untagged := corpus.count_words(sentences) - corpus.count_tags(sentences):
            display.say(f"Words with no tag, which are left out of the loss: {untagged:,}.")
        examples = corpus.with_tags(sentences)
        if dev:
            held_out = corpus.with_tags(corpus.read_examples(dev))
        else:
            examples, held_out = corpus.hold_out(examples)
        words = corpus.count_words(examples)
        epochs = epochs or training.default_epochs(words, pretrained=encoder is not None)
        batch = batch or training.default_batch(words)
        settings = training.Settings(seed, epochs, patience, batch, width, encoder)
        run = training.Training(examples, held_out, settings)

        if is_main_rank and checkpoint.exists():
            try:
                files.load_checkpoint(run, checkpoint)
            except ValueError as error:
                raise ValueError(f"{error}; to start afresh, delete it or change --out") from None
        display.begin(run)
        for _ in run.run(threads, display.advance):
            if is_main_rank:
                files.save_checkpoint(run, checkpoint)
            display.end_epoch(run)
        if is_main_rank:
            tokens = multiword.MultiwordTokens.of(sentences, run.model.vocabulary)
            files.save_model(run.model, tokens, out)
            display.end(run, out)
            if plot:
                from plait.cli._learning_curve import draw

                draw(run.history, run.best_epoch, plot)
            checkpoint.unlink(missing_ok=True)


@app.command("eval")
def evaluate(
    model: _Model,
    file: Annotated[Path, typer.Argument(metavar="FILE", help="Tagged sentences in CoNLL-U.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for programs.")] = False,
) -> None:
    """Count the tags that a model gets right."""
    from plait.recipes.internal import corpus, files, scoring

    with _reporting():
        network, _ = files.load_model(model)
        score = scoring.evaluate(network, corpus.read_examples(file))
    if as_json:
        percents = {"accuracy": score.accuracy, "unknown_accuracy": score.unknown_accuracy}
        print(json.dumps(percents | dataclasses.asdict(score)))
        return
    print(f"All words      {score.accuracy:6.2f}% of {score.words:,}")
    if score.unknown_words:
        print(f"Unknown words  {score.unknown_accuracy:6.2f}% of {score.unknown_words:,}")
    if score.untagged_words:
        print(f"Words with no tag, which are not counted: {score.untagged_words:,}")


@app.command()
def tag(
    model: _Model,
    file: Annotated[
        str, typer.Argument(metavar="[FILE]", help="What to tag.", show_default="standard input")
    ] = "-",
    form: Annotated[
        Form | None,
        typer.Option(
            "--format",
            help="text has a sentence on each line. So has words, which is cut at spaces alone.",
            show_default="conllu or text, as it looks",
        ),
    ] = None,
) -> None:
    """Tag CoNLL-U or plain text, and print CoNLL-U."""
    from plait.recipes import Tagger
    from plait.recipes.internal import tagging

    stdin = cast(BufferedReader, sys.stdin.buffer)
    with _reporting(), stdin if file == "-" else open(file, "rb") as source:
        for piece in tagging.tag_file(Tagger.load(model), source, form):
            sys.stdout.buffer.write(piece.encode())
            sys.stdout.buffer.flush()


def _check_outputs(out: Path, plot: Path | None, inputs: list[Path | None]) -> None:
    """Fail before training, and not after it, if the results cannot be written."""
    if plot and plot.suffix.lower() not in _PICTURES:
        raise ValueError(f"{plot}: expected a name that ends in one of {', '.join(_PICTURES)}")
    if plot and not importlib.util.find_spec("matplotlib"):
        raise ValueError("--plot needs Matplotlib, which comes with the extra plait[plot]")
    taken = [path.resolve() for path in inputs if path]
    for path in filter(None, [out, plot]):
        if path.resolve() in taken:
            raise ValueError(f"{path}: expected a name of its own, but this run has another use")
        if path.exists() and not path.is_file():
            raise ValueError(f"{path}: expected the name of an ordinary file")
        taken.append(path.resolve())
        try:
            tempfile.TemporaryFile(dir=path.parent).close()
        except OSError as error:
            raise ValueError(f"{path}: cannot write in its folder: {error.strerror}") from None


@contextlib.contextmanager
def _reporting() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise  # The reader has gone, as with `| head`. Typer then exits quietly.
    except (OSError, ValueError, MemoryError, ModuleNotFoundError) as error:
        message = str(error)
        if isinstance(error, OSError) and error.filename:
            message = f"{error.filename}: {error.strerror}"
        typer.echo(message, err=True)
        raise typer.Exit(1) from None
