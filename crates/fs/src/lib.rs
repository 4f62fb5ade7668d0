//! The file systems that flitfs serves: a trait, a local directory and memory.
