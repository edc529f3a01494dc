from rudac.dsl.declare.definitions import *  # noqa: F403  # TEMPORARY
