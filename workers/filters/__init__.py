"""The filters that work with any corpus. Each has a timing, and gives a reason for what it drops."""

from tokenmill.core.errors import UsageError
from tokenmill.core.options import flag_of
from tokenmill.core.settings import Settings
from tokenmill.workers.filters.filter import Filter
from tokenmill.workers.filters.language import Language, load_language_model
from tokenmill.workers.filters.length import MaxTokens, MinTokens
from tokenmill.workers.filters.sampling import DownSample


def filters_for(settings: Settings, tokenizer: object, with_language: bool) -> list[Filter]:
    """Return the filters that the settings ask for. A corpus that judges the language itself leaves that one out."""
    if (settings.min_tokens or settings.max_tokens) and tokenizer is None:
        raise UsageError("--min-tokens and --max-tokens count tokens, so they cannot go with --no-tokenize.")
    filters: list[Filter] = []
    if settings.sample:
        filters.append(DownSample(settings.sample, settings.seed))
    if settings.max_tokens:
        filters.append(MaxTokens(settings.max_tokens))
    if settings.min_tokens:
        filters.append(MinTokens(settings.min_tokens))
    if with_language and settings.lang:
        model = load_language_model(settings.lang_model) if settings.lang_model else None
        filters.append(Language(model, settings, tokenizer))
    elif with_language and (spare := sorted(settings.given().keys() & {"lang_model", "lang_chars", "lang_min_score"})):
        raise UsageError(f"{flag_of(spare[-1])} needs --lang, the label of the language to keep, such as en.")
    return filters
