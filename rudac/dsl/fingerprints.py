from rudac.dsl.state.fingerprints import *  # noqa: F403  # TEMPORARY
