"""`tokenmill run`: the keywords of `build`, `select` and `export` in a TOML file, all checked before any step runs."""

import datetime
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import tomli
from msgspec import ValidationError, convert

from tokenmill.building.builder import FolderBuild
from tokenmill.building.identifying import identify
from tokenmill.building.merging import require_apart
from tokenmill.building.preparing import prepare
from tokenmill.building.sharding import ShardedBuild, build_step
from tokenmill.core.console import reporting, say
from tokenmill.core.errors import TokenmillError, UsageError
from tokenmill.core.export_settings import ExportOptions
from tokenmill.core.options import Option, as_tuple, declared
from tokenmill.core.phrases import bulleted, printable
from tokenmill.core.settings import BuildOptions, SelectOptions, Settings, output_of
from tokenmill.core.urls import is_url
from tokenmill.corpora.state import traits_of
from tokenmill.curation.selector import Selection
from tokenmill.step import State, Status, damage_of_store
from tokenmill.training.exporter import Export, earlier_export, require_outside_stores
from tokenmill.training.plan.usage import Replay
from tokenmill.training.request import Vocabulary
from tokenmill.workers.inputs.discovery import find_inputs
from tokenmill.workers.inputs.formats.stored_rows import STORE_CORPUS
from tokenmill.workers.inputs.input_file import Inputs
from tokenmill.workers.tokenizers.enlarging import with_added_tokens
from tokenmill.workers.tokenizers.loading import load_tokenizer
from tokenmill.workers.tokenizers.tokenizer import Tokenizer
from tokenmill.writers.formats import find_format
from tokenmill.writers.store.copying import CopyCheckpoint
from tokenmill.writers.store.folder import has_manifest, is_glm_store, is_store, require_own
from tokenmill.writers.store.identity import Aspect, InputRecord, TokenizerRecord, differences, name_inputs
from tokenmill.writers.store.manifest import Manifest, read_manifest
from tokenmill.writers.store.parts import finished_folders, recorded_manifest
from tokenmill.writers.store.successor import tidy

Keywords = dict[str, Any]

_OPTIONS = {"build": BuildOptions, "select": SelectOptions, "export": ExportOptions}
_KEYS = {step: {each.name: each for each in declared(kind) if each.is_in_recipe} for step, kind in _OPTIONS.items()}
del _KEYS["build"]["output"]  # which is the table's name
_FOLDER = Option(kind=str, is_path=True)
_TABLES = ("stores", "select", "export")

_SAID = {Status.MISSING: "is to be made.", Status.BEGUN: "is to be resumed.", Status.CURRENT: "is up to date."}


class Recipe(NamedTuple):
    """The keywords of each step. `folder` is where the stores go."""

    folder: Path
    stores: dict[str, Keywords]
    select: Keywords | None
    export: Keywords | None


def read_recipe(path: Path) -> Recipe:
    """Read a recipe, or raise an error that lists all its wrong keys."""
    try:
        top = tomli.loads(path.read_text("utf-8-sig"))
    except ValueError as error:
        raise UsageError(f"{path} is not TOML: {error}.") from None
    problems: list[str] = []
    stores, select, export = (top.pop(name, None) for name in _TABLES)
    defaults = _checked(top, _KEYS["build"] | {"folder": _FOLDER}, "the top of the recipe", problems, _TABLES)
    folder, builds = Path(defaults.pop("folder", ".")), {}
    for name, table in stores.items() if isinstance(stores, dict) else ():
        if not re.fullmatch(r"\w[\w.-]*", name):
            problems.append(f"[stores.{name}] names a folder, so it may have only letters, digits, and _ - .")
        builds[name] = defaults | _checked(table, _KEYS["build"], f"[stores.{name}]", problems)
    if not builds:
        problems.append("it has no store. Add a table such as [stores.web], with its `inputs`.")
    if select is not None:
        select = _checked(select, _KEYS["select"], "[select]", problems)
    if export is not None:
        missing = [key for key in ("output", "format") if isinstance(export, dict) and key not in export]
        seed = {"seed": defaults["seed"]} if "seed" in defaults else {}
        export = seed | _checked(export, _KEYS["export"], "[export]", problems)
        problems += [f"[export] needs the key `{key}`." for key in missing]
    if problems:
        raise UsageError(f"{path} cannot run:{bulleted(map(printable, problems))}")
    return Recipe(folder, builds, select, export)


