//! The `flitfs` command.

fn main() {}
