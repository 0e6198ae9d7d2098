//! The extracting process alone, so that this crate's tests need not build the whole of nearpull.

fn main() {
    nearpull_layer::run_child()
}
