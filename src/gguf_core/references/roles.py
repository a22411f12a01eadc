"""What a GGUF file is for, by its header. Names mislead: `m-IQ3_S-mtp.gguf` is a whole model."""

from enum import Enum

from gguf_core.errors import refusal
from gguf_core.header import Header

DRAFTER_ARCHITECTURES = ("dflash", "eagle3")
ASSISTANT_SUFFIX = "-assistant"  # after the architecture of the model that it drafts for


class Role(Enum):
    MODEL = "a model"
    PROJECTOR = "a multimodal projector (mmproj)"
    SIDECAR = "an MTP sidecar"
    DRAFTER = "a drafter for another model"
    ADAPTER = "a LoRA adapter"
    IMPORTANCE = "an importance matrix (imatrix)"
    VOCABULARY = "a file without tensors"


_REMEDIES = {
    Role.ADAPTER: "Serve its base model, with --enable-lora --lora-modules NAME=FILE",
    Role.IMPORTANCE: "Serve a file that was quantized with it",
    Role.MODEL: "Name the right file",
}


def role_of(header: Header) -> Role:
    kind, architecture = header.metadata.get("general.type"), header.architecture
    if kind == "mmproj" or architecture == "clip":
        return Role.PROJECTOR
    if kind == "adapter":
        return Role.ADAPTER
    if kind == "imatrix":
        return Role.IMPORTANCE
    if architecture in DRAFTER_ARCHITECTURES:
        return Role.DRAFTER
    if not header.tensors:
        return Role.VOCABULARY
    has_trunk = any(name.startswith("blk.0.") for name in header.tensors)
    if architecture.endswith(ASSISTANT_SUFFIX) or (mtp_file(header) and not has_trunk):
        return Role.SIDECAR
    return Role.MODEL


def require_role(header: Header, wanted: Role) -> None:
    if (role := role_of(header)) != wanted:
        remedy = _REMEDIES.get(role, "Name the model that it belongs to")
        raise refusal(header.path, f"this is {role.value}, not {wanted.value}", remedy)


def mtp_file(header: Header) -> str | None:
    """The part that holds an MTP layer. Tensors decide, since a file may declare a layer that it lacks."""
    return next((str(tensor.path) for name, tensor in header.tensors.items() if ".nextn." in name), None)


def projector_type(header: Header) -> str:
    """The family of an mmproj's vision tower. A file that also holds an audio tower has a key for each."""
    return str(header.metadata.get("clip.vision.projector_type") or header.metadata.get("clip.projector_type"))
