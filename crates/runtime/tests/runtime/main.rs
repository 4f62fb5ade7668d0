//! Budgets, event loops and workers, through their public API.

mod budget;
mod event_loops;
