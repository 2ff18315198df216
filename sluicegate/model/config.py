"""The contents of sluicegate.toml."""

import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PrivateAttr,
    StrictInt,
    ValidationError,
    model_validator,
)

from sluicegate.model.errors import ConfigError, describe_invalid, unknown_name
from sluicegate.model.limits import Budgets, Concurrency, OverBudget, Rate, RequestRate
from sluicegate.model.periods import Timezone
from sluicegate.model.records import Name
from sluicegate.model.units import Duration

DEFAULT_FILE = Path("sluicegate.toml")
DEFAULT_STORAGE = Path(".sluicegate/files")
PRACTICE_PORT = 8250
_LONGEST_PERIOD = 32 * 86400
"""The journal must reach back through the period of any budget."""

EventType = Literal["task.ended", "attention"]
Variable = Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")]
Count = Annotated[StrictInt, Field(ge=0)]
Weight = Annotated[float, Field(ge=0.001, le=1_000_000)]


def _public_url(text: str) -> str:
    if not re.fullmatch(
        r"https?://([\w.-]+|\[[0-9a-fA-F:]+\])(:\d{1,5})?(/[\w.~%/-]*)?", text, re.A
    ):
        raise ValueError(
            'must be an address such as "https://gate.example" or "https://app.example/gate", '
            "with no password, query or fragment"
        )
    return text.rstrip("/")


def _storage(given: object) -> Path | str:
    if isinstance(given, Path) or (isinstance(given, str) and given and "://" not in given):
        return Path(given)
    if not (isinstance(given, str) and re.fullmatch(r"s3://[\w.-]+(/[\w.=-]+)*/?", given, re.A)):
        raise ValueError('must be a folder, or an address such as "s3://bucket/sluicegate"')
    return given.rstrip("/")


class Table(BaseModel):
    """A table of the file. Unknown keys are errors, so that a typo never lifts a limit."""

    # A command builds only the tables that it reads.
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


class AccountConfig(Table):
    concurrency: Concurrency | None = None
    api_key_env: str | None = None
    rate: Rate | None = None
    budget: Budgets | None = None


class ProviderConfig(Table):
    rate: Rate | None = None
    """Unset, the default rates of the provider's handlers apply. `[]` means no limit."""
    concurrency: Concurrency | None = None
    budget: Budgets = ()
    timezone: Timezone | None = None
    pool: Annotated[list[Name], Field(max_length=100)] = []
    """The accounts that a task may get without naming one. Others' keys may be customers'."""
    poll_rate: RequestRate = ()
    rate_margin: Duration = 0.05
    unknown_hold: Duration | None = None
    max_waiting: Count | None = None
    require_account: bool = False
    accounts: dict[Name, AccountConfig] = {}

    @model_validator(mode="after")
    def _pool_has_accounts(self) -> Self:
        for name in self.pool:
            if name == "*" or not self.accounts.keys() & {name, "*"}:
                raise ValueError(
                    f"pool: {unknown_name('account', name, self.accounts.keys() - {'*'})}"
                )
        return self


class TenantLimits(Table):
    """What both the file and a plan may set for a tenant."""

    quota: Count | None = None
    weight: Weight | None = None
    budget: Budgets | None = None
    over_budget: OverBudget | None = None
    timezone: Timezone | None = None


class TenantConfig(TenantLimits):
    max_waiting: Count | None = None


class WebhookConfig(Table):
    url: str | None = None
    url_env: Variable | None = None
    secret_env: Variable | None = None
    events: Annotated[list[EventType], Field(min_length=1)] = ["task.ended"]

    @model_validator(mode="after")
    def _one_address(self) -> Self:
        if bool(self.url) == bool(self.url_env):
            raise ValueError("give either url or url_env")
        return self


class Config(Table):
    imports: list[str] = []
    task_queue: Annotated[str, Field(pattern=r"^[\w.-]{1,40}$")] = "sluicegate"
    public_url: Annotated[str, AfterValidator(_public_url)] | None = None
    require_tenant: bool = False
    on_final: str | None = None
    policy: str | None = None
    encryption_keys_env: Variable | None = None
    data_converter: Annotated[str, Field(min_length=1)] | None = None
    allow_private_urls: bool = False
    restored: bool = False
    """Temporal's database has gone back in time, so a waiting task may have been sent already."""
    files: Path | None = None
    """The folder of tasks' local files. In a file, it starts at that file's own folder."""
    storage: Annotated[Path | str, BeforeValidator(_storage)] = DEFAULT_STORAGE
    """Where results' files, uploads and vendors' batches are kept: an address in S3, or a folder.
    That starts where `files` does, but if unset, at the working directory."""
    timezone: Timezone | None = None
    usage_retention: Annotated[Duration, Field(ge=_LONGEST_PERIOD)] = 400 * 86400.0
    temporal_ui_url: Annotated[str, Field(pattern=r"^https?://[^\s?#]+$")] | None = None
    providers: dict[Name, ProviderConfig] = {}
    tenants: dict[Name, TenantConfig] = {}
    webhooks: dict[Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{1,40}$")], WebhookConfig] = {}
    handlers: dict[Name, dict[str, Any]] = {}
    """Checked when the handlers are built, since their keys depend on the kind of handler."""

    _path: Path | None = PrivateAttr(default=None)

    @model_validator(mode="after")
    def _one_converter(self) -> Self:
        if self.encryption_keys_env and self.data_converter:
            raise ValueError("set either encryption_keys_env or data_converter, not both")
        return self

    @property
    def path(self) -> Path | None:
        """The file that this came from, if any."""
        return self._path

    @classmethod
    def parse(cls, source: str | Mapping[str, Any]) -> Self:
        """Build a configuration from TOML text, or from the same tables as dictionaries."""
        try:
            return cls.model_validate(tomllib.loads(source) if isinstance(source, str) else source)
        except tomllib.TOMLDecodeError as error:
            raise ConfigError(f"not valid TOML: {error}") from None
        except RecursionError:
            raise ConfigError("its values are nested too deeply") from None
        except ValidationError as error:
            raise ConfigError(describe_invalid(error)) from None

    @classmethod
    def load(cls, path: str | Path | None = None) -> Self:
        """Read `path`, $SLUICEGATE_CONFIG or ./sluicegate.toml. Only the last may be absent."""
        named = path or os.environ.get("SLUICEGATE_CONFIG")
        if not named and not DEFAULT_FILE.exists():
            return cls()
        file = Path(named or DEFAULT_FILE)
        try:
            config = cls.parse(file.read_text(encoding="utf-8-sig"))
        except OSError as error:
            raise ConfigError(f"cannot read {file}: {error.strerror}") from None
        except UnicodeDecodeError:
            raise ConfigError(f"{file} is not UTF-8; save it as UTF-8") from None
        except ConfigError as error:
            raise ConfigError(f"{file}: {error}") from None
        config._path = file.resolve()
        given = {
            name: getattr(config, name) for name in {"files", "storage"} & config.model_fields_set
        }
        folders = {n: file.absolute().parent / p for n, p in given.items() if isinstance(p, Path)}
        return config.model_copy(update=folders)

    def with_files(self, folder: Path) -> Self:
        """For a command that is its own worker, `folder` serves where no `files` is set."""
        return self if self.files else self.model_copy(update={"files": folder.absolute()})
