//! How a mount begins and ends.
