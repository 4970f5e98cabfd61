"""The command line. Each command imports what it needs when it runs, so that `--help` is instant."""

import atexit
import gc
import logging
import os
import signal

import click

import tokenmill
from tokenmill.cli.inspect import corpora, report, search, show, stats, verify
from tokenmill.cli.jobs import clean_chat, merge_p3, text_to_mindrecord, train_tokenizer, wiki_to_pickle
from tokenmill.cli.steps import build, export, merge, require_flags_once, run, select, status, submit
from tokenmill.core.console import Stderr, logger, reporting
from tokenmill.core.resources import keep_freed_memory

_MAIN = [build, select, export, run, show, search, stats, report, verify, submit, status, merge, corpora]
_JOBS = [train_tokenizer, clean_chat, merge_p3, text_to_mindrecord, wiki_to_pickle]
_AFTER_INTERRUPTION = {
    "build": " A build resumes when it is run again.",
    "merge": " A merge resumes when it is run again.",
    "select": " A selection resumes when it is run again.",
    "run": " A recipe resumes when it is run again.",
    "submit": " Tasks that were submitted go on.",
}


class _Group(click.Group):
    """Turns failures into a message and an exit status: 1 for a failed run, 2 for wrong usage."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)  # in the order of use, and not of the alphabet

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, arguments = super().resolve_command(ctx, args)
        if command and not ctx.resilient_parsing:
            require_flags_once(command, arguments)
        return name, command, arguments

    def invoke(self, ctx: click.Context) -> object:
        try:
            with reporting(quiet=False):
                return super().invoke(ctx)
        except KeyboardInterrupt:
            hint = _AFTER_INTERRUPTION.get(str(ctx.invoked_subcommand), "")
            raise click.ClickException(f"Interrupted.{hint}") from None
        except BrokenPipeError:  # which click answers itself
            raise
        except OSError as error:
            message = f"{error.filename}: {error.strerror}." if error.filename else str(error)
            raise click.ClickException(message) from None
        except tokenmill.TokenmillError as error:
            raise (click.UsageError if isinstance(error, ValueError) else click.ClickException)(str(error)) from None


@click.group(cls=_Group, commands=[*_MAIN, *_JOBS], context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(tokenmill.__version__, prog_name="tokenmill")
def cli() -> None:
    """Turn raw corpora into token files for training language models.

    \b
    Example:
      tokenmill build data/ -o data.lazy -t gpt2
    """


def main() -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # or importing NumPy starts a thread on every core
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Collections during the imports and at exit take 0.1 s together, and find next to nothing.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    keep_freed_memory()
    logger.addHandler(Stderr())
    logger.setLevel(logging.INFO)
    logger.propagate = False  # a reader may set up logging of its own
    cli(prog_name="tokenmill")
