"""The steps of a recipe. Making one checks all that can be known before the earlier steps have run."""

from pathlib import Path
from typing import NamedTuple

from tokenmill import api
from tokenmill.building.builder import choose_start, require_outside
from tokenmill.building.identity import identify
from tokenmill.building.merging import require_apart, require_joinable
from tokenmill.building.preparing import prepare
from tokenmill.core.errors import OtherStoreError, TokenmillError, UsageError
from tokenmill.core.settings import Settings
from tokenmill.core.shards import check_side_by_side
from tokenmill.corpora.rules import ReaderRule
from tokenmill.corpora.state import traits_of
from tokenmill.exporting.boundary_tokens import Vocabulary
from tokenmill.exporting.exporter import Exporter, require_outside_stores
from tokenmill.recipe.reading import Keywords
from tokenmill.selecting.request import request_for
from tokenmill.selecting.selector import Selector
from tokenmill.workers.inputs.discovery import find_inputs
from tokenmill.workers.inputs.input_file import Inputs
from tokenmill.workers.inputs.shard_ranges import Division
from tokenmill.workers.tokenizers.tokenizer import Tokenizer
from tokenmill.writers.export.formats import find_format
from tokenmill.writers.export.shards import has_outputs
from tokenmill.writers.plan.receipt import find_receipt, read_receipt, receipt_path
from tokenmill.writers.store.folder import has_manifest, is_flat_store, is_store, require_own
from tokenmill.writers.store.identity import BuildIdentity
from tokenmill.writers.store.manifest import read_manifest
from tokenmill.writers.store.parts import part_path, shard_count
from tokenmill.writers.store.store import open_all


class State(NamedTuple):
    """How far a step is. With `changes`, its output was made of other inputs or settings, and is to be replaced."""

    is_done: bool = False
    is_begun: bool = False
    changes: tuple[str, ...] = ()


class BuildStep:
    """Builds one store. Its source is its name, unless the recipe says otherwise."""

    def __init__(self, name: str, keywords: Keywords, folder: Path) -> None:
        self.output = folder / f"{name}.lazy"
        self._keywords: Keywords = {"inputs": None, **keywords}
        self._keywords["source_name"] = keywords.get("source_name", None if "source_key" in keywords else name) or None
        flags = dict(self._keywords)
        inputs, tokenizer, self._shards = flags.pop("inputs"), flags.pop("tokenizer", None), flags.pop("shards", None)
        check_side_by_side(self._shards)
        require_own(self.output)
        self.settings = Settings(**flags)
        rule, found = prepare(inputs, self.settings.corpus, tokenizer, self.settings, self.output)
        require_outside(found, self.output)
        self.inputs, identity = found, identify(rule, found)
        self.loaded_tokenizer = rule.tokenizer
        self.tokenizer, self.has_masks = identity.tokenizer, traits_of(type(rule.reader)).gives == "masks"
        try:
            self._state = self._compare(rule, found, identity)
        except OtherStoreError as error:
            self._state = State(changes=tuple(error.changes))

    def state(self) -> State:
        return self._state

    def run(self, quiet: bool) -> None:
        api.build(output=self.output, overwrite=bool(self._state.changes), quiet=quiet, **self._keywords)

    def _compare(self, rule: ReaderRule, inputs: Inputs, identity: BuildIdentity) -> State:
        """Ask what the build would do with whatever is at its output."""
        store, count = self.output, self._shards
        if not is_store(store):
            return State()
        if count != (None if is_flat_store(store) else shard_count(store)):
            return State(changes=("it was built in another number of shards",))
        if not count:
            start, _, is_new, _ = choose_start(store, identity, rule, inputs)
            return State(is_done=not start, is_begun=not is_new)
        division, parts = (
            Division(inputs, rule.input_options, count),
            [part_path(store, n, count) for n in range(count)],
        )
        for part, own in zip(parts, map(division.inputs_of, range(count)), strict=True):
            choose_start(part, identify(rule, own), rule, own)
        return State(is_done=all(map(has_manifest, parts)), is_begun=True)