def _checked(
    table: object, options: Mapping[str, Option], where: str, problems: list[str], tables: Sequence[str] = ()
) -> Keywords:
    """Return a table's good keywords, and add a line to `problems` for each other."""
    if not isinstance(table, dict):
        problems.append(f"{where} should be a table of keys.")
        return {}
    keywords = {}
    for key, value in table.items():
        if key not in options:
            problems.append(f"{where} has the unknown key `{key}`. {_advice(key, [*sorted(options), *tables])}")
            continue
        try:
            option, value = options[key], _spelled_out(options[key], value)
            is_as_flags = isinstance(value, list) and option.is_repeatable and not option.parse  # such as NAME=KEY
            keywords[key] = convert(value, Sequence[str] if is_as_flags else option.kind)
        except ValidationError as error:
            problems.append(f"`{key}` in {where} cannot be {value!r}. {error}.")
    return keywords


def _spelled_out(option: Option, value: Any) -> object:
    """Return a value as the keyword takes it, where TOML or a shell would have read it in another way."""
    if isinstance(value, datetime.date):
        return value.isoformat()
    if isinstance(value, float) and value.is_integer():  # such as 1e9
        return int(value)
    if isinstance(value, str) and option.kind == Sequence[str]:
        value = [value]
    if isinstance(value, list):
        return [_spelled_out(option._replace(kind=str), each) for each in value]
    return os.path.expanduser(value) if option.is_path and isinstance(value, str) else value


def _advice(key: str, known: Sequence[str]) -> str:
    if any(each.name == key and not each.is_in_recipe for kind in _OPTIONS.values() for each in declared(kind)):
        return "`tokenmill run` sees to that itself."
    if step := next((step for step in _KEYS if key in _KEYS[step]), None):
        return "It belongs in a store's table." if step == "build" else f"It belongs in [{step}]."
    return f"The nearest is `{get_close_matches(key.replace('-', '_'), known, n=1, cutoff=0)[0]}`."


class _Build(NamedTuple):
    """A store of a recipe, with what the checks of the later steps need. Its reader is made anew to run it."""

    options: BuildOptions
    output: Path
    state: State
    paths: list[str]
    tokenizer: TokenizerRecord | None
    has_masks: bool


def run_recipe(path: Path, dry_run: bool, quiet: bool, overwrite: bool = False) -> None:
    """Run a recipe. This process moves to the recipe's folder, so that every kind of path starts there."""
    with reporting(quiet):
        recipe = read_recipe(path)
        os.chdir(path.absolute().parent)
        builds, select, export = _steps_of(recipe, overwrite)
        for table, build in builds.items():
            with _about(table):
                if _announce(table, build.output, build.state) and not dry_run:
                    build_step(replace(build.options, overwrite=build.state.status is Status.STALE)).report()
                elif not dry_run:
                    tidy(build.output)
        is_waiting = dry_run and any(build.state.status is not Status.CURRENT for build in builds.values())
        for table, options in {"[select]": select, "[export]": export}.items():
            if options and is_waiting:
                say(f"{table} {options.output} would follow, unless its stores come out as they are.")
            elif options:
                with _about(table):
                    is_waiting = _follow(table, options, dry_run)


def _follow(table: str, options: SelectOptions | ExportOptions, dry_run: bool) -> bool:
    """Run a step that reads the stores. In a dry run, tell whether any later one would have to wait for it."""
    step = Selection(options) if isinstance(options, SelectOptions) else Export(replace(options, dry_run=dry_run))
    has_work = _announce(table, step.output, state := step.state())
    if isinstance(step, Selection):
        step.overwrite = state.status is Status.STALE
    if isinstance(step, Export) if dry_run else has_work:
        step.report()
    elif not dry_run:
        step.tidy()
    return dry_run and has_work


def _announce(table: str, output: Path, state: State) -> bool:
    """Say how far a step is, and tell whether it has work to do."""
    verdict = f"is to be made again:{bulleted(state.reasons)}" if state.reasons else _SAID[state.status]
    say(f"{table} {output} {verdict}")
    return state.status is not Status.CURRENT


