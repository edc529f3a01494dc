"""The description that an artifact carries as JSON: its signature, its targets, and a checksum of the whole file."""

import hashlib
import json
from dataclasses import dataclass
from typing import Any, Self

from rudac.errors import ArtifactError
from rudac.ir.faults import Site
from rudac.ir.signature import Signature
from rudac.runtime import process
from rudac.targets.machine import Demands, Machine

FORMAT = 1
_OPENING = b'{"rudac_format": '
#: What stands in the checksum's place while it is computed.
_BLANK = "0" * 64


def iree_version() -> str:
    """The minor version, within which IREE's compiler and runtime agree on the bytecode."""
    major, minor, *_ = process.iree_release().split(".")
    return f"{major}.{minor}"


@dataclass(frozen=True)
class Target:
    """An artifact's code for one machine."""

    machine: Machine
    #: What a CPU must have, by NumPy's names.
    cpu_features: tuple[str, ...]
    demands: Demands
    #: The units in each cube of a unit kernel.
    units: int | None
    #: The program as it was traced, in the IR's text form.
    ir: str
    sites: list[Site]
    #: The names of its kernels, by number.
    kernels: list[str]

    def to_json(self) -> dict[str, object]:
        return {
            "target": str(self.machine),
            "cpu_features": self.cpu_features,
            "demands": self.demands._asdict(),
            "units": self.units,
            "machine": self.machine.to_json(),
            "ir": self.ir,
            "faults": [site.to_json() for site in self.sites],
            "kernels": self.kernels,
        }

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        return cls(
            Machine.from_json(saved["machine"]),
            tuple(saved["cpu_features"]),
            Demands(**saved["demands"]),
            saved["units"],
            saved["ir"],
            [Site.from_json(site) for site in saved.get("faults", ())],
            saved.get("kernels", []),
        )


@dataclass(frozen=True)
class Description:
    iree_version: str
    targets: list[Target]
    signature: Signature
    #: The messages of the program's checks.
    refusals: list[str]
    format: int = FORMAT

    @property
    def ir(self) -> str:
        return "\n".join(target.ir for target in self.targets)

    def to_text(self) -> str:
        """The text that the compiler embeds. `seal` fills in its checksum."""
        return json.dumps(
            {
                "rudac_format": self.format,
                "sha256": _BLANK,
                "iree": self.iree_version,
                "targets": [target.to_json() for target in self.targets],
                "signature": self.signature.to_json(),
                "refusals": self.refusals,
            }
        )


def _with_checksum(data: bytes, old: str, new: str) -> bytes:
    return data.replace(f'"sha256": "{old}"'.encode(), f'"sha256": "{new}"'.encode())


def seal(data: bytes) -> bytes:
    return _with_checksum(data, _BLANK, hashlib.sha256(data).hexdigest())


def read(data: bytes, origin: str) -> Description:
    """The description of an intact file. IREE does not survive damaged machine code, so it must not see any.

    `origin` names the file in errors.
    """
    compile_again = "compile it again with rd.compile(...).save(path)"
    start = data.find(_OPENING)
    if start < 0:
        raise ArtifactError(f"{origin} was not made by rudac, or is cut short", compile_again)
    try:
        saved = json.loads(data[start : data.index(b"\0", start)])
        if saved["rudac_format"] > FORMAT:
            raise ArtifactError(f"{origin} has format version {saved['rudac_format']}", "upgrade rudac to load it")
        is_intact = hashlib.sha256(_with_checksum(data, saved["sha256"], _BLANK)).hexdigest() == saved["sha256"]
    except (ValueError, KeyError, TypeError):
        is_intact = False
    if not is_intact:
        raise ArtifactError(f"{origin} is damaged: its checksum does not match", f"copy it again, or {compile_again}")
    return Description(
        saved["iree"],
        [Target.from_json(target) for target in saved["targets"]],
        Signature.from_json(saved["signature"]),
        saved["refusals"],
        saved["rudac_format"],
    )
