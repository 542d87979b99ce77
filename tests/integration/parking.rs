//! One route's trouble does not stop the others, and nothing waits for a backfill.
