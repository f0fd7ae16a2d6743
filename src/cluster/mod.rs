//! Whole clusters: observing them, rolling them and converting them.
