"""The ways to lay out rows, for the property tests of export and mix."""

from hypothesis import strategies as st

LAYOUTS = {
    "bos": st.booleans(),
    "eos": st.booleans(),
    "seq_len": st.none() | st.integers(3, 45),
    "pack": st.sampled_from([None, "concat", "best-fit"]),
    "overflow": st.sampled_from(["split", "truncate", "drop"]),
    "shuffle": st.booleans(),
}