def _steps_of(recipe: Recipe, overwrite: bool) -> tuple[dict[str, _Build], SelectOptions | None, ExportOptions | None]:
    """Check all that can be known before any step has run."""
    builds, select, export, load = {}, None, None, cache(load_tokenizer)
    for name, keywords in recipe.stores.items():
        with _about(table := f"[stores.{name}]"):
            builds[table] = _checked_build(name, keywords, recipe.folder, load, overwrite)
    stores = [build.output for build in builds.values()]
    if recipe.select is not None:
        with _about("[select]"):
            select = SelectOptions(stores, **{"output": recipe.folder / "selected.lazy", **recipe.select})
            _check_select(select, list(builds.values()), overwrite)
    if recipe.export is not None:
        with _about("[export]"):
            export = ExportOptions([output_of(select)] if select else stores, overwrite=overwrite, **recipe.export)
            _check_export(export, list(builds.values()))
        _require_kept(export, builds, select)
    return builds, select, export


def _checked_build(name: str, keywords: Keywords, folder: Path, load: Callable[..., object], overwrite: bool) -> _Build:
    """A store's source is its name, unless the recipe says otherwise. All stores share each loaded tokenizer."""
    source = keywords.get("source_name", None if "source_key" in keywords else name) or None
    options = BuildOptions(**{"inputs": None, **keywords, "source_name": source}, output=folder / f"{name}.lazy")
    options = replace(options, tokenizer=options.tokenizer and load(options.tokenizer, engine=options.engine))
    output, stored = output_of(options), None
    require_own(output)
    with suppress(TokenmillError):
        stored = recorded_manifest(output)
    try:
        step = build_step(options)
    except TokenmillError as error:
        if not stored or any(map(_is_still_there, stored.identity.inputs)):
            raise
        return _without_inputs(options, stored, error)
    try:
        state = step.state()
    except TokenmillError as error:  # its record cannot be read
        if not overwrite:
            raise TokenmillError(f"{error} To replace it, add --overwrite.") from None
        state = State(Status.STALE, [str(error)])
    if state.status is Status.STALE and not overwrite:
        _require_remakeable(step, stored, state)
    has_masks = traits_of(type(step.rule.reader)).gives == "masks"
    return _Build(options, output, state, [file.path for file in step.inputs.files], step.identity.tokenizer, has_masks)


def _without_inputs(options: BuildOptions, stored: Manifest, error: TokenmillError) -> _Build:
    """Take a store whose raw files are all gone as it is, if it is sound and has the recipe's settings."""
    if any(record.store for record in stored.identity.inputs):  # which gave it its corpus, and more columns
        corpus, columns = (
            STORE_CORPUS if options.corpus == "text" else options.corpus,
            stored.identity.settings.store_column,
        )
        options = replace(options, corpus=corpus, store_column=[*options.store_column, *columns])
    output, settings = output_of(options), Settings.of(options)
    rule, _ = prepare(Inputs(), options.corpus, options.tokenizer, settings, output)
    reasons = differences(stored.identity, identify(rule), Aspect.ALL & ~Aspect.INPUTS & ~Aspect.SHARD_RANGE)
    reasons += damage_of_store(output, finished_folders(output))
    if reasons:
        raise TokenmillError(f"{error}\nSo {output} cannot be made again, although:{bulleted(reasons)}")
    return _Build(options, output, State(Status.CURRENT), [], stored.identity.tokenizer, "mask" in stored.layout.fields)


def _require_remakeable(step: FolderBuild | ShardedBuild, stored: Manifest | None, state: State) -> None:
    """Require that a stale store is the recipe's own, and that it holds no rows which are nowhere else."""
    is_selection = stored and stored.identity.selections
    reasons = state.reasons if is_selection or is_glm_store(step.output) else []
    if stored:
        named = {(file.size, file.hash_of_ends()) for file in step.inputs.files}
        others = [each for each in stored.identity.inputs if each.hash is None or (each.size, each.hash) not in named]
        problem = "is not the recipe's, and another command made the store"
        if stored.run.command[1:2] == ["run"] and not is_selection:
            others, problem = [each for each in others if not _is_still_there(each)], "is gone"
        reasons = list(name_inputs({each.place for each in others}, problem)) or reasons
    if reasons:
        raise TokenmillError(
            f"{step.output} would lose rows:{bulleted(reasons)}\nTo replace it all the same, add --overwrite."
        )


def _is_still_there(record: InputRecord) -> bool:
    return is_url(record.place) or os.path.exists(record.place)


