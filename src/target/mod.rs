//! The cluster: requests, their signing, and what the replies mean.

mod transport;
