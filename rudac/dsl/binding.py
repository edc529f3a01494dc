from rudac.dsl.declare.binding import *  # noqa: F403  # TEMPORARY
