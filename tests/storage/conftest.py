from tests.storage.backends import holding, store  # noqa: F401
