from rudac.dsl.state.guards import *  # noqa: F403  # TEMPORARY
