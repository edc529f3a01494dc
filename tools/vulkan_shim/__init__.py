"""Makes lavapipe report another card, to test what rudac does with that card's properties. It is not hardware.

Building it needs a C compiler and Vulkan's headers. `shim.c` has the settings.
"""

import json
import os
import subprocess
from pathlib import Path


def build(folder: Path) -> dict[str, str]:
    """The variables that put the shim in the place of the lavapipe that `VK_ICD_FILENAMES` names."""
    original = Path(os.environ["VK_ICD_FILENAMES"])
    manifest = json.loads(original.read_text())
    # Where the manifest is already a shim's, this one takes its place.
    lavapipe = os.environ.get("SHIM_LAVAPIPE", manifest["ICD"]["library_path"])
    library, source = folder / "shim.so", Path(__file__).with_name("shim.c")
    subprocess.run(["cc", "-Wall", "-Werror", "-shared", "-fPIC", source, "-o", library, "-ldl"], check=True)
    manifest["ICD"]["library_path"] = str(library)
    (folder / "shim.json").write_text(json.dumps(manifest))
    return {
        "VK_ICD_FILENAMES": str(folder / "shim.json"),
        "SHIM_LAVAPIPE": str(original.parent / lavapipe) if "/" in lavapipe else lavapipe,
        "SHIM_LIBRARY": str(library),
    }
