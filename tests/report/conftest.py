from tests.hub import hub  # noqa: F401
