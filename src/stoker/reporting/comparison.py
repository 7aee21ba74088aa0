from stoker.reporting.page import settings_table  # noqa: F401
