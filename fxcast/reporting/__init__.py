"""Records of what the passes did, and how they print."""

from fxcast.reporting.records import GraphRecord, Row
from fxcast.reporting.summary import Report, report

__all__ = ["GraphRecord", "Report", "Row", "report"]
