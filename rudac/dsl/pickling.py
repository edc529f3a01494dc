from rudac.dsl.declare.pickling import *  # noqa: F403  # TEMPORARY
