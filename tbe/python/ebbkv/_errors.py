"""An exception for each status of the C library."""


class Error(Exception):
    """The base of every error that ebbkv raises."""


class InvalidArgumentError(Error, ValueError):
    """An argument was refused, on this rank or another. Nothing changed."""


class ConfigError(Error, ValueError):
    """A setting was refused."""


class NotFiniteError(Error, ArithmeticError):
    """A gradient holds NaN or infinity, on this rank or another. No row changed."""


class NoMemoryError(Error, MemoryError):
    """An allocation failed, or no room could be made."""


class DiskError(Error, OSError):
    """A read or write failed. The call can be repeated once the cause is gone."""


class CorruptError(Error):
    """A checkpoint's file is damaged or missing."""


class IncompatibleError(Error):
    """A checkpoint does not fit this config, this release or this model's state."""


class NotFoundError(Error):
    """There is no such checkpoint."""


class LockedError(Error):
    """Another writer has the path."""


class StateError(Error, RuntimeError):
    """The call is not possible now: the store is closed, readonly or in a forked child."""


class UnsupportedError(Error, TypeError):
    """An idiom cannot work on rows in a store. The message says what to do instead."""


class RankMismatchError(Error):
    """The ranks made different calls, or their configs differ."""


class CommError(Error):
    """The ranks lost each other. Only local calls work from here on."""


class RankTimeoutError(CommError, TimeoutError):
    """Another rank did not answer within the config's `timeout`."""


class DeviceError(Error):
    """The GPU or its driver failed."""


BY_STATUS: dict[int, type[Error]] = {
    1: InvalidArgumentError,
    2: ConfigError,
    3: NotFiniteError,
    4: NoMemoryError,
    5: DiskError,
    6: CorruptError,
    7: IncompatibleError,
    8: NotFoundError,
    9: LockedError,
    10: StateError,
    11: RankMismatchError,
    12: CommError,
    13: RankTimeoutError,
    14: CommError,
    15: DeviceError,
}
