"""Any torch dataset as a source: splitting it by tracing, or storing its `@cached` methods."""
