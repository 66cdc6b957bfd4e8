import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

_SKIPPED_KEY = "memplan/skipped"
_skipped_ids = set()


def pytest_addoption(parser):
    parser.addoption(
        "--previously-skipped",
        action="store_true",
        help="run only the tests and modules that the last run skipped",
    )


def pytest_collection_modifyitems(config, items):
    if config.getoption("--previously-skipped"):
        ids = set(config.cache.get(_SKIPPED_KEY, []))
        items[:] = [item for item in items if {item.nodeid, item.nodeid.partition("::")[0]} & ids]


def pytest_runtest_logreport(report):
    if report.skipped:
        _skipped_ids.add(report.nodeid)


pytest_collectreport = pytest_runtest_logreport


def pytest_sessionfinish(session):
    config = session.config
    if hasattr(config, "cache") and not hasattr(config, "workerinput"):
        config.cache.set(_SKIPPED_KEY, sorted(_skipped_ids))


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MEMPLAN_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield
