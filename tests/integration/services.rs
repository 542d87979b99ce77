//! What the cluster's replies mean, and the limits on input.
