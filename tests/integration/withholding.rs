//! What a route withholds never reaches the cluster.
