"""Reads a SentencePiece `.model` file."""

from typing import Any

BPE = 2
NORMAL, USER_DEFINED, UNUSED, BYTE = 1, 4, 5, 6

# For each message of sentencepiece_model.proto, some of its fields: number, type and default.
_MESSAGES: dict[str, dict[str, tuple[int, str, str | None]]] = {
    "Model": {
        "pieces": (1, "Piece", None),
        "trainer_spec": (2, "Trainer", None),
        "normalizer_spec": (3, "Normalizer", None),
    },
    "Piece": {"piece": (1, "string", None), "score": (2, "float", None), "type": (3, "int32", str(NORMAL))},
    "Trainer": {
        "model_type": (3, "int32", "1"),
        "treat_whitespace_as_suffix": (24, "bool", None),
        "byte_fallback": (35, "bool", None),
    },
    "Normalizer": {
        "precompiled_charsmap": (2, "bytes", None),
        "add_dummy_prefix": (3, "bool", "true"),
        "remove_extra_whitespaces": (4, "bool", "true"),
        "escape_whitespaces": (5, "bool", "true"),
    },
}


def parse_model(model: bytes) -> Any:
    """Read the fields that we need. The library's own module demands a newer protobuf than trainers have."""
    from google.protobuf import descriptor_pb2, message_factory

    schema = descriptor_pb2.FileDescriptorProto(name="model.proto")
    for message, fields in _MESSAGES.items():
        declared = schema.message_type.add(name=message).field
        for name, (number, kind, default) in fields.items():
            typed = {"type_name": kind} if kind in _MESSAGES else {"type": f"TYPE_{kind.upper()}"}
            label = "LABEL_REPEATED" if name == "pieces" else "LABEL_OPTIONAL"
            declared.add(name=name, number=number, label=label, default_value=default, **typed)
    return message_factory.GetMessages([schema])["Model"].FromString(model)
