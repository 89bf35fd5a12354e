from tests.support.hub import dead_host, hub, serve  # noqa: F401
from tests.support.project import project  # noqa: F401
from tests.support.registry import registry  # noqa: F401
