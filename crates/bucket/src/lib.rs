//! Images in an object store, which outlives every node.
