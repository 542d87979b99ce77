//! A model of the pipeline, the database and the cluster.
