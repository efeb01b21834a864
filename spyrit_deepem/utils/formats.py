"""Version numbers of the stored formats."""

#: The version that this release writes, for each format.
FORMAT_VERSIONS = {
    "checkpoint": 7,
    "prior": 1,
    "scan": 3,
    "calibration": 1,
    "result": 1,
    "DeepEMNet state": 2,
}
#: The first released version, where it is not 1.
_FIRST_RELEASED_VERSIONS = {"checkpoint": 5}


def check_format_version(format_name: str, version: object) -> None:
    """Check that this release reads ``version`` of a format in :data:`FORMAT_VERSIONS`.

    Raises:
        ValueError: If the version is newer than this release, or was never released.
    """
    oldest_version = _FIRST_RELEASED_VERSIONS.get(format_name, 1)
    newest_version = FORMAT_VERSIONS[format_name]
    if version in range(oldest_version, newest_version + 1):
        return
    is_newer = isinstance(version, int) and version > newest_version
    advice = ". Upgrade spyrit_deepem" if is_newer else ""
    raise ValueError(
        f"unsupported {format_name} format version {version!r}; this release reads versions "
        f"{oldest_version} to {newest_version}{advice}"
    )
