from rudac.dsl.declare.hints import *  # noqa: F403  # TEMPORARY