def _check_select(options: SelectOptions, builds: list[_Build], overwrite: bool) -> None:
    output = output_of(options)
    _require_one_tokenizer(builds)
    require_own(output)
    for build in builds:
        require_apart(output, build.output)
        if build.has_masks != builds[0].has_masks:
            raise UsageError(f"Of {builds[0].output} and {build.output}, only one has masks. Use two recipes.")
        if options.drop_ids and not build.options.id_key:
            raise UsageError(f"drop_ids needs the ids of {build.output}. Give that store an id_key.")
    if options.keep and not Path(str(options.keep)).is_file():
        raise UsageError(f"There is no file {options.keep}.")
    if options.drop_overlap:
        find_inputs(as_tuple(options.drop_overlap), Settings.of(options))
    is_selection = has_manifest(output) and read_manifest(output, with_inputs=False).identity.selections
    if is_store(output) and not (overwrite or is_selection or CopyCheckpoint.read(output)):
        raise TokenmillError(f"{output} is a store, and no selection. Choose another output, or add --overwrite.")


def _check_export(options: ExportOptions, builds: list[_Build]) -> None:
    step, first = Export(options), builds[0]
    require_outside_stores(step.output, [*options.stores, *(build.output for build in builds)])
    _require_one_tokenizer(builds)
    if not first.tokenizer:
        raise UsageError(f"{first.output} would hold text, and an export needs tokens. Take out tokenize = false.")
    if isinstance(tokenizer := first.options.tokenizer, Tokenizer):
        tokenizer = with_added_tokens(tokenizer, first.options.add_token) if first.options.add_token else tokenizer
        has_documents = not all(build.has_masks for build in builds)
        step.request.boundary_tokens(Vocabulary(first.tokenizer, tokenizer.reference), has_documents)
    if any(build.has_masks for build in builds) and not options.source:
        find_format(options.format).check_masks(options.ignore_masks)
    sources = [build.options.source_name for build in builds]
    are_known = not options.source_key and all(name and "{" not in name for name in sources)
    if are_known and (unknown := options.source.keys() - sources):
        raise UsageError(f"source names {min(unknown)!r}, and the sources are: {', '.join(map(str, sources))}.")
    # No store may read what this step writes, or has written in an earlier run.
    earlier = earlier_export(step.output)
    names = [step.output.name, *(earlier.outputs if earlier else ())]
    written = {(step.output.parent / name).resolve() for name in names}
    base_names = {path.name for path in written}  # which spare most inputs the slow `resolve`
    for build in builds:
        for path in build.paths:
            if path.rpartition("/")[2] in base_names and Path(path).resolve() in written:
                raise UsageError(
                    f"{path} is both a file of the export and an input of {build.output}. "
                    "Choose another output, or give that store an `exclude`."
                )


def _require_kept(export: ExportOptions, builds: dict[str, _Build], select: SelectOptions | None) -> None:
    """Require that no step replaces a store that `after` needs, as a receipt without a usage file does."""
    if not (export.after and (replay := Replay(Path(export.after))).needs_stores):
        return
    needed = {Path(record.path) for phase in replay.phases for record in phase.stores}
    replaced = {table: build.output for table, build in builds.items() if build.state.status is Status.STALE}
    if select and (output := output_of(select)).resolve() in needed and output.exists():
        are_built = all(build.state.status is Status.CURRENT for build in builds.values())
        replaced |= {} if are_built and Selection(select).state().status is Status.CURRENT else {"[select]": output}
    for table, output in replaced.items():
        if output.resolve() in needed:
            raise UsageError(
                f"{table} would replace {output}, which `after` needs as it is. Give the new one another name."
            )


def _require_one_tokenizer(builds: list[_Build]) -> None:
    fingerprints = [build.tokenizer and build.tokenizer.fingerprint for build in builds]
    for build, fingerprint in zip(builds, fingerprints, strict=True):
        if fingerprint != fingerprints[0]:
            raise UsageError(f"{builds[0].output} and {build.output} have different tokenizers. Give them one.")


@contextmanager
def _about(table: str) -> Iterator[None]:
    """Say in an error which table it is about."""
    try:
        yield
    except TokenmillError as error:
        raise (UsageError if isinstance(error, UsageError) else TokenmillError)(f"{table} {error}") from None
