"""report.html: one file that needs no network."""

from zenith.runs.folder import RunFolder


def refresh_report(run: RunFolder) -> None:
    from zenith.runs.report.page import (
        write_report,  # it loads NumPy and Arrow, which `status` can do without
    )

    write_report([run], run.report)