class SelectStep:
    """Selects from all the stores, in the recipe's order."""

    def __init__(self, keywords: Keywords, builds: list[BuildStep], folder: Path) -> None:
        keywords = dict(keywords)
        self.output = Path(keywords.pop("output", folder / "selected.lazy"))
        self._stores, self._request = [build.output for build in builds], request_for(**keywords)
        self._workers = keywords.get("workers")
        _require_one_tokenizer(builds)
        require_own(self.output)
        for build in builds:
            require_apart(self.output, build.output)
            if build.has_masks != builds[0].has_masks:
                raise UsageError(f"Of {builds[0].output} and {build.output}, only one has masks. Use two recipes.")
            if "drop_ids" in keywords and not build.settings.id_key:
                raise UsageError(f"drop_ids needs the ids of {build.output}. Give that store an id_key.")
        if "keep" in keywords and not Path(keywords["keep"]).is_file():
            raise UsageError(f"There is no file {keywords['keep']}.")
        if self._request.drop_overlap:
            find_inputs(keywords["drop_overlap"], self._request.reading)
        if has_manifest(self.output) and not read_manifest(self.output, with_inputs=False).identity.selections:
            raise TokenmillError(f"{self.output} is a store, and no selection. Choose another output.")

    def state(self) -> State:
        if not has_manifest(self.output):
            return State()
        made_from = read_manifest(self.output, with_inputs=False).run.merged_from
        if made_from == self._prepared(quiet=True).signature:
            return State(is_done=True)
        return State(changes=("its stores, settings or lists have changed",))

    def run(self, quiet: bool) -> None:
        self._prepared(quiet).write(self.output, overwrite=has_manifest(self.output))

    def _prepared(self, quiet: bool) -> Selector:
        stores = open_all(self._stores)
        require_joinable(stores, self.output)
        return Selector(stores, self._request, self._workers, quiet)


class ExportStep:
    """Exports the selection or, if there is none, all the stores."""

    def __init__(self, keywords: Keywords, builds: list[BuildStep], stores: list[Path]) -> None:
        self._keywords = {**keywords, "stores": stores, "format": find_format(keywords["format"])}
        exporter = Exporter(**self._keywords)
        self.output = exporter.output
        require_outside_stores(self.output, [*stores, *(build.output for build in builds)])
        _require_one_tokenizer(builds)
        if without := next((build for build in builds if not build.tokenizer), None):
            raise UsageError(
                f"{without.output} would hold text, and an export needs tokens. Take out tokenize = false."
            )
        if builds[0].tokenizer and isinstance(loaded := builds[0].loaded_tokenizer, Tokenizer):
            exporter.request.boundary_tokens(Vocabulary(builds[0].tokenizer, loaded.reference))
        self._require_no_input(builds)
        self.earlier_stores = self._stores_of_phases(Path(keywords["after"])) if "after" in keywords else set()
        sources = [build.settings.source_name for build in builds]
        if all(name and "{" not in name for name in sources) and (
            unknown := keywords.get("source", {}).keys() - sources
        ):
            raise UsageError(f"source names {min(unknown)!r}, and the sources are: {', '.join(map(str, sources))}.")

    def state(self) -> State:
        return State(is_done=has_outputs(self.output, Exporter(**self._keywords).request.signature))

    def run(self, quiet: bool) -> None:
        Exporter(**self._keywords, quiet=quiet).run()

    def dry_run(self) -> None:
        Exporter(**self._keywords).dry_run()

    def _require_no_input(self, builds: list[BuildStep]) -> None:
        """Require that no store reads what this step writes, or has written in an earlier run."""
        receipt = find_receipt(receipt_path(self.output))
        names = {self.output.name, *(receipt.outputs if receipt else ())}
        written = {(self.output.parent / name).resolve() for name in names}
        base_names = {path.name for path in written}  # which spare most inputs the slow `resolve`
        for build in builds:
            for path in (file.path for file in build.inputs.files):
                if path.rpartition("/")[2] in base_names and Path(path).resolve() in written:
                    raise UsageError(
                        f"{path} is both a file of the export and an input of {build.output}. "
                        "Choose another output, or give that store an `exclude`."
                    )

    def _stores_of_phases(self, after: Path) -> set[Path]:
        if after.resolve() == receipt_path(self.output).resolve():
            raise UsageError(f"{after} is this export's own receipt, so each run would be a phase. Rename the output.")
        records = [record for phase in read_receipt(after).phases for record in phase.stores]
        return {(after.parent / (record.relative_path or record.path)).resolve() for record in records}


def _require_one_tokenizer(builds: list[BuildStep]) -> None:
    fingerprints = [build.tokenizer and build.tokenizer.fingerprint for build in builds]
    for build, fingerprint in zip(builds, fingerprints, strict=True):
        if fingerprint != fingerprints[0]:
            raise UsageError(f"{builds[0].output} and {build.output} have different tokenizers. Give them one.")
